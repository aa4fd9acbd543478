"""Times weight sync against one contiguous broadcast and a per-tensor loop on torch's Gloo.

Run it as `python -m benchmarks.weights`. docs/weights.md gives the method.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg.cli._bench import machine
from stateless_pg.integrations.torch_distributed import to_process_group
from stateless_pg.testing import run_ranks
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights

Weights = dict[str, Tensor]

LIBC = ctypes.CDLL(None)
INTO, ITERATOR, LAZY = "recv_weights_into", "recv_weights", "lazy source, recv_weights_into"
CONTIGUOUS, LOOP = "one contiguous broadcast", "per-tensor Gloo loop"
#: For each workload, the least speed of `INTO`, as a multiple of a rival's.
TARGETS = {"model": {CONTIGUOUS: 0.7, LOOP: 2.0}, "small": {LOOP: 5.0}}


def model_weights(name: str) -> Weights:
    from transformers import AutoModelForCausalLM

    return dict(AutoModelForCausalLM.from_pretrained(name).state_dict())


def small_weights(count: int) -> Weights:
    shapes = [(64,), (256,), (768,), (8, 128)]
    return {f"layers.{n}.adapter.weight": torch.randn(shapes[n % 4]) for n in range(count)}


def methods(
    comm: PyNcclCommunicator, own: Weights, distinct: Weights, flat: Tensor
) -> dict[str, Callable[[], object]]:
    """Every method moves the same bytes: tied weights go once."""
    gloo = to_process_group(comm.group, "gloo")

    def loop() -> None:
        for tensor in distinct.values():
            gloo.broadcast(tensor, 0).wait()

    def load() -> None:
        with recv_weights(comm) as weights:
            for name, tensor in weights:
                if name in distinct:
                    own[name].copy_(tensor)

    rivals = {CONTIGUOUS: lambda: comm.broadcast(flat, 0), LOOP: loop}
    if comm.rank == 0:
        listed = dict.fromkeys((INTO, ITERATOR), lambda: send_weights(comm, own))
        return listed | {LAZY: lambda: send_weights(comm, iter(distinct.items()))} | rivals
    into = dict.fromkeys((INTO, LAZY), lambda: recv_weights_into(comm, own))
    return {INTO: into[INTO], ITERATOR: load} | into | rivals


def peak_growth(call: Callable[[], object]) -> int:
    """How far the resident set rises, with none of the allocator's free memory to hide it."""

    def status(field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return max(status("VmHWM") - before, 0)


def measure(
    group: StatelessProcessGroup, weights: Weights, backend: str, rounds: int
) -> dict[str, Any]:
    comm = PyNcclCommunicator(group, "cpu", backend=backend)
    first_names = {tensor.data_ptr(): name for name, tensor in reversed(weights.items())}
    distinct = {n: t.clone() for n, t in weights.items() if first_names[t.data_ptr()] == n}
    own = {name: distinct[first_names[tensor.data_ptr()]] for name, tensor in weights.items()}
    flat = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in distinct.values()])
    pairs = [(tensor, weights[name]) for name, tensor in distinct.items()]
    flat_pairs = [(flat, flat.clone())]
    calls = methods(comm, own, distinct, flat)
    found: dict[str, Any] = {name: {"spans": [], "bytes": flat.nbytes} for name in calls}
    shuffler = random.Random(0)
    # The first round warms up, and the last measures memory. Neither is timed.
    for number in range(rounds + 2):
        for name in shuffler.sample(list(calls), len(calls)):
            checked = flat_pairs if name == CONTIGUOUS else pairs
            for tensor, _ in checked if comm.rank else ():
                tensor.zero_()
            comm.all_reduce(torch.zeros(1))
            if number > rounds:
                found[name]["peak"] = peak_growth(calls[name])
            else:
                began = time.monotonic()
                calls[name]()
                found[name]["spans"] += [(began, time.monotonic())] if number else []
            comm.all_reduce(torch.zeros(1))
            if comm.rank and not all(_same(tensor, wanted) for tensor, wanted in checked):
                raise RuntimeError(f"{name} delivered wrong data")
    return found


def _same(one: Tensor, other: Tensor) -> bool:
    pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (one, other))
    return not LIBC.memcmp(*pointers, ctypes.c_size_t(one.nbytes))


def figures(
    workload: str, weights: Weights, backend: str, ranks: int, rounds: int
) -> list[dict[str, Any]]:
    by_rank = run_ranks(
        measure,
        ranks,
        weights,
        backend,
        rounds,
        timeout=1800,
        start_method="fork",
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    rows = []
    for method, sender in by_rank[0].items():
        spans = zip(*(found[method]["spans"] for found in by_rank), strict=True)
        seconds = [max(end for _, end in one) - min(start for start, _ in one) for one in spans]
        rows.append(
            {"workload": workload, "backend": backend, "ranks": ranks, "method": method}
            | {"tensors": len(weights), "bytes": sender["bytes"], "seconds": seconds}
            | {"sender_peak_bytes": sender["peak"]}
            | {"receiver_peak_bytes": max(found[method]["peak"] for found in by_rank[1:])}
        )
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    """Of one workload, backend and number of ranks."""
    first, medians = rows[0], {row["method"]: statistics.median(row["seconds"]) for row in rows}
    lines = [
        f"{first['workload']}: {first['tensors']:,} tensors, {first['bytes'] / 2**20:.1f} MiB, "
        f"{first['backend']}, {first['ranks']} ranks\n",
        "| Method | ms | Range | Speed against one broadcast | Against the loop "
        "| Sender's extra MiB | Receiver's |",
        "| --- " * 7 + "|",
    ]
    for row in rows:
        median, cells = medians[row["method"]], [row["method"]]
        low, high = min(row["seconds"]), max(row["seconds"])
        cells += [f"{median * 1e3:.1f}", f"{low * 1e3:.1f} to {high * 1e3:.1f}"]
        for rival in (CONTIGUOUS, LOOP):
            ratio, target = medians[rival] / median, TARGETS[row["workload"]].get(rival)
            cells.append(f"{ratio:.2f}x")
            if target and row["method"] == INTO:
                cells[-1] += f" (≥ {target:g}: {'met' if ratio >= target else '**missed**'})"
        cells += [f"{row[side + '_peak_bytes'] / 2**20:.1f}" for side in ("sender", "receiver")]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weights", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tensors", type=int, default=5000, help="how many small ones")
    parser.add_argument("--backends", nargs="+", choices=["shm", "gloo"], default=["shm", "gloo"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 3])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, help="a file for every round's figures")
    flags = parser.parse_args()
    if min(flags.ranks) < 2 or min(flags.rounds, flags.tensors) < 1:
        parser.error("it takes at least 2 ranks, 1 round and 1 tensor")
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    rows = []
    for workload in flags.workloads:
        is_model = workload == "model"
        weights = model_weights(flags.model) if is_model else small_weights(flags.tensors)
        for backend in flags.backends:
            for ranks in flags.ranks:
                rows += (new := figures(workload, weights, backend, ranks, flags.rounds))
                print(table(new), flush=True)
    if flags.json:
        about = {"format": "stateless-pg weights benchmark", "version": 1, "date": machine.now()}
        about |= {"hardware": machine.hardware(torch.device("cpu")), "model": flags.model}
        about |= {"versions": machine.versions(with_cuda=False), "figures": rows}
        flags.json.write_text(json.dumps(about, indent=1) + "\n")


if __name__ == "__main__":
    main()
