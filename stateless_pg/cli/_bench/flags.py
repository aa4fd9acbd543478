"""The command's flags, which follow nccl-tests', and the job that they describe."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from pathlib import Path

import torch

from stateless_pg._comm import WITHOUT_FP8, cuda
from stateless_pg._core.text import dtype_name
from stateless_pg.cli._bench.job import Case, Job
from stateless_pg.cli._bench.operations import OPERATIONS, Kind

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_DTYPES = {dtype_name(dtype): dtype for dtype in WITHOUT_FP8} | {
    "half": torch.float16,
    "float": torch.float32,
    "double": torch.float64,
}
_OPS = ("sum", "prod", "max", "min", "avg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operation", choices=OPERATIONS, metavar="OPERATION", help=", ".join(OPERATIONS))
    add("--ranks", type=at_least(1), help="how many processes to start (2)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda puts rank r on GPU r")
    add("--backend", choices=("shm", "gloo", "nccl"), help="by default, the communicator's choice")
    add("--graph", action="store_true", help="capture the calls in a CUDA graph, and time replays")
    add("-b", "--minbytes", type=parse_size, default="8", help="the first size, such as 8 or 64K")
    add("-e", "--maxbytes", type=parse_size, help="the last size (64M, or 1M for objects)")
    add("-f", "--stepfactor", type=at_least(2), default=2, help="between sizes (%(default)s)")
    add("-n", "--iters", type=at_least(1), help="timed calls; by default, more for small sizes")
    add("-w", "--warmup_iters", type=at_least(0), default=5, help="untimed calls (%(default)s)")
    add("-d", "--datatype", choices=(*_DTYPES, "all"), default="float32", metavar="TYPE")
    add("-o", "--op", choices=(*_OPS, "all"), default="sum", help="for operations that reduce")
    add("-r", "--root", type=at_least(0), default=0, help="for operations that have one (0)")
    add("--json", type=Path, metavar="FILE", help="write the results, hardware and versions")
    add("--plot", type=Path, metavar="FILE", help="draw latency and bandwidth against size")


def read_job(options: argparse.Namespace, ranks: int) -> Job:
    _refuse_contradictions(options, ranks)
    return Job(
        options.operation,
        ranks,
        list(dict.fromkeys(_cases(options, ranks))),
        options.device,
        options.backend,
        options.graph,
        options.root,
        options.iters,
        options.warmup_iters,
    )


def _refuse_contradictions(options: argparse.Namespace, ranks: int) -> None:
    name, on_gpu = options.operation, options.device == "cuda"
    operation = OPERATIONS[name]
    if options.root >= ranks:
        raise ValueError(f"--root must be below the number of ranks, {ranks}")
    if operation.round_trip and ranks % 2:
        raise ValueError(f"{name} pairs the ranks, so it needs an even number, not {ranks}")
    if operation.kind is not Kind.TENSOR and name != "communicator" and (on_gpu or options.backend):
        raise ValueError(f"{name} uses no communicator, so --device and --backend do not apply")
    if options.graph and not (on_gpu and operation.kind is Kind.TENSOR):
        raise ValueError("--graph needs --device cuda and a tensor operation")
    if options.backend and (options.backend == "nccl") != on_gpu:
        raise ValueError(f"--backend {options.backend} does not run on --device {options.device}")
    if options.plot and not operation.sized:
        raise ValueError(f"{name} has no size to plot against")
    if on_gpu and not cuda.visible_gpus():
        raise ValueError("--device cuda needs a GPU, and none is visible")


def _cases(options: argparse.Namespace, ranks: int) -> list[Case]:
    operation = OPERATIONS[options.operation]
    if not operation.sized:
        return [Case(0, 0, None, "none")]
    chosen: list[torch.dtype | None] = [None]
    if operation.kind is Kind.TENSOR:
        every = options.datatype == "all"
        chosen = [*WITHOUT_FP8] if every else [_DTYPES[options.datatype]]
    ops = ("none",) if not operation.reduces else _OPS if options.op == "all" else (options.op,)
    parts = ranks if operation.divided else 1
    cases = []
    for dtype in chosen:
        for op in ops:
            for size in _sizes(options, 64 << 20 if dtype else 1 << 20):
                share = max(1, size // (dtype.itemsize if dtype else 1) // parts)
                cases.append(Case(share * parts, share, dtype, op))
    return cases


def _sizes(options: argparse.Namespace, usual_last: int) -> list[int]:
    last = max(usual_last, options.minbytes) if options.maxbytes is None else options.maxbytes
    if last < options.minbytes:
        raise ValueError(f"-e ({last}) is below -b ({options.minbytes})")
    sizes = [options.minbytes]
    while sizes[-1] * options.stepfactor <= last:
        sizes.append(sizes[-1] * options.stepfactor)
    return sizes


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmg])i?)?b?", text.strip().lower())
    size = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if size < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K or 1G")
    return size


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return count
