SAMPLE = """
import time
import pytest
from stateless_pg.testing import multi_gpu_test

@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("word", ["a", "b"])
def test_passes(group, word, tmp_path):
    assert group.all_gather_obj(word) == [word] * group.world_size and tmp_path.is_dir()

class TestInAClass:
    @pytest.mark.ranks(2, start_method="spawn", env={"N": "1"})
    def test_spawned(self, group):
        import os
        assert group.all_gather_obj(os.environ["N"]) == ["1", "1"]

@pytest.mark.ranks(3)
def test_fails(group):
    assert group.rank != 1
    group.barrier()

@pytest.mark.ranks(2)
def test_skips(group):
    if group.rank:
        pytest.skip("not today")
    group.barrier()

@pytest.mark.ranks(2)
def test_a_skip_hides_no_failure(group):
    if group.rank == 0:
        pytest.skip("first")
    time.sleep(0.2)
    raise KeyError("second")

@pytest.mark.ranks(2)
async def test_async_fails(group):
    raise KeyError("awaited")

@pytest.mark.ranks(2)
def test_xfails(group):
    pytest.xfail("known")

@pytest.mark.ranks(2, may_die=[1])
def test_a_rank_may_die(group):
    if group.rank:
        raise SystemExit(1)

@multi_gpu_test(num_gpus=999)
def test_needs_gpus():
    assert False

@multi_gpu_test(0)
def test_needs_none():
    pass
"""

MISUSE = """
import pytest

@pytest.fixture
def comm(group):
    return group

@pytest.mark.ranks(2)
def test_with_a_fixture(group, comm):
    pass
"""


def test_marked_tests_run_on_ranks(pytester):
    pytester.makepyfile(SAMPLE)
    pytester.makepyfile(test_misuse=MISUSE)
    flags = "-rs", "--strict-markers", "--continue-on-collection-errors"
    run = pytester.runpytest_subprocess(*flags, timeout=100)
    run.assert_outcomes(passed=7, failed=3, skipped=2, xfailed=1, errors=1)
    run.stdout.fnmatch_lines(["rank 1 raised AssertionError: assert 1 != 1"])
    run.stdout.fnmatch_lines_random(
        ["*not today*", "*fixtures cannot take it*", "*needs 999 GPUs*"]
    )
    run.stdout.no_fnmatch_line("*AbortedError*")
