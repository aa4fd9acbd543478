"""Time the host's side of an 8-byte all_reduce on a GPU, beside a bare call of NCCL by ctypes.

Without a GPU it runs the NCCL backend on the tests' stand-in, where NCCL and CUDA do nothing. That
measures what this package adds, less the time that CUDA takes over the calls that it adds.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg._comm import cuda
from stateless_pg._nccl.abi import DataType, RedOp
from stateless_pg._nccl.library import binding_of
from stateless_pg.cli._bench.flags import at_least
from stateless_pg.testing import run_ranks
from tests.support import cuda_stand_in

BARE = "bare NCCL"
TARGET_US = 3.0
#: Few enough for a GPU's launch queue.
_BURST = 200


def _rank(group: StatelessProcessGroup, on_gpu: bool, rounds: int, bursts: int) -> Any:
    if on_gpu:
        if (gpus := cuda.visible_gpus()) < group.world_size:
            os.environ["NCCL_HOSTID"] = f"bench-{group.rank}"
        torch.cuda.set_device(group.rank % gpus)
        comm, side = PyNcclCommunicator(group, "cuda"), torch.cuda.Stream()
    else:
        comm, _ = cuda_stand_in.connect(
            group, noted=False, blind=True, gpu=cuda_stand_in.NativeGpu()
        )
        side = cuda_stand_in.Stream(1)
    tensor = torch.zeros(2, device=comm.device)
    function, pointer = binding_of(comm.nccl).bind("ncclAllReduce"), comm.comm
    address, datatype, op = tensor.data_ptr(), DataType.Float32.value, RedOp.Sum.value
    calls: dict[str, Callable[[], object]] = {
        "the current stream": lambda: comm.all_reduce(tensor),
        "stream=": lambda: comm.all_reduce(tensor, stream=side),
        BARE: lambda: function(address, address, 2, datatype, op, pointer, None),
    }

    def turn(call: Callable[[], object]) -> float:
        """A mean, so that it includes what the watchdog and the server take from this thread."""
        seconds = 0.0
        group.barrier()
        for _ in range(bursts):
            began = perf_counter()
            for _ in itertools.repeat(None, _BURST):
                call()
            seconds += perf_counter() - began
            if on_gpu:
                torch.cuda.synchronize()
        comm.synchronize()
        return seconds / bursts / _BURST * 1e6

    with comm:
        turns = [{name: turn(call) for name, call in calls.items()} for _ in range(rounds + 1)]
    return {name: [each[name] for each in turns[1:]] for name in calls}


def table(times: dict[str, list[float]]) -> str:
    bare = statistics.median(times[BARE])
    rows = [
        "| Call | Ours (µs) | Bare NCCL (µs) | More (µs) | Range | Target |",
        "| --- " * 6 + "|",
    ]
    for name, own in times.items():
        if name != BARE:
            ours = statistics.median(own)
            more = [mine - theirs for mine, theirs in zip(own, times[BARE], strict=True)]
            verdict = "met" if ours - bare <= TARGET_US else "**missed**"
            rows.append(
                f"| {name} | {ours:.2f} | {bare:.2f} | {ours - bare:.2f} | "
                f"{min(more):.2f} to {max(more):.2f} | ≤ {TARGET_US:g}: {verdict} |"
            )
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.enqueue", description=__doc__)
    parser.add_argument("--ranks", type=at_least(2), default=2)
    parser.add_argument("--rounds", type=at_least(1), default=5)
    parser.add_argument("--bursts", type=at_least(1), default=500, help=f"of {_BURST} calls")
    parser.add_argument("--json", type=Path, help="write each round's time here")
    options = parser.parse_args()
    on_gpu = cuda.visible_gpus() > 0
    given = on_gpu, options.rounds, options.bursts
    ranks = run_ranks(
        _rank, options.ranks, *given, start_method="spawn" if on_gpu else "fork", timeout=600
    )
    times = {name: list(map(max, *(rank[name] for rank in ranks))) for name in ranks[0]}
    print(f"On {'a GPU' if on_gpu else 'the stand-in for CUDA'}:\n\n{table(times)}")
    if options.json:
        options.json.write_text(json.dumps({"on_gpu": on_gpu, "rounds_us": times}) + "\n")


if __name__ == "__main__":
    main()
