import gc
import math
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from stateless_pg import StatelessProcessGroup
from stateless_pg.testing import RankError, get_open_port, run_ranks
from tests.support import HOST, eventually, holdings, tell


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _report(group, word):
    everyone = group.all_gather_obj(group.rank)
    return word, everyone, torch.tensor([group.rank]).item(), os.environ.get("COLOUR")


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_results_come_back_by_rank_with_each_ranks_variables(start_method, monkeypatch):
    monkeypatch.setenv("COLOUR", "grey")
    env = [{"COLOUR": "red"}, {"COLOUR": None}, {}]
    got = run_ranks(_report, 3, "hi", start_method=start_method, env=env)
    assert got == [("hi", [0, 1, 2], r, colour) for r, colour in enumerate(["red", None, "grey"])]
    assert os.environ["COLOUR"] == "grey"


def test_variables_may_be_shared_or_a_function_of_the_rank():
    def read(group):
        return os.environ["N"]

    assert run_ranks(read, 2, env={"N": "x"}) == ["x", "x"]
    assert run_ranks(read, 2, env=lambda rank: {"N": rank}, timeout=math.inf) == ["0", "1"]
    with pytest.raises(ValueError, match="1 entries for 2 ranks"):
        run_ranks(read, 2, env=[{}])


def test_large_results_and_tensors_outlive_their_ranks():
    tensors = run_ranks(lambda group: torch.full((1 << 20,), group.rank), 2)
    assert [tensor[-1].item() for tensor in tensors] == [0, 1]


def test_rank_0_may_finish_first():
    def talk(group):
        if group.rank == 1:
            time.sleep(0.2)
            group.send_obj("late", 2)
        return group.recv_obj(1) if group.rank == 2 else None

    assert run_ranks(talk, 3) == [None, None, "late"]


@pytest.mark.parametrize("inside_with", [False, True])
def test_a_failure_shows_the_first_rank_to_fail_and_not_its_peers(inside_with, port):
    def divide(group):
        if not inside_with:
            return 1 / 0 if group.rank == 2 else group.barrier()
        try:
            with StatelessProcessGroup.create(HOST, port, group.rank, 3) as own:
                return 1 / 0 if group.rank == 2 else own.barrier()
        finally:
            time.sleep(0.2 * (group.rank == 2))  # so that its peers report first

    with pytest.raises(RankError, match="rank 2 raised ZeroDivisionError") as failure:
        run_ranks(divide, 3)
    assert failure.value.rank == 2 and type(failure.value.__cause__) is ZeroDivisionError
    assert "1 / 0" in str(failure.value) and "AbortedError" not in str(failure.value)


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1 was killed by SIGKILL"),
        (lambda: os._exit(0), "rank 1 exited with code 0 before"),
        (lambda: sys.exit(3), "rank 1 raised SystemExit: 3"),
        (lambda: lambda: None, "rank 1 raised .*(pickle|local object)"),
    ],
)
def test_a_rank_that_gives_no_result_is_named(end, words):
    with pytest.raises(RankError, match=words):
        run_ranks(lambda group: end() if group.rank else group.recv_obj(1), 2)


def test_a_hang_shows_every_ranks_stack_and_leaves_no_process(tmp_path):
    def sleeps_for_ever(group):
        helper = subprocess.Popen(["sleep", "100"])
        (tmp_path / str(group.rank)).write_text(f"{os.getpid()} {helper.pid}")
        group.barrier()
        if group.rank == 0:
            time.sleep(100)
        elif group.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(100)
        elif group.rank == 2:
            group.recv_obj(0)

    gc.collect()  # earlier tests' garbage holds descriptors too
    before = holdings()
    with pytest.raises(RankError, match="still running after 2 s") as failure:
        run_ranks(sleeps_for_ever, 4, timeout=2)
    text = str(failure.value)
    assert text.count("in sleeps_for_ever") == 3 and "in recv_obj" in text
    assert "rank 3 has finished" in text and failure.value.rank is None
    pids = [int(pid) for path in tmp_path.iterdir() for pid in path.read_text().split()]
    assert len(pids) == 8
    eventually(lambda: not any(map(running, pids)))
    eventually(lambda: holdings() == before)


def test_ranks_end_when_their_launcher_is_killed(crowd):
    def report_and_wait(group):
        pids = group.gather_obj(os.getpid(), 0)
        if pids:
            tell(pids)
        time.sleep(100)

    launcher = crowd.start(run_ranks, report_and_wait, 2)
    pids = launcher.hear()
    launcher.kill()
    eventually(lambda: not any(map(running, pids)))


def _after_parallel_work():
    torch.set_num_threads(2)
    torch.ones(1 << 22).sum()
    return run_ranks(lambda group: torch.ones(1 << 22).sum().item(), 2, timeout=20)


def test_ranks_can_use_torch_after_the_parent_has_started_its_threads(crowd):
    # A new interpreter: a fork of this one, which may have used OpenMP, could not use it again.
    assert crowd.start(_after_parallel_work, start_method="spawn").result(60) == [1 << 22] * 2


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_an_open_port_is_kept_for_whoever_asks_for_it(host):
    ports = [get_open_port(host) for _ in range(300)]
    assert len(set(ports)) == 300
    with (
        socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as stranger,
        pytest.raises(OSError, match="in use"),
    ):
        stranger.bind((host, ports[0]))
    with StatelessProcessGroup.create(host, ports[0], 0, 1) as group:
        assert group.address.endswith(f":{ports[0]}")


def test_what_ranks_printed_survives_their_being_killed(crowd, tmp_path):
    def print_and_hang(group):
        print(f"rank {group.rank} was here")
        group.barrier()
        1 / group.rank and time.sleep(100)

    def with_buffered_output():
        with open(tmp_path / "out", "a") as sys.stdout, pytest.raises(RankError):
            run_ranks(print_and_hang, 2)

    crowd.start(with_buffered_output).result()
    assert sorted((tmp_path / "out").read_text().splitlines()) == [
        f"rank {rank} was here" for rank in range(2)
    ]


class _Fragile:
    def __reduce__(self):
        return int, ("not a number",)


def test_a_result_that_does_not_unpickle_names_its_rank():
    with pytest.raises(RankError, match="rank 1 returned a result that does not unpickle"):
        run_ranks(lambda group: group.rank and _Fragile(), 2)
