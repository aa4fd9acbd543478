"""Time an operation over a range of sizes, and verify what it computes.

Times are in microseconds and bandwidths in GB/s, for the slowest rank. The command starts its own
ranks, unless torchrun, srun or mpirun has started it as one.
"""

from __future__ import annotations

import argparse
import os
from typing import Any

import torch

from stateless_pg import StatelessProcessGroup
from stateless_pg._group import read_launch
from stateless_pg.cli._bench import files, sweep
from stateless_pg.cli._bench.flags import add_arguments, read_job
from stateless_pg.cli._bench.job import Job
from stateless_pg.testing import RankError, run_ranks

__all__ = ["add_arguments", "run"]


def run(options: argparse.Namespace) -> int:
    launch = read_launch(os.environ)
    launched = launch.world_size > 1 or "TORCHELASTIC_RUN_ID" in os.environ
    if launched and options.ranks not in (None, launch.world_size):
        raise ValueError(f"--ranks is {options.ranks}, but the launcher has {launch.world_size}")
    job = read_job(options, launch.world_size if launched else options.ranks or 2)
    if launch.rank == 0:
        files.check(options.json, options.plot)
    if launched:
        torch.set_num_threads(1)
        with StatelessProcessGroup.from_env() as group:
            report = sweep.run(group, job)
    else:
        report = _start_ranks(job)
    if launch.rank == 0:
        files.write(report, options.json, options.plot)
    return 1 if report["wrong"] else 0


def _start_ranks(job: Job) -> dict[str, Any]:
    method = "spawn" if job.device == "cuda" else None
    try:
        return run_ranks(sweep.run, job.ranks, job, timeout=float("inf"), start_method=method)[0]
    except RankError as error:
        if isinstance(error.__cause__, BrokenPipeError):  # as under `| head`, which is no failure
            raise error.__cause__ from None
        raise
