"""The examples run as a user would run them, and print the right results."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name, *arguments, seconds=100, may_warn=False):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, EXAMPLES / name, *arguments], start_new_session=True, **pipes
    ) as run:
        try:
            out, err = run.communicate(timeout=seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    assert run.returncode == 0, err
    assert may_warn or err == ""
    return out.splitlines()


def test_the_engine_layout_has_the_right_groups_and_computes_the_unsharded_result():
    grid, weights = np.arange(8).reshape(2, 2, 2), np.arange(16.0).reshape(4, 4)
    outputs = [(np.full(4, replica + 1) @ weights @ (weights + 1)).tolist() for replica in (0, 1)]
    assert output_of("engine_layout.py") == [
        f"rank {grid[d, p, t]}: tp {grid[d, p].tolist()}, pp {grid[d, :, t].tolist()}, "
        f"dp {grid[:, p, t].tolist()}" + (f", outputs {outputs}" if p else "")
        for d, p, t in np.ndindex(2, 2, 2)
    ]


def test_the_job_that_loses_rank_zero_carries_on():
    assert output_of("lose_rank_zero.py") == [
        "step 0: 4 ranks sum to 10",
        "step 1: 4 ranks sum to 10",
        "lost [0]; going on with [1, 2, 3]",
        "step 2: 3 ranks sum to 9",
        "step 3: 3 ranks sum to 9",
    ]


@pytest.mark.long
def test_a_tensor_parallel_language_model_writes_what_one_process_does(tiny_lm):
    _, *ranks = output_of("tensor_parallel_lm.py", tiny_lm, may_warn=True)
    for rank, line in zip((0, 1), ranks, strict=True):
        assert re.fullmatch(rf"rank {rank}, with 5\d% of the weights: the same 32 tokens", line)


@pytest.mark.long
def test_the_fleet_shrinks_grows_and_outlives_its_server():
    lines = output_of("rollout_fleet.py", may_warn=True)
    two, one, three = (f"replicas with the trainer's weights: {count}" for count in (2, 1, 3))
    assert lines[0] == two and lines[1] in ("lost rank 1", "lost rank 2") and lines[2] == one
    # The two newcomers may be admitted at different steps.
    assert lines[3:-3] in ([], [two])
    assert lines[-3:] == [three, "killing the server, and starting another", three]
