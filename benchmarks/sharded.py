"""Times a push between sharded models against gathering and broadcasting, its planning, and IPC.

Run it as `python -m benchmarks.sharded`. docs/bench.md gives the method.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from benchmarks import planning
from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg.cli._bench import machine
from stateless_pg.integrations.torch_distributed import BackendOptions
from stateless_pg.testing import run_ranks
from stateless_pg.weights import Slice, recv_weights, recv_weights_into, send_weights

Weights = dict[str, Tensor]
Row = dict[str, Any]

SHARDED, AT_ONCE, ONE_BY_ONE = "sharded push", "gather all, broadcast", "gather each, broadcast"
IPC, COPY = "push by CUDA IPC", "copy on the device"
SENDERS, RANKS = 2, 6
MOST_RECEIVED, LEAST_SPEED, MOST_IPC_TIME = 1.02, 2.0, 4.0
#: The model of examples/sharded_sync.py, but for the layers and the vocabulary, which are flags.
WIDTH, INNER, HEAD = 576, 1536, 64
#: The dimension that tensor parallelism cuts. Both ranks of a replica hold all of anything else.
CUTS = {"embed": 0, "q": 0, "o": 1, "gate": 0, "up": 0, "down": 1}
FUSED = [("q", "k", "v"), ("gate", "up")]


def model_weights(layers: int, vocabulary: int) -> Weights:
    layer = {"q": (WIDTH, WIDTH), "k": (HEAD, WIDTH), "v": (HEAD, WIDTH), "o": (WIDTH, WIDTH)}
    layer |= {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
    layer |= {"attention_norm": (WIDTH,), "mlp_norm": (WIDTH,)}
    shapes = {"embed": (vocabulary, WIDTH), "norm": (WIDTH,)}
    shapes |= {f"{number}.{kind}": layer[kind] for number in range(layers) for kind in layer}
    return {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def cut_of(name: str) -> int | None:
    return CUTS.get(name.rpartition(".")[2])


def part_of(name: str, whole: Tensor, half: int) -> Tensor:
    return whole if cut_of(name) is None else whole.chunk(2, cut_of(name))[half]


def under_fsdp(weights: Weights, mesh: DeviceMesh) -> nn.Module:
    model = nn.Module()
    for name, tensor in weights.items():
        layer, _, kind = name.rpartition(".")
        if layer and not hasattr(model, layer):
            model.add_module(layer, nn.Module())
        model.get_submodule(layer).register_parameter(kind, nn.Parameter(tensor.clone()))
    for part in (*model.children(), model):
        fully_shard(part, mesh=mesh)
    return model


def as_dtensors(weights: Weights, mesh: DeviceMesh) -> tuple[dict[str, Any], Weights]:
    """A worker's target, and the memory behind each name."""
    target = {}
    for name, whole in weights.items():
        placement = Replicate() if cut_of(name) is None else Shard(cut_of(name))
        target[name] = distribute_tensor(whole.clone(), mesh, [placement], src_data_rank=None)
    return target, {name: value.to_local() for name, value in target.items()}


def as_fused_slices(weights: Weights, half: int) -> tuple[dict[str, Any], Weights]:
    held = {name: part_of(name, whole, half).clone() for name, whole in weights.items()}
    for layer in {name.rpartition(".")[0] for name in weights} - {""}:
        for kinds in FUSED:
            parts = {f"{layer}.{kind}": held[f"{layer}.{kind}"] for kind in kinds}
            views = torch.cat(list(parts.values())).split([len(part) for part in parts.values()])
            held.update(zip(parts, views, strict=True))
    target = {}
    for name, view in held.items():
        shape = weights[name].shape
        offsets = [half * (whole - own) for whole, own in zip(shape, view.shape, strict=True)]
        target[name] = Slice(view, shape, offsets)
    return target, held


def sending(
    comm: PyNcclCommunicator, from_one: PyNcclCommunicator | None, model: nn.Module
) -> dict[str, Callable[[], int]]:
    def gathered() -> Iterator[tuple[str, Tensor]]:
        return ((name, shard.full_tensor()) for name, shard in model.state_dict().items())

    def broadcast(form: Callable[[Any], Any]) -> int:
        if from_one:
            return send_weights(from_one, form(gathered())).bytes
        for _ in gathered():
            pass
        return 0

    return {
        SHARDED: lambda: send_weights(comm, model).bytes,
        AT_ONCE: lambda: broadcast(dict),
        ONE_BY_ONE: lambda: broadcast(iter),
    }


def receiving(
    comm: PyNcclCommunicator, from_one: PyNcclCommunicator, target: dict[str, Any], held: Weights
) -> dict[str, Callable[[], int]]:
    def keep_own_parts() -> int:
        with recv_weights(from_one) as stream:
            for name, whole in stream:
                held[name].copy_(part_of(name, whole, comm.rank % 2))
        return stream.summary.bytes

    rivals = dict.fromkeys((AT_ONCE, ONE_BY_ONE), keep_own_parts)
    return {SHARDED: lambda: recv_weights_into(comm, target).bytes} | rivals


def time_rounds(
    comm: PyNcclCommunicator,
    calls: dict[str, Callable[[], int]],
    checked: list[tuple[Tensor, Tensor]],
    rounds: int,
) -> dict[str, Row]:
    """The methods take turns, after a round that warms up. Each must fill every checked tensor."""
    found = {name: {"spans": [], "held": sum(own.nbytes for own, _ in checked)} for name in calls}
    settle = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        for name in shuffler.sample(list(calls), len(calls)):
            for own, _ in checked:
                own.zero_()
            settle()
            comm.barrier()
            began = time.monotonic()
            found[name]["bytes"] = calls[name]()
            settle()
            found[name]["spans"].append((began, time.monotonic()))
            comm.barrier()
            if not all(torch.equal(own, wanted) for own, wanted in checked):
                raise RuntimeError(f"{name} delivered wrong data")
    return found


def push(group: StatelessProcessGroup, weights: Weights, backend: str, rounds: int) -> Row:
    comm, half = PyNcclCommunicator(group, "cpu", backend=backend), group.rank % 2
    without_second_sender = group.split(None if group.rank == 1 else 0)
    from_one = None
    if without_second_sender is not None:
        from_one = PyNcclCommunicator(without_second_sender, "cpu", backend=backend)
    pair = group.split(group.rank // 2)
    options = BackendOptions(group=pair, cpu_backend=backend)
    dist.init_process_group(
        "stateless", store=pair.store, rank=half, world_size=2, pg_options=options
    )
    mesh = init_device_mesh("cpu", (2,))
    if group.rank < SENDERS:
        return time_rounds(comm, sending(comm, from_one, under_fsdp(weights, mesh)), [], rounds)
    target, held = as_dtensors(weights, mesh) if group.rank < 4 else as_fused_slices(weights, half)
    checked = [(own, part_of(name, weights[name], half)) for name, own in held.items()]
    return time_rounds(comm, receiving(comm, from_one, target, held), checked, rounds)


def on_one_device(group: StatelessProcessGroup, device: str, mebibytes: int, rounds: int) -> Row:
    """The push is of 64 tensors, and the plain copy is of one that is as large as all of them."""
    comm = PyNcclCommunicator(group, "cpu", backend="shm")
    generator = torch.Generator(device).manual_seed(0)
    source = torch.randn(mebibytes << 18, device=device, generator=generator)
    own = source if group.rank == 0 else torch.empty_like(source)
    named = {str(number): part for number, part in enumerate(own.chunk(64))}
    if group.rank == 0:
        calls = {IPC: lambda: send_weights(comm, named).bytes, COPY: lambda: 0}
        return time_rounds(comm, calls, [], rounds)
    calls = {
        IPC: lambda: recv_weights_into(comm, named).bytes,
        COPY: lambda: own.copy_(source).nbytes,
    }
    return time_rounds(comm, calls, [(own, source)], rounds)


def rows_of(by_rank: list[Row], **about: Any) -> list[Row]:
    """A time runs from the first rank's call to the last rank's return."""
    rows = []
    for method in by_rank[0]:
        found = [each[method] for each in by_rank]
        spans = zip(*(each["spans"] for each in found), strict=True)
        first, *seconds = (max(end for _, end in one) - min(at for at, _ in one) for one in spans)
        rows.append(
            about
            | {"method": method, "first_seconds": first, "seconds": seconds}
            | {field: [each[field] for each in found] for field in ("bytes", "held")}
        )
    return rows


def push_figures(weights: Weights, backend: str, rounds: int) -> list[Row]:
    how = {"timeout": 1800, "start_method": "fork", "env": {"GLOO_SOCKET_IFNAME": "lo"}}
    by_rank = run_ranks(push, RANKS, weights, backend, rounds, **how)
    size = sum(tensor.nbytes for tensor in weights.values())
    return rows_of(by_rank, section="push", backend=backend, tensors=len(weights), model_bytes=size)


def ipc_figures(mebibytes: int, rounds: int) -> list[Row]:
    if not torch.cuda.device_count():
        return []
    how = {"timeout": 1800, "start_method": "spawn"}
    return rows_of(run_ranks(on_one_device, 2, "cuda:0", mebibytes, rounds, **how), section="ipc")


def judged(text: str, target: str, met: bool) -> str:
    return f"{text} ({target}: {'met' if met else '**missed**'})"


def times(row: Row) -> list[str]:
    seconds = row["seconds"]
    spread = f"{min(seconds) * 1e3:.1f} to {max(seconds) * 1e3:.1f}"
    return [f"{statistics.median(seconds) * 1e3:.1f}", spread, f"{row['first_seconds'] * 1e3:.1f}"]


def markdown(title: str, *lines: list[str]) -> str:
    lines = (lines[0], ["---"] * len(lines[0]), *lines[1:])
    return f"{title}\n\n" + "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def push_table(rows: list[Row]) -> str:
    rival = min(statistics.median(row["seconds"]) for row in rows if row["method"] != SHARDED)
    lines = []
    for row in rows:
        speed = rival / statistics.median(row["seconds"])
        received = max(row["bytes"][rank] / row["held"][rank] for rank in range(SENDERS, RANKS))
        cells = [f"{speed:.2f}x", f"{received:.3f}x"]
        if row["method"] == SHARDED:
            cells[0] = judged(cells[0], f"≥ {LEAST_SPEED:g}", speed >= LEAST_SPEED)
            cells[1] = judged(cells[1], f"≤ {MOST_RECEIVED:g}", received <= MOST_RECEIVED)
        lines.append([row["method"], *times(row), *cells])
    first = rows[0]
    title = f"2 FSDP2 ranks to 2 replicas of 2 workers: {first['tensors']} tensors, "
    title += f"{first['model_bytes'] / 2**20:.1f} MiB, {first['backend']}"
    header = ["Method", "ms", "Range", "First call", "Speed against the quicker gather"]
    return markdown(title, [*header, "Most received, for bytes held"], *lines)


def planning_table(row: Row) -> str:
    title = f"Planning, in seconds: {row['tensors']:,} tensors, {row['senders']} senders, "
    title += f"{row['receivers']} receivers, {row['engine']}"
    lines, most = [], planning.MOST_SECONDS
    for rank in row["ranks"]:
        first, again = rank["first"], rank["again"]
        whole = judged(f"{first['all']:.2f}", f"≤ {most:g}", first["all"] <= most)
        cells = [f"{first['plan']:.2f}", f"{again['plan']:.3f}", whole, f"{again['all']:.2f}"]
        lines.append([rank["role"], f"{rank['names']:,}", *cells])
    header = ["Rank", "Its names", "The plan", "Repeated", "All before data moves", "Repeated"]
    return markdown(title, header, *lines)


def ipc_table(rows: list[Row]) -> str:
    if not rows:
        return (
            f"CUDA IPC (≤ {MOST_IPC_TIME:g} times a plain copy): not measured, for want of a GPU\n"
        )
    copy = next(statistics.median(row["seconds"]) for row in rows if row["method"] == COPY)
    lines = []
    for row in rows:
        ratio = statistics.median(row["seconds"]) / copy
        cell = f"{ratio:.2f}x"
        if row["method"] == IPC:
            cell = judged(cell, f"≤ {MOST_IPC_TIME:g}", ratio <= MOST_IPC_TIME)
        lines.append([row["method"], *times(row), cell])
    title = f"Two processes on one GPU: {rows[0]['held'][1] / 2**20:.0f} MiB"
    return markdown(title, ["Method", "ms", "Range", "First call", "Time against the copy"], *lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded", description=__doc__)
    sections = ["push", "planning", "ipc"]
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    parser.add_argument("--backends", nargs="+", choices=["shm", "gloo"], default=["shm", "gloo"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=30, help="of the model that is pushed")
    parser.add_argument("--vocabulary", type=int, default=49152, help="of the same")
    parser.add_argument("--tensors", type=int, default=100_000, help="to plan for")
    parser.add_argument(
        "--side",
        type=int,
        choices=[2, 4, 8, 16, 32, 64],
        default=64,
        help="senders, and receivers, to plan for",
    )
    parser.add_argument("--ipc-mib", type=int, default=2048)
    parser.add_argument("--json", type=Path, help="a file for every round's figures")
    flags = parser.parse_args()
    if min(flags.rounds, flags.layers, flags.tensors, flags.ipc_mib) < 1:
        parser.error("every number must be at least 1")
    if flags.vocabulary < 2:
        parser.error("the vocabulary must be at least 2, as two ranks share it")
    torch.set_num_threads(1)  # a pool of threads would not survive the forks
    rows = []
    if "push" in flags.sections:
        weights = model_weights(flags.layers, flags.vocabulary)
        for backend in flags.backends:
            rows += (new := push_figures(weights, backend, flags.rounds))
            print(push_table(new), flush=True)
    if "planning" in flags.sections:
        for engine in planning.ENGINES:
            rows.append(planning.figures(engine, flags.tensors, flags.side))
            print(planning_table(rows[-1]), flush=True)
    if "ipc" in flags.sections:
        rows += (new := ipc_figures(flags.ipc_mib, flags.rounds))
        print(ipc_table(new), flush=True)
    if flags.json:
        on_gpu = any(row["section"] == "ipc" for row in rows)
        about = {"format": "stateless-pg sharded benchmark", "version": 1, "date": machine.now()}
        about |= {"hardware": machine.hardware(torch.device("cuda:0" if on_gpu else "cpu"))}
        about |= {"versions": machine.versions(with_cuda=on_gpu), "figures": rows}
        flags.json.write_text(json.dumps(about, indent=1) + "\n")


if __name__ == "__main__":
    main()
