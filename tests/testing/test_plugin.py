SAMPLE = """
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

@multi_gpu_test(num_gpus=999)
def test_needs_gpus():
    assert False

@multi_gpu_test(0)
def test_needs_none():
    pass
"""


def test_marked_tests_run_on_ranks(pytester):
    pytester.makepyfile(SAMPLE)
    run = pytester.runpytest_subprocess("-rs", "--strict-markers", timeout=100)
    run.assert_outcomes(passed=6, failed=1, skipped=2)
    run.stdout.fnmatch_lines(["rank 1 raised AssertionError: assert 1 != 1"])
    run.stdout.fnmatch_lines_random(["*not today*", "*needs 999 GPUs*"])
    run.stdout.no_fnmatch_line("*AbortedError*")
