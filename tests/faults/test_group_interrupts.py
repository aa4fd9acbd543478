"""Ctrl-C ends every kind of wait within 0.2 s, and the peers are told."""

import math
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from stateless_pg import AbortedError, RendezvousServer, StatelessProcessGroup
from stateless_pg._group.protocol import messages
from stateless_pg._group.server.server import _running
from stateless_pg._os.sockets import Socket
from tests.support import DEADLINE, HOST, await_parent, caught, eventually, results, tell
from tests.support.groups import (
    WAITS,
    await_call,
    await_sleep,
    await_waiters,
    create,
    expect,
    freeze,
    idle,
    is_listening,
    join,
)


def interrupt(child):
    sent = child.signal(signal.SIGINT)
    outcome = child.hear()
    expect(outcome, KeyboardInterrupt)
    assert outcome.ended - sent < 0.2
    return sent


@pytest.mark.parametrize("call", WAITS)
@pytest.mark.parametrize("waiter", [0, 2], ids=["host", "member"])
def test_ctrl_c_ends_a_call_and_tells_the_peers(crowd, port, capfd, call, waiter):
    def job(rank):
        group = create(port, rank, 3)
        if rank == waiter:
            tell(caught(WAITS[call], group, timeout=math.inf))
            return await_parent()
        tell()
        return caught(group.recv_obj, waiter)

    others = crowd.ranks(job, 3)
    interrupted = others.pop(waiter)
    [other.hear() for other in others]
    await_waiters(port, 3)
    sent = interrupt(interrupted)
    for outcome in results(others):
        expect(outcome, AbortedError, [waiter], "KeyboardInterrupt")
        assert outcome.ended - sent < 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("waiter", [0, 1], ids=["host", "member"])
def test_ctrl_c_while_the_group_forms_tells_the_other_joiners(crowd, port, waiter):
    ranks = crowd.ranks(lambda rank: caught(create, port, rank, 3), 2)
    await_waiters(port, 2)
    interrupt(ranks[waiter])
    expect(ranks[1 - waiter].result(), AbortedError, [waiter], "KeyboardInterrupt")


def test_ctrl_c_in_a_joiner_that_has_no_rank_yet_tells_the_others(crowd):
    with RendezvousServer() as server:
        first, second = crowd.ranks(lambda _: caught(join, server.address, None, 3), 2)
        await_waiters(server.address, 2)
        interrupt(first)
        expect(second.result(), AbortedError, [], "KeyboardInterrupt")


@pytest.mark.parametrize("call", ["subgroup", "shrink", "join"])
def test_ctrl_c_just_as_a_group_has_formed_names_the_rank_in_the_new_group(crowd, port, call):
    def interrupted(_):
        raise KeyboardInterrupt

    def job(rank):
        group = create(port, rank, 3)
        form = {
            "subgroup": lambda: group.subgroup([2, 0]),
            "shrink": group.shrink,
            "join": lambda: join(group.address, None if rank else 0, 2),
        }[call]
        if rank == 1:
            return group.close()
        if rank == 0:
            return caught(lambda: form().barrier())
        messages.membership = interrupted
        return caught(form)

    told, _, stopped = results(crowd.ranks(job, 3))
    expect(stopped, KeyboardInterrupt)
    expect(told, AbortedError, [0 if call == "subgroup" else 1], "KeyboardInterrupt")


def test_ctrl_c_in_shrink_leaves_that_rank_out(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        if rank:
            tell(caught(group.shrink))
            return await_parent()
        await_parent()
        return group.shrink(timeout=0.2).parent_ranks

    host, member = crowd.ranks(job, 2)
    await_call(port, "shrink")
    interrupt(member)
    host.resume()
    assert host.result() == [0]


@pytest.mark.parametrize("wait", ["no server", "silent server", "silent resolver", "no address"])
def test_ctrl_c_ends_the_search_for_a_server(crowd, port, wait):
    def silent_resolver(host, port, *, flags, **_):
        if flags & socket.AI_NUMERICHOST:
            raise socket.gaierror
        threading.Event().wait()

    def job():
        tell()
        if wait == "no address":
            return caught(StatelessProcessGroup, 1, 2, HashStore())
        if wait == "silent resolver":
            socket.getaddrinfo = silent_resolver
        with socket.create_server((HOST, port if wait == "silent server" else 0)):
            return caught(create, port, 1, 2)

    child = crowd.start(job)
    child.hear()
    await_sleep(child)
    interrupt(child)


@pytest.mark.parametrize("size", [0, 10, 32 << 20], ids=["lifeline", "store reply", "store write"])
def test_ctrl_c_ends_a_wait_on_a_frozen_host(crowd, port, size):
    def job(rank):
        group, data = create(port, rank, 2), bytes(size)
        idle(group)
        tell()
        return caught(group.all_gather_obj, data) if size else caught(group.barrier)

    host, member = crowd.ranks(job, 2)
    host.hear(), member.hear()
    freeze(host)
    member.resume()
    member.hear()
    await_sleep(member)
    interrupt(member)


@pytest.mark.parametrize("source", [0, 1], ids=["behind its turn", "behind its read"])
def test_ctrl_c_ends_a_wait_behind_another_thread(crowd, port, source):
    def job(rank):
        group = create(port, rank, 2)
        if rank == 0:
            return idle(group)
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(caught, group.recv_obj, 0)
            await_parent()
            tell()
            tell(caught(group.recv_obj, source))
            return first.result()

    _, member = crowd.ranks(job, 2)
    await_call(port, "recv_obj(src=0)")
    member.resume()
    member.hear()
    await_sleep(member)
    interrupt(member)
    expect(member.result(), AbortedError, [1])


@pytest.mark.parametrize("rank", [0, 1], ids=["for joiners", "for a silent server"])
def test_a_timeout_error_from_a_signal_handler_is_not_taken_for_the_networks(crowd, port, rank):
    def alarm(*_):
        raise TimeoutError("the caller's own")

    def job():
        signal.signal(signal.SIGUSR1, alarm)
        with socket.create_server((HOST, port if rank else 0)):
            tell()
            return caught(create, port, rank, 2, timeout=3)

    child = crowd.start(job)
    child.hear()
    await_sleep(child) if rank else await_waiters(port, 1)
    child.signal(signal.SIGUSR1)
    expect(child.result(), TimeoutError, None, "the caller's own")


def test_ctrl_c_while_waiting_for_the_server_does_not_make_an_exit_forget_it(crowd, port):
    def host():
        group = create(port, 0, 2)
        group.send_obj("last words", 1)
        tell()
        tell(caught(_running()[0].runs_for, DEADLINE))

    def member():
        group = create(port, 1, 2)
        eventually(lambda: not is_listening(port))
        time.sleep(0.2)  # in which a host that did not wait would be gone
        return group.recv_obj(0)

    first, second = crowd.start(host), crowd.start(member)
    first.hear()
    await_sleep(first)
    interrupt(first)
    assert second.result() == "last words"


def test_ctrl_c_just_as_a_request_is_sent_does_not_send_it_twice(crowd, port):
    def interrupted_send(self, *arguments):
        del Socket.send
        self.send(*arguments)
        raise KeyboardInterrupt

    def job(rank):
        group = create(port, rank, 2)
        if rank == 0:
            return caught(group.recv_obj, 1)
        Socket.send = interrupted_send
        return caught(group.barrier)

    told, interrupted = results(crowd.ranks(job, 2))
    expect(interrupted, KeyboardInterrupt)
    expect(told, AbortedError, [1], "KeyboardInterrupt")
