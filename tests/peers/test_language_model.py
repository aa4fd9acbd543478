"""The tensor-parallel example on its real model, which this downloads."""

import pytest

from tests.test_examples import output_of


@pytest.mark.timeout(330)
def test_two_ranks_of_pythia_write_what_one_process_does():
    text, *ranks = output_of("tensor_parallel_lm.py", seconds=300, may_warn=True)
    assert text.startswith("one process: 'The quickest way to share work between two computers is")
    assert " to use a USB port." in text
    assert ranks == [f"rank {rank}, with 50% of the weights: the same 32 tokens" for rank in (0, 1)]
