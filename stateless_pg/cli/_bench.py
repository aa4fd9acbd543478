"""Time a collective over a range of sizes, and verify what it computes.

Times are in microseconds and bandwidths in GB/s, for the slowest rank.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable

import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg._comm import cuda, elements
from stateless_pg.cli._measure import Row, Settings, measure
from stateless_pg.testing import run_ranks

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_DTYPES = {elements.name_of(dtype): dtype for dtype in elements.WITHOUT_FP8} | {
    "half": torch.float16,
    "float": torch.float32,
    "double": torch.float64,
}
_OPS = ("sum", "prod", "max", "min", "avg")
_COLUMNS = "{:>12} {:>12} {:>9} {:>6} {:>11} {:>8} {:>8} {:>7} {:>11} {:>11}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operation", choices=("all_reduce",))
    add("--ranks", type=_at_least(1), default=2, help="how many processes to start (%(default)s)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda puts rank r on GPU r")
    add("-b", "--minbytes", type=_size, default="8", help="the first size, such as 8 or 64K")
    add("-e", "--maxbytes", type=_size, help="the last size (64M)")
    add("-f", "--stepfactor", type=_at_least(2), default=2, help="between sizes (%(default)s)")
    add("-n", "--iters", type=_at_least(1), help="timed calls; by default, more for small sizes")
    add("-w", "--warmup_iters", type=_at_least(0), default=5, help="untimed calls (%(default)s)")
    add("-d", "--datatype", choices=(*_DTYPES, "all"), default="float32", metavar="TYPE")
    add("-o", "--op", choices=(*_OPS, "all"), default="sum")


def run(options: argparse.Namespace) -> int:
    last = max(64 << 20, options.minbytes) if options.maxbytes is None else options.maxbytes
    if last < options.minbytes:
        raise ValueError(f"-e ({last}) is below -b ({options.minbytes})")
    if options.device == "cuda" and not cuda.visible_gpus():
        raise ValueError("--device cuda needs a GPU, and none is visible")
    sizes = [options.minbytes]
    while sizes[-1] * options.stepfactor <= last:
        sizes.append(sizes[-1] * options.stepfactor)
    every = options.datatype == "all"
    dtypes = list(elements.WITHOUT_FP8) if every else [_DTYPES[options.datatype]]
    ops = _OPS if options.op == "all" else (options.op,)
    cases = [
        Settings(max(1, size // dtype.itemsize), dtype, op, options.iters, options.warmup_iters)
        for dtype in dtypes
        for op in ops
        for size in sizes
    ]
    gpus = cuda.visible_gpus() if options.device == "cuda" else 0
    # NCCL lets ranks share a GPU only if it takes them for different hosts.
    shared = [{"NCCL_HOSTID": f"bench-{rank}"} for rank in range(options.ranks)]
    wrong = run_ranks(
        _rank,
        options.ranks,
        list(dict.fromkeys(cases)),
        gpus,
        timeout=float("inf"),
        start_method="spawn" if gpus else None,
        env=shared if 0 < gpus < options.ranks else None,
    )[0]
    return 1 if wrong else 0


def _rank(group: StatelessProcessGroup, cases: list[Settings], gpus: int) -> int:
    device = torch.device("cuda", group.rank % gpus) if gpus else torch.device("cpu")
    with PyNcclCommunicator(group, device, timeout=300) as comm:
        show = print if group.rank == 0 else lambda *_, **__: None
        show(f"# all_reduce, in place, on {comm.world_size} ranks, {device.type} ({comm.backend})")
        titles = "size", "count", "type", "redop", "time", "algbw", "busbw", "#wrong", "p50", "p99"
        units = "(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(us)"
        for heading in (titles, units):
            show("#" + _COLUMNS.format(*heading)[1:], flush=True)
        wrong = 0
        for case in cases:
            row = measure(group, comm, case)
            wrong += row.wrong
            show(_format(case, row, comm.world_size), flush=True)
        show(f"# wrong values: {wrong}", flush=True)
        return wrong


def _format(case: Settings, row: Row, ranks: int) -> str:
    size = case.numel * case.dtype.itemsize
    algbw = size / row.mean / 1e9
    return _COLUMNS.format(
        size,
        case.numel,
        elements.name_of(case.dtype),
        case.op,
        f"{row.mean * 1e6:.2f}",
        f"{algbw:.2f}",
        f"{algbw * 2 * (ranks - 1) / ranks:.2f}",
        row.wrong,
        f"{row.p50 * 1e6:.2f}",
        f"{row.p99 * 1e6:.2f}",
    )


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmg])i?)?b?", text.strip().lower())
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K or 1G")
    return size


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return count
