"""The example and the benchmark run as a user would run them, on inputs made on the spot."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import weights as benchmark

pytestmark = pytest.mark.long

EXAMPLE = Path(__file__).parents[2] / "examples" / "sync_weights.py"

# In the example's own process, because importing transformers is most of this test's time.
BUILD_AND_RUN = """
import runpy, sys
from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer, logging

logging.disable_progress_bar()
del sys.argv[0]
vocabulary = {letter: number for number, letter in enumerate(sorted(ByteLevel.alphabet()))}
GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(sys.argv[1])
sizes = dict(vocab_size=257, n_positions=128, n_embd=16, n_layer=2, n_head=2)
config = GPT2Config(**sizes, bos_token_id=256, eos_token_id=256)
GPT2LMHeadModel(config).save_pretrained(sys.argv[1])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_workers_logits_follow_the_trainers_through_a_workers_replacement(tmp_path):
    command = [sys.executable, "-c", BUILD_AND_RUN, EXAMPLE, tmp_path]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as run:
        try:
            out, err = run.communicate(timeout=100)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    assert run.returncode == 0, err
    lines = out.splitlines()
    assert lines.pop(2) == "step 3: lost worker 2; waiting for another"
    pattern = r"step (\d): .* pushed 29 tensors, .* off by (\[.*\]), then by \[0.0, 0.0\]"
    steps = [re.fullmatch(pattern, line).groups() for line in lines]
    assert [step for step, _ in steps] == ["1", "2", "3", "4"]
    assert all(min(json.loads(before)) > 0 for _, before in steps)


def test_the_benchmark_reports_time_and_memory_for_every_method(crowd, tmp_path):
    def run():
        path = tmp_path / "figures.json"
        flags = "--workloads small --tensors 8 --backends shm --ranks 2 --rounds 2 --json"
        sys.argv[1:] = [*flags.split(), str(path)]
        benchmark.main()
        return json.loads(path.read_text())

    results = crowd.start(run).result()
    assert (results["format"], results["version"]) == ("stateless-pg weights benchmark", 1)
    assert len({row["method"] for row in results["figures"]}) == 5
    for row in results["figures"]:
        assert (row["tensors"], row["bytes"], len(row["seconds"])) == (8, 16896, 2)
        assert row["sender_peak_bytes"] >= 0 and row["receiver_peak_bytes"] >= 0


@pytest.mark.parametrize(("ours", "verdict"), [(1.4, "0.71x (≥ 0.7: met)"), (1.5, "**missed**")])
def test_the_benchmark_judges_a_target_by_medians(ours, verdict):
    about = {"workload": "model", "backend": "shm", "ranks": 2, "tensors": 1, "bytes": 1}
    about |= {"sender_peak_bytes": 0, "receiver_peak_bytes": 0}
    times = {benchmark.INTO: [ours, ours, 99], benchmark.CONTIGUOUS: [1], benchmark.LOOP: [9]}
    rows = [about | {"method": method, "seconds": seconds} for method, seconds in times.items()]
    assert verdict in benchmark.table(rows)
