import subprocess
import sys
from pathlib import Path

import pytest

from stateless_pg import PyNcclCommunicator
from stateless_pg.cli import main
from tests.support import caught


def bench(flags):
    return main(["bench", "all_reduce", *flags.split()])


def rows(capfd):
    lines = capfd.readouterr().out.splitlines()
    return [line.split() for line in lines if not line.startswith("#")]


def test_the_installed_demo_shows_each_ranks_result():
    command = [Path(sys.executable).with_name("stateless-pg"), "demo"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (run.returncode, run.stderr) == (0, "")
    for line in ("rank 0: 18", "rank 1: 18", "rank 2: 18", "rank 3:  6"):
        assert line in run.stdout


def test_the_demo_says_how_many_gpus_it_lacks(crowd, capfd, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert crowd.start(caught, main, ["demo", "--device", "cuda"]).result().error.code == 2
    assert "needs 4 GPUs, and this process sees 0" in capfd.readouterr().err


def test_bench_prints_nccl_tests_columns_for_each_size(capfd):
    flags = "-b 4K -e 1M -f 16 -n 3 -w 1 -d half -o max --ranks 4"
    assert bench(flags) == 0
    table = rows(capfd)
    assert [row[:4] for row in table] == [
        [str(size), str(size // 2), "float16", "max"] for size in (4096, 65536, 1 << 20)
    ]
    for size, _, _, _, time, algbw, busbw, wrong, p50, p99 in table:
        assert float(algbw) == pytest.approx(int(size) / float(time) / 1e3, abs=0.011, rel=0.01)
        assert float(busbw) == pytest.approx(1.5 * float(algbw), abs=0.02)
        assert wrong == "0" and 0 < float(p50) <= float(p99)


def test_bench_finds_no_wrong_value_for_any_type_and_op(capfd):
    assert bench("-b 1K -e 1K -n 1 -d all -o all --ranks 3") == 0
    assert [row[7] for row in rows(capfd)] == ["0"] * 50


def test_bench_counts_a_wrong_value_in_any_timed_call(capfd, monkeypatch):
    right, calls = PyNcclCommunicator.all_reduce, []

    def faulty(comm, tensor, *args, **kwargs):
        result = right(comm, tensor, *args, **kwargs)
        calls.extend([tensor] * (tensor.numel() == 16))
        if comm.rank == 1 and tensor.numel() == 16 and len(calls) == 2:
            result[3] += 1
        return result

    monkeypatch.setattr(PyNcclCommunicator, "all_reduce", faulty)
    assert bench("-b 64 -e 64 -n 5 -w 0") == 1
    assert rows(capfd)[0][7] == "1"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-b 1X", "'1X' is not a size"),
        ("-b 1M -e 1K", "is below -b"),
        ("-f 1", "2 or more"),
        ("--ranks 0", "1 or more"),
        ("-d float128", "invalid choice"),
    ],
)
def test_a_bad_flag_is_explained(flags, words, capfd):
    with pytest.raises(SystemExit) as stop:
        bench(flags)
    assert stop.value.code == 2 and words in capfd.readouterr().err
