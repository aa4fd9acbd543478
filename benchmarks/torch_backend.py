"""Times the torch.distributed backend "stateless" against torch's Gloo, on two ranks.

Run it as `python -m benchmarks.torch_backend`. The backends take turns, each turn in new processes.
A figure is the median, over the rounds, of a turn's median sample, which is the slower rank's time.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stateless_pg.integrations.torch_distributed  # noqa: F401 - registers OURS
from stateless_pg import StatelessProcessGroup
from stateless_pg.cli._bench import machine
from stateless_pg.testing import get_open_port, run_ranks

OURS, GLOO = "stateless", "gloo"
RANKS = 2
KIB, MIB = 1 << 10, 1 << 20
#: The least speed, as a multiple of Gloo's, by the size of the `all_reduce`.
SIZES = {8: 30, KIB: 30, 16 * KIB: 30, 64 * KIB: 30, MIB: None, 16 * MIB: None, 64 * MIB: 3}
TOKENS_TARGET = 1.3


class Timing(NamedTuple):
    work: str
    target: float | None
    #: For one call, token or step, in each sample.
    seconds: list[float]
    #: What the work computed, on which all ranks of both backends must agree.
    result: object


def timed(call: Callable[[], object], times: int = 1) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in range(times):
        call()
    return (time.perf_counter() - began) / times


def all_reduce(size: int, samples: int) -> Timing:
    """Each call doubles the values, so a burst of 100 is still exact in float32."""
    calls, tensor, seconds = max(1, min(100, 16 * MIB // size)), torch.empty(size // 4), []
    for _ in range(1 + 3 * samples):
        tensor.fill_(dist.get_rank() + 1)
        seconds.append(timed(partial(dist.all_reduce, tensor), calls))
        if not tensor.eq(1.5 * 2.0**calls).all():
            raise RuntimeError(f"all_reduce of {size} bytes on {dist.get_backend()} was wrong")
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return Timing(f"`dist.all_reduce`, {size // unit} {name}", SIZES[size], seconds[1:], None)


def tokens(name: str, samples: int) -> Timing:
    from examples import tensor_parallel_lm as example

    generate = partial(example.generate, *example.load(name, RANKS))
    made = generate()
    seconds = [timed(generate) / len(made) for _ in range(samples)]
    return Timing(f"A token of {Path(name).name}, tensor-parallel", TOKENS_TARGET, seconds, made)


def ddp_step(width: int, samples: int) -> Timing:
    """Four transformer layers, with 4 sequences of 32 tokens on each rank."""
    torch.manual_seed(dist.get_rank())
    layer = partial(nn.TransformerEncoderLayer, width, 8, 4 * width, dropout=0.0, batch_first=True)
    model = DistributedDataParallel(nn.Sequential(*(layer() for _ in range(4))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs, wanted = torch.randn(2, 4, 32, width)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), wanted).backward()
        optimizer.step()

    # The first two do not count, as DDP rebuilds its buckets in the second.
    seconds = [timed(step) for _ in range(2 + 2 * samples)][2:]
    weights = nn.utils.parameters_to_vector(model.parameters())
    work = f"A DDP step, {weights.numel() / 1e6:.1f} million parameters"
    return Timing(work, None, seconds, weights.view(torch.int32).sum().item())


def turn(
    group: StatelessProcessGroup, backend: str, port: int, jobs: list[Callable[[], Timing]]
) -> list[Timing]:
    dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", rank=group.rank, world_size=RANKS)
    timings = [job() for job in jobs]
    dist.barrier()
    dist.destroy_process_group()
    return timings


def figures(jobs: list[Callable[[], Timing]], rounds: int) -> list[dict[str, Any]]:
    rows: dict[str, dict[str, Any]] = {}
    results: dict[str, object] = {}
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    for number in range(rounds):
        for backend in (GLOO, OURS) if number % 2 else (OURS, GLOO):
            given = backend, get_open_port(), jobs
            by_rank = run_ranks(turn, RANKS, *given, timeout=600, start_method="fork", env=env)
            for timings in zip(*by_rank, strict=True):
                work, target, _, result = timings[0]
                if any(one.result != results.setdefault(work, result) for one in timings):
                    raise RuntimeError(f"{work}: on {backend} the result was another")
                slower = map(max, *(one.seconds for one in timings))
                row = rows.setdefault(work, {"work": work, "target": target, OURS: [], GLOO: []})
                row[backend].append(statistics.median(slower))
    return list(rows.values())


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Work | Ours (µs) | Gloo (µs) | Speed | Range | Target |", "| --- " * 6 + "|"]
    for row in rows:
        ours, gloo = statistics.median(row[OURS]), statistics.median(row[GLOO])
        ratios = [theirs / mine for mine, theirs in zip(row[OURS], row[GLOO], strict=True)]
        verdict = ""
        if target := row["target"]:
            verdict = f"≥ {target:g}: {'met' if gloo / ours >= target else '**missed**'}"
        cells = [row["work"], *(f"{t * 1e6:,.{1 if t < 1e-4 else 0}f}" for t in (ours, gloo))]
        cells += [f"{gloo / ours:.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}", verdict]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.torch_backend", description=__doc__)
    every = ["all_reduce", "tokens", "ddp"]
    parser.add_argument("--workloads", nargs="+", choices=every, default=every)
    parser.add_argument("--sizes", nargs="+", type=int, choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--model", help="a name or a folder; the example's by default")
    parser.add_argument("--width", type=int, default=512, help="of DDP's model; a multiple of 8")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--samples", type=int, default=2, help="scales the samples in a turn")
    parser.add_argument("--json", type=Path, help="a file for every round's figures")
    flags = parser.parse_args()
    if min(flags.rounds, flags.samples, flags.width) < 1 or flags.width % 8:
        parser.error("it takes at least 1 round and 1 sample, and a width that 8 divides")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or transformers would put the shards on a GPU
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    jobs: list[Callable[[], Timing]] = []
    if "all_reduce" in flags.workloads:
        jobs += [partial(all_reduce, size, flags.samples) for size in dict.fromkeys(flags.sizes)]
    if "tokens" in flags.workloads:
        from examples import tensor_parallel_lm as example

        name = flags.model or example.MODEL
        example.load(name, 1)  # imported and downloaded once, for all the forks
        jobs.append(partial(tokens, name, flags.samples))
    if "ddp" in flags.workloads:
        jobs.append(partial(ddp_step, flags.width, flags.samples))
    rows = figures(jobs, flags.rounds)
    print(table(rows))
    if flags.json:
        about = {"format": "stateless-pg torch backend benchmark", "version": 1}
        about |= {"date": machine.now(), "hardware": machine.hardware(torch.device("cpu"))}
        about |= {"versions": machine.versions(with_cuda=False), "figures": rows}
        flags.json.write_text(json.dumps(about, indent=1) + "\n")


if __name__ == "__main__":
    main()
