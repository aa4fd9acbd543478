import itertools
import json
import subprocess
import sys

import pytest
import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg.cli import main

# On 4 ranks: busbw over algbw, and the size that 1002 bytes is rounded to.
SIZED = {
    "all_reduce": (1.5, 1000),
    "broadcast": (1, 1000),
    "reduce": (1, 1000),
    "all_gather": (0.75, 992),
    "all_gatherv": (0.75, 992),
    "reduce_scatter": (0.75, 992),
    "reduce_scatterv": (0.75, 992),
    "all_to_all": (0.75, 992),
    "gather": (0.75, 992),
    "scatter": (0.75, 992),
    "sendrecv": (1, 1000),
    "pingpong": (1, 1000),
    "broadcast_obj": (1, 1002),
    "all_gather_obj": (0.75, 1000),
    "gather_obj": (0.75, 1000),
    "scatter_obj": (0.75, 1000),
    "pingpong_obj": (1, 1002),
}


@pytest.fixture
def bench(tmp_path):
    def run(flags):
        code = main(["bench", *flags.split(), "--json", str(tmp_path / "out.json")])
        report = json.loads((tmp_path / "out.json").read_text())
        assert code == bool(report["wrong"])
        return report

    return run


@pytest.mark.parametrize("operation", SIZED)
def test_each_operation_is_right_and_counted_as_nccl_tests_counts_it(operation, bench):
    (row,) = bench(f"{operation} -b 1002 -e 1002 -n 3 -w 1 --ranks 4 --root 2")["rows"]
    factor, size = SIZED[operation]
    assert (row["size"], row["calls"], row["wrong"]) == (size, 3, 0)
    assert row["algbw_gb_s"] == pytest.approx(size / row["time_us"] / 1e3)
    assert row["busbw_gb_s"] == pytest.approx(factor * row["algbw_gb_s"])


@pytest.mark.parametrize("operation", ["barrier", "create", "subgroup", "communicator"])
def test_an_operation_with_no_size_gives_one_row(operation, bench):
    (row,) = bench(f"{operation} -n 2 -w 1 --ranks 3")["rows"]
    assert (row["size"], row["calls"], row["wrong"]) == (0, 2, 0)


def test_unequal_shares_are_right_for_any_type_and_op(bench):
    report = bench("reduce_scatterv -b 3K -e 3K -n 1 -w 0 -d all -o all --ranks 3")
    assert [row["wrong"] for row in report["rows"]] == [0] * 50


def test_the_report_names_its_format_backend_hardware_and_versions(bench):
    report = bench("all_gather -e 8 -n 1 --backend gloo")
    assert (report["format"], report["version"]) == ("stateless-pg bench", 1)
    assert (report["backend"], report["timing"], report["ranks"]) == ("gloo", "host", 2)
    assert [place["cores"] > 0 and place["gpu"] for place in report["hardware"]] == [None, None]
    assert report["versions"]["torch"] == torch.__version__


def test_a_call_that_writes_nothing_is_all_wrong(bench, monkeypatch):
    monkeypatch.setattr(PyNcclCommunicator, "all_to_all", lambda *_: None)
    assert bench("all_to_all -b 64 -e 64 -n 3")["wrong"] == 16 * 3 * 2


def test_each_wrong_object_is_counted(bench, monkeypatch):
    monkeypatch.setattr(StatelessProcessGroup, "scatter_obj", lambda *_: b"other")
    assert bench("scatter_obj -b 64 -e 64 -n 3")["wrong"] == 3 * 2


def test_a_barrier_that_lets_a_rank_go_early_is_wrong(bench, monkeypatch):
    calls = itertools.count()

    def early(group):
        # Rank 1 enters its second timed barrier only once rank 0 has left its own first two.
        number = next(calls)
        if (group.rank, number) == (0, 3):
            group.send_obj(None, 1)
        if (group.rank, number) == (1, 1):
            group.recv_obj(0)

    monkeypatch.setattr(StatelessProcessGroup, "barrier", early)
    assert bench("barrier -n 3 -w 0")["wrong"] >= 1


@pytest.mark.long
def test_under_torchrun_the_ranks_join_and_one_reports(tmp_path, port):
    meeting = f"--master-addr 127.0.0.1 --master-port {port}"
    launcher = f"-m torch.distributed.run --nproc-per-node 2 {meeting}"
    command = f"-m stateless_pg bench create -n 2 -w 0 --json {tmp_path}/out.json"
    run = subprocess.run(
        [sys.executable, *launcher.split(), *command.split()], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("# create on 2 ranks") == run.stdout.count("# wrong values: 0") == 1
    assert len(json.loads((tmp_path / "out.json").read_text())["hardware"]) == 2


def test_the_plot_is_drawn(bench, tmp_path):
    pytest.importorskip("matplotlib")
    bench(f"broadcast -e 64 -n 1 --plot {tmp_path}/out.png")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("all_reduce --plot out.png", "pip install '.[plot]'"),
        ("all_reduce --json no/such/folder.json", "cannot write to"),
        ("barrier --plot out.png", "no size to plot"),
        ("all_reduce --graph", "needs --device cuda"),
        ("all_reduce --backend nccl", "does not run on --device cpu"),
        ("barrier --backend shm", "uses no communicator"),
        ("broadcast --root 2", "below the number of ranks"),
        ("pingpong --ranks 3", "an even number"),
    ],
)
def test_what_cannot_work_is_refused_before_measuring(flags, words, capfd, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    with pytest.raises(SystemExit) as stop:
        main(["bench", *flags.split()])
    out, err = capfd.readouterr()
    assert (stop.value.code, out) == (2, "") and words in err
