import contextlib
import gc
import logging
import math
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from stateless_pg import PeerLostError, StatelessProcessGroup
from stateless_pg.cli import main
from stateless_pg.testing import RankError, _helpers, _waits, get_open_port, run_ranks
from tests.support import HOST, eventually, holdings, results, tell
from tests.support.namespaces import Network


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
    assert 'group "run_ranks": rank 2 in recv_obj(src=0); waiting for rank 0' in text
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
def test_any_socket_can_bind_an_open_port(host):
    for address in (host, ""):
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as plain:
            plain.bind((address, get_open_port(host)))
    port = get_open_port(host)
    with StatelessProcessGroup.create(host, port, 0, 1) as group:
        assert group.address.endswith(f":{port}")


@pytest.mark.parametrize("ephemeral", [(32768, 60999), (10000, 65535), (1024, 65535)])
def test_an_open_port_is_given_to_nobody_else_and_holds_nothing(crowd, ephemeral):
    def take(count):
        gc.collect()
        before, ports = holdings(), [get_open_port() for _ in range(count)]
        assert holdings() == before
        return ports

    def set_range():
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("{} {}".format(*ephemeral))

    with Network(1) as (host,):
        crowd.start(host.run, set_range).result()
        first, second = results([crowd.start(host.run, take, 150) for _ in range(2)])
        ports = (
            first + second + crowd.start(host.run, take, 50).result()
        )  # claims outlive processes
    assert len(set(ports)) == 350
    assert ephemeral[0] == 1024 or not set(ports).intersection(
        range(ephemeral[0], ephemeral[1] + 1)
    )


def test_a_port_in_use_is_passed_over_until_none_is_left(crowd, monkeypatch):
    def exhaust():
        with socket.create_server(("127.0.0.2", 20000)):
            assert get_open_port() == 20001
            with pytest.raises(OSError, match="given out this minute"):
                get_open_port()

    monkeypatch.setattr(_helpers, "_candidates", lambda: [20000, 20001, 20002, 20003])
    with Network(1) as (host,):
        crowd.start(host.run, exhaust).result()


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def _interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGINT)


def test_ranks_that_may_die_give_none_and_the_others_have_time_to_recover():
    def recover(group):
        group.barrier()
        ends = {1: _kill, 2: lambda: os._exit(0), 3: lambda: sys.exit(3), 5: _interrupt}
        if end := ends.get(group.rank):
            end()
        with pytest.raises(PeerLostError):
            group.barrier()
        time.sleep(1.2)  # longer than the ranks get after a failure
        return group.shrink().all_gather_obj(group.rank)

    assert run_ranks(recover, 6, may_die=range(1, 6)) == [[0, 4], None, None, None, [0, 4], None]


@pytest.mark.parametrize(
    ("ends", "words"),
    [
        ([int, lambda: 1 / 0], "rank 1 raised ZeroDivisionError"),
        ([_kill, _kill], "rank 0 was killed by SIGKILL"),
        ([lambda: time.sleep(100), _kill], "(?s)still running.*rank 1 has died"),
    ],
)
def test_may_die_excuses_nothing_else(ends, words):
    def end(group):
        with contextlib.suppress(PeerLostError):
            group.barrier()
        ends[group.rank]()

    with pytest.raises(RankError, match=words):
        run_ranks(end, 2, may_die=[1], timeout=2 if "still" in words else 60)


@pytest.mark.parametrize("bad", [1, None, "1", [2], [-1], [True], [0.0]])
def test_may_die_takes_only_ranks(bad):
    with pytest.raises((TypeError, ValueError), match="may_die must be"):
        run_ranks(print, 2, may_die=bad)


@pytest.mark.parametrize("token", [None, "the caller's"])
def test_a_stuck_run_says_where_to_ask_and_status_answers(token, monkeypatch, capsys, tmp_path):
    def stuck(group):
        if group.rank == 0:
            eventually((tmp_path / "asked").exists, 30)
        group.barrier()
        return os.environ.get("STATELESS_PG_TOKEN")

    class User(logging.Handler):
        def emit(self, record):
            main(re.search("`stateless-pg (.*)`", record.getMessage())[1].split())
            (tmp_path / "asked").touch(exist_ok=False)

    def stuck_for_long(self, at_least):
        return [line for line in waits(self, at_least) if "in barrier" in line]

    waits = _waits.Lookout.waits
    monkeypatch.setattr(_waits.Lookout, "waits", stuck_for_long)  # and not a slow start
    monkeypatch.setattr(_waits, "_SUSPECT_SECONDS", 0.2)
    monkeypatch.setattr(_waits._log, "handlers", [User()])
    monkeypatch.setenv("STATELESS_PG_TOKEN", token or "")
    env = [{"STATELESS_PG_TOKEN": "its own"}, {"STATELESS_PG_TOKEN": None}]
    assert run_ranks(stuck, 2, env=env) == ["its own", None]
    assert re.search(r"(?s)missing: rank 0.*in barrier for", capsys.readouterr().out)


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
