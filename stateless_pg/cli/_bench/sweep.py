"""What each rank runs: every case in turn, with rank 0 printing a row as each one ends."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg._comm import cuda
from stateless_pg._core.text import dtype_name
from stateless_pg.cli._bench import group_timing, machine, tensor_timing
from stateless_pg.cli._bench.job import Case, Job, Samples
from stateless_pg.cli._bench.operations import OPERATIONS, Kind, bus_factor

FORMAT_VERSION = 1

#: Each column's title, unit, width and key in a row.
_COLUMNS = (
    ("size", "(B)", 12, "size"),
    ("count", "(elements)", 12, "count"),
    ("type", "", 9, "type"),
    ("redop", "", 6, "redop"),
    ("time", "(us)", 11, "time_us"),
    ("algbw", "(GB/s)", 8, "algbw_gb_s"),
    ("busbw", "(GB/s)", 8, "busbw_gb_s"),
    ("#wrong", "", 7, "wrong"),
    ("p50", "(us)", 11, "p50_us"),
    ("p99", "(us)", 11, "p99_us"),
)


def run(group: StatelessProcessGroup, job: Job) -> dict[str, Any]:
    """Returns the report, which `--json` writes as it is."""

    def show(line: str) -> None:
        if group.rank == 0:
            print(line, flush=True)

    with _take_device(group, job) as device, _meter(group, job, device) as (backend, measure):
        places = group.all_gather_obj(machine.hardware(device))
        timing = "graph" if job.graph else "events" if backend == "nccl" else "host"
        what = job.operation + (", in place," if job.operation == "all_reduce" else "")
        where = f", {job.device} ({backend})" if backend else ""
        title = f"{what} on {job.ranks} ranks{where}{', in a CUDA graph' * job.graph}"
        show(f"# {title}")
        for part in (0, 1):
            show("#" + _line([column[part] for column in _COLUMNS])[1:])
        rows = []
        for case in job.cases:
            rows.append(_row(group, job, case, measure(case)))
            show(_line([rows[-1][key] for *_, key in _COLUMNS]))
    wrong = sum(row["wrong"] for row in rows)
    show(f"# wrong values: {wrong}")
    return {
        "format": "stateless-pg bench",
        "version": FORMAT_VERSION,
        "date": machine.now(),
        "title": title,
        "operation": job.operation,
        "ranks": job.ranks,
        "root": job.root,
        "device": job.device,
        "backend": backend,
        "timing": timing,
        "warmup": job.warmup,
        "hardware": places,
        "versions": machine.versions(job.device == "cuda"),
        "wrong": wrong,
        "rows": rows,
    }


@contextlib.contextmanager
def _take_device(group: StatelessProcessGroup, job: Job) -> Iterator[torch.device]:
    if job.device == "cpu":
        yield torch.device("cpu")
        return
    gpu = cuda.Gpu(group.local_rank % cuda.visible_gpus())
    with gpu.guard():
        if len(set(group.all_gather_obj(gpu.uuid()))) < group.world_size:
            # NCCL lets ranks share a GPU only if it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"bench-{group.rank}"
        yield torch.device("cuda", gpu.index)


@contextlib.contextmanager
def _meter(
    group: StatelessProcessGroup, job: Job, device: torch.device
) -> Iterator[tuple[str | None, Callable[[Case], Samples]]]:
    """The backend of the tensor calls, if there are any, and what measures a case."""
    kind = OPERATIONS[job.operation].kind
    if kind is Kind.TENSOR:
        with PyNcclCommunicator(group, device, timeout=300, backend=job.backend) as comm:
            yield comm.backend, functools.partial(tensor_timing.measure, comm, job)
    elif kind is Kind.OBJECT:
        yield None, functools.partial(group_timing.measure_objects, group, job)
    elif kind is Kind.BARRIER:
        yield None, functools.partial(group_timing.measure_barrier, group, job)
    else:
        yield None, lambda _: group_timing.measure_creation(group, job, device)


def _row(group: StatelessProcessGroup, job: Job, case: Case, own: Samples) -> dict[str, Any]:
    micros = np.array(own.seconds) * 1e6 / (2 if OPERATIONS[job.operation].round_trip else 1)
    mine = float(micros.mean()), *np.percentile(micros, (50, 99)).tolist(), own.wrong
    means, medians, tails, wrongs = zip(*group.all_gather_obj(mine), strict=True)
    algbw = case.size / max(means) / 1e3 if max(means) else 0.0
    return {
        "size": case.size,
        "count": case.numel,
        "type": dtype_name(case.dtype) if case.dtype else "bytes" if case.size else "none",
        "redop": case.op,
        "calls": len(micros),
        "time_us": max(means),
        "algbw_gb_s": algbw,
        "busbw_gb_s": algbw * bus_factor(job.operation, job.ranks),
        "wrong": sum(wrongs),
        "p50_us": max(medians),
        "p99_us": max(tails),
    }


def _line(cells: list[Any]) -> str:
    return " ".join(
        f"{cell:>{width}{'.2f' if isinstance(cell, float) else ''}}"
        for cell, (_, _, width, _) in zip(cells, _COLUMNS, strict=True)
    )
