"""The tensor-parallel examples on their real models, which this downloads."""

import json
import re

import pytest

from tests.test_examples import output_of


@pytest.mark.timeout(330)
def test_two_ranks_of_pythia_write_what_one_process_does():
    text, *ranks = output_of("tensor_parallel_lm.py", seconds=300, may_warn=True)
    assert text.startswith("one process: 'The quickest way to share work between two computers is")
    assert " to use a USB port." in text
    assert ranks == [f"rank {rank}, with 50% of the weights: the same 32 tokens" for rank in (0, 1)]


@pytest.mark.timeout(330)
def test_two_replicas_of_smollm_follow_an_fsdp_trainer_after_a_death_in_mid_push():
    lines = output_of("sharded_sync.py", seconds=300, may_warn=True)
    assert lines.pop(1) == "step 2: lost rank 5 in mid-push"
    pattern = r"step (\d): loss (.*); MB sent .*, received (.*); logits within (.*)"
    steps, losses, received, gaps = zip(
        *(map(json.loads, re.fullmatch(pattern, line).groups()) for line in lines), strict=True
    )
    assert steps == (1, 3) and losses[1] < losses[0] and max(gaps) < 0.01

    def megabytes(query_rows, kv_rows):
        rows = 49152 + 1 + 30 * (2 + 2 * query_rows + 2 * kv_rows + 3 * 1536 // 2)
        return round(rows * 576 * 4 / 1e6, 3)

    held = [megabytes(288, 32), megabytes(288, 32), megabytes(320, 64), megabytes(256, 64)]
    assert received == (held, held)
