"""What goes wrong around a restart of the server is named, and in time."""

import contextlib
import math
import signal
import threading
import time

import pytest

from stateless_pg import RendezvousServer
from stateless_pg._group.client.keeper import Keeper
from stateless_pg._group.client.resumable import Phase, ResumableLifeline
from stateless_pg.errors import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    PeerLostError,
    RendezvousError,
)
from tests.support import caught, eventually, results, tell
from tests.support.groups import await_call, await_waiters, expect, fails, freeze, join, status
from tests.support.restarts import Service, around, pause

WITHIN = 2


def barrier_after_pause(rank, address, size):
    group = join(address, rank, size)
    pause()
    return caught(group.barrier)


@pytest.mark.long
def test_a_server_that_does_not_return_is_named(crowd):
    service = Service(crowd, WITHIN).start()
    members = crowd.ranks(barrier_after_pause, 2, service.address, 2)
    lost = []
    around(members, lambda: (lost.append(time.monotonic()), service.stop()))
    for outcome in results(members):
        expect(outcome, PeerLostError, [], "the server died and did not come back within 2 s")
        assert WITHIN <= outcome.ended - lost[0] < WITHIN + 2


@pytest.mark.long
def test_a_member_that_died_meanwhile_is_named_and_the_rest_go_on(crowd):
    def member(rank):
        group = join(service.address, rank, 3)
        pause()
        return caught(group.barrier), group.shrink().all_gather_obj(rank)

    service = Service(crowd, WITHIN).start()
    members = crowd.ranks(member, 3)
    lost = []

    def outage():
        lost.append(time.monotonic())
        service.stop()
        members[1].kill()
        service.start()
        eventually(lambda: [group["missing"] for group in status(service.address)] == [[1]])

    members[1].hear()
    around(members[::2], outage)
    for outcome, survivors in results(members[::2]):
        expect(outcome, PeerLostError, [1], "did not come back within 2 s")
        assert survivors == [0, 2] and WITHIN <= outcome.ended - lost[0] < WITHIN + 2


@pytest.mark.parametrize("restarts_again", [False, True])
@pytest.mark.long
def test_a_member_from_before_cannot_return_once_the_others_have_gone_on(crowd, restarts_again):
    def member(rank):
        group = join(service.address, rank, 2)
        pause()
        fails(PeerLostError, group.barrier)
        if rank:
            return caught(group.shrink)
        old, group = group, group.shrink()
        old.close()
        pause()
        return group.all_gather_obj("alone")

    service = Service(crowd, 1.5).start()
    survivor, sleeper = members = crowd.ranks(member, 2)
    around(members, lambda: (freeze(sleeper), service.restart()))
    survivor.hear()
    if restarts_again:
        service.restart()
    sleeper.signal(signal.SIGCONT)
    expect(sleeper.result(), RendezvousError, None, "rank 1 was left out")
    survivor.resume()
    assert survivor.result() == ["alone"]


def test_a_lost_connection_is_still_a_death_while_the_server_lives(crowd):
    service = Service(crowd).start()

    def member(rank):
        group = join(service.address, rank, 2)
        if rank:
            group._member.lifeline.stop_sending()
        return caught(group.barrier)

    other, cut_off = results(crowd.ranks(member, 2))
    expect(other, PeerLostError, [1])
    expect(cut_off, PeerLostError, [], "it is still running")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"resume_within": None}, "without --resume-within"),
        pytest.param({"token": "new"}, "requires a token", marks=pytest.mark.long),
    ],
)
def test_a_successor_that_cannot_take_the_groups_says_why(crowd, options, phrase):
    service = Service(crowd, WITHIN).start()
    members = crowd.ranks(barrier_after_pause, 1, service.address, 1)
    around(members, lambda: service.restart(**options))
    expect(members[0].result(), PeerLostError, [], phrase)


def test_without_the_option_a_lost_server_ends_its_groups_at_once(crowd):
    service = Service(crowd, None).start()
    members = crowd.ranks(barrier_after_pause, 1, service.address, 1)
    around(members, lambda: service.restart(resume_within=30))
    expect(members[0].result(), PeerLostError, [], "ends every group")


def test_a_timeout_meanwhile_says_so_and_a_receive_loses_nothing(crowd):
    def member():
        group = join(service.address, 0, 1)
        group.send_obj("kept", 0)
        pause()
        tell(caught(group.recv_obj, 0, timeout=0.1))
        return group.recv_obj(0)

    service = Service(crowd).start()
    child = crowd.start(member)
    around([child], service.stop)
    expect(child.hear(), GroupTimeoutError, [], "has yet to come back")
    service.start()
    assert child.result() == "kept"


def test_an_abort_meanwhile_and_a_failure_before_reach_everyone(crowd):
    def member(rank):
        early, late = join(service.address, rank, 2), join(service.address, rank, 2)
        early.abort("before") if rank else fails(AbortedError, early.barrier)
        pause()
        if rank:
            late.abort("meanwhile")
        tell()
        reasons = [fails(AbortedError, group.barrier).reason for group in (early, late)]
        return reasons, early.shrink().all_gather_obj(rank), late.shrink().world_size

    service = Service(crowd).start()
    members = crowd.ranks(member, 2)
    around(members, service.stop)
    for child in members:
        child.hear()
    service.start()
    assert results(members) == [(["before", "meanwhile"], [0, 1], 2)] * 2


def test_ranks_that_left_before_are_not_waited_for(crowd):
    def member(rank):
        group = join(service.address, rank, 5)
        if rank < 2:
            return group.close()
        if rank < 4:
            return pause()
        pause()
        return [str(fails(PeerLostError, group.recv_obj, src, timeout=10)) for src in range(3)]

    service = Service(crowd, 3600).start()
    members = crowd.ranks(member, 5)
    results(members[:2])
    members[2].hear()
    members[2].kill()
    eventually(lambda: status(service.address)[0]["members"][2]["left"])
    members[3].hear()
    around(members[4:], service.restart)
    errors = members[4].result()
    assert ["closed" in errors[0], "closed" in errors[1], "died" in errors[2]] == [True] * 3


def test_ctrl_c_ends_a_wait_for_the_server_and_the_exit_does_not_wait(crowd):
    def member():
        with join(service.address, 0, 1) as group:
            group.recv_obj(0)

    service = Service(crowd, 3600).start()
    child = crowd.start(caught, member)
    await_waiters(service.address, 1)
    service.stop()
    child.signal(signal.SIGINT)
    assert type(child.result(10).error) is KeyboardInterrupt


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "5"])
def test_a_bad_time_is_refused(seconds):
    with pytest.raises((ValueError, TypeError)):
        RendezvousServer(resume_within=seconds)


def test_a_signal_handler_can_close_a_group_that_its_thread_waits_in(crowd):
    def member(rank):
        group = join(service.address, rank, 2, timeout=math.inf)
        signal.signal(signal.SIGTERM, lambda *_: group.close())
        if not rank:
            group.send_obj("last words", 1)
            return caught(group.recv_obj, 1)
        pause()
        return group.recv_obj(0), caught(group.recv_obj, 0)

    service = Service(crowd).start()
    closer, other = crowd.ranks(member, 2)
    await_call(service.address, "recv_obj(src=1)")
    closer.signal(signal.SIGTERM)
    expect(closer.result(10), ClosedError)
    around([other], lambda: None)
    words, outcome = other.result()
    assert words == "last words"
    expect(outcome, PeerLostError, [0], "closed the group")


def test_a_signal_handler_does_not_wait_for_a_resumption_that_it_holds_up(crowd):
    def member():
        group = join(service.address, 0, 1, timeout=math.inf)
        signal.signal(signal.SIGTERM, lambda *_: tell(caught(group.store.set, "key", "handler")))
        line = group._member.lifeline
        threading.Thread(target=lambda: (eventually(lambda: not line.is_reachable), tell())).start()
        caught(group.store.get, "key")

    service = Service(crowd).start()
    child = crowd.start(member)
    await_waiters(service.address, 1)
    service.stop()
    child.hear()
    child.signal(signal.SIGTERM)
    expect(child.hear(10), RendezvousError, None, "signal handler")


@pytest.mark.long
def test_a_member_that_freezes_when_asked_for_its_copy_of_the_store_is_named(crowd, tmp_path):
    def freeze_the_first(keeper, upload=Keeper._upload):
        with contextlib.suppress(FileExistsError):
            (tmp_path / "asked").mkdir()
            tell(None)
            signal.raise_signal(signal.SIGSTOP)
        tell("survivor")
        upload(keeper)

    def member(rank):
        Keeper._upload = freeze_the_first
        group = join(service.address, rank, 2, timeout=math.inf)
        group.store.set("key", "value")
        group.barrier()
        group.store.get("key")
        pause()
        return caught(group.barrier), group.store.get("key"), group.shrink().world_size

    service = Service(crowd, WITHIN).start()
    members = crowd.ranks(member, 2)
    around(members, service.restart)
    frozen = [child.hear(25) for child in members].index(None)
    outcome, value, size = members[1 - frozen].result()
    expect(outcome, PeerLostError, [frozen], "too slow to resume")
    assert (value, size) == (b"value", 1)


def test_a_group_that_is_collected_just_as_it_resumes_still_leaves(crowd):
    def member(rank):
        def collecting(line, many, send_all=ResumableLifeline._send_all):
            send_all(line, many)
            if line.phase is Phase.RESUMED:
                groups.clear()

        groups = [join(service.address, rank, 2)]
        if not rank:
            ResumableLifeline._send_all = collecting
        pause()
        return caught(groups[0].recv_obj, 0, timeout=5) if rank else pause()

    service = Service(crowd).start()
    members = crowd.ranks(member, 2)
    around(members, service.restart)
    expect(members[1].result(), PeerLostError, [0], "dropped the group")
