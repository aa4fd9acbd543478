"""The examples and the benchmarks run as a user would run them, on inputs made on the spot."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import sharded
from benchmarks import weights as benchmark
from stateless_pg import PyNcclCommunicator
from stateless_pg.testing import RankError, run_ranks

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[2] / "examples"

# In the example's own process, because importing transformers is most of this test's time.
BUILD_AND_RUN = """
import runpy, sys
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Tokenizer, logging

logging.disable_progress_bar()
del sys.argv[0]
vocabulary = {letter: number for number, letter in enumerate(sorted(ByteLevel.alphabet()))}
GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(sys.argv[1])
config = AutoConfig.for_model(**%r, vocab_size=257, bos_token_id=256, eos_token_id=256)
AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[1])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def output_on_a_random_model(example, folder, **config):
    command = [sys.executable, "-c", BUILD_AND_RUN % config, EXAMPLES / example, folder]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as run:
        try:
            out, err = run.communicate(timeout=100)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)
    assert run.returncode == 0, err
    return out.splitlines()


def test_the_workers_logits_follow_the_trainers_through_a_workers_replacement(tmp_path):
    sizes = {"n_positions": 128, "n_embd": 16, "n_layer": 2, "n_head": 2}
    lines = output_on_a_random_model("sync_weights.py", tmp_path, model_type="gpt2", **sizes)
    assert lines.pop(2) == "step 3: lost worker 2; waiting for another"
    pattern = r"step (\d): .* pushed 29 tensors, .* off by (\[.*\]), then by \[0.0, 0.0\]"
    steps = [re.fullmatch(pattern, line).groups() for line in lines]
    assert [step for step, _ in steps] == ["1", "2", "3", "4"]
    assert all(min(json.loads(before)) > 0 for _, before in steps)


def test_both_replicas_follow_an_fsdp_trainer_after_a_death_in_mid_push(tmp_path):
    width, inner, head, layers = 48, 64, 16, 2
    config = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 3, "num_key_value_heads": 3, "tie_word_embeddings": True}
    config |= {"model_type": "llama", "initializer_range": 0.2}
    lines = output_on_a_random_model("sharded_sync.py", tmp_path, **config)
    assert lines.pop(1) == "step 2: lost rank 5 in mid-push"

    def megabytes(query_rows, kv_rows):
        rows = 257 + 1 + layers * (2 + 2 * query_rows + 2 * kv_rows + 3 * inner // 2)
        return round(rows * width * 4 / 1e6, 3)

    by_torch = megabytes(width // 2, head // 2)
    held = [by_torch, by_torch, megabytes(2 * head, head), megabytes(head, head)]
    for step, line in zip((1, 3), lines, strict=True):
        received, gap = re.fullmatch(rf"step {step}: .* received (.*); .* (\S+)", line).groups()
        assert json.loads(received) == held and float(gap) < 1e-4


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


def test_the_sharded_benchmark_reports_bytes_and_times_for_every_method(crowd, tmp_path):
    def run():
        path = tmp_path / "figures.json"
        flags = "--sections push planning --backends shm --rounds 2 --layers 1 --vocabulary 8"
        sys.argv[1:] = [*flags.split(), "--tensors", "50", "--side", "4", "--json", str(path)]
        sharded.main()
        return json.loads(path.read_text())["figures"]

    figures = crowd.start(run).result()
    (ours, *rivals), plans = figures[:3], figures[3:]
    whole, uncut = ours["model_bytes"], (3 + 2 * sharded.HEAD) * sharded.WIDTH * 2
    assert ours["bytes"][2:] == ours["held"][2:] == [(whole + uncut) // 2] * 4
    assert [row["bytes"][2:] for row in rivals] == [[whole] * 4] * 2
    assert [len(row["seconds"]) for row in (ours, *rivals)] == [2] * 3
    assert [[rank["names"] for rank in row["ranks"]] for row in plans] == [[50, 50], [50, 18]]


def test_the_sharded_benchmark_refuses_a_method_that_delivers_nothing():
    def rank(group):
        checked = [(torch.ones(2), torch.ones(2))]
        sharded.time_rounds(PyNcclCommunicator(group, "cpu"), {"idle": int}, checked, 1)

    with pytest.raises(RankError, match="idle delivered wrong data"):
        run_ranks(rank, 1)


def test_the_code_that_times_ipc_runs_on_the_cpu_too():
    rows = sharded.rows_of(run_ranks(sharded.on_one_device, 2, "cpu", 1, 2))
    assert [(row["bytes"][1], len(row["seconds"])) for row in rows] == [(1 << 20, 2)] * 2
    assert "1 MiB" in sharded.ipc_table(rows) and "not measured" in sharded.ipc_table([])


@pytest.mark.parametrize(
    ("seconds", "received", "verdicts"),
    [(2, 102, ["met", "met"]), (2.1, 103, ["**missed**", "**missed**"])],
)
def test_the_sharded_push_is_judged_by_its_quicker_rival_and_its_worst_worker(
    seconds, received, verdicts
):
    about = {"backend": "shm", "tensors": 1, "model_bytes": 1, "first_seconds": 1}
    about |= {"held": [0, 0, *[100] * 4], "bytes": [0, 0, 100, 100, 100, received]}
    times = {sharded.SHARDED: [seconds, seconds, 99], sharded.AT_ONCE: [9], sharded.ONE_BY_ONE: [4]}
    rows = [about | {"method": method, "seconds": each} for method, each in times.items()]
    assert re.findall(r": (\S+)\)", sharded.push_table(rows)) == verdicts
