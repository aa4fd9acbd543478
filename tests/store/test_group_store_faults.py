"""The waits of `group.store`, and transfers that stop half way, keep the failure contract."""

import math
import random
import signal
from datetime import timedelta

import pytest
from torch.distributed import PrefixStore

from stateless_pg import AbortedError, GroupTimeoutError, PeerLostError, RendezvousError
from stateless_pg._os.address import parse_address
from tests.support import HOST, await_parent, caught, tell
from tests.support.forwarder import forward
from tests.support.groups import (
    await_sleep,
    await_waiters,
    create,
    expect,
    freeze,
    idle,
    join,
    serve,
)
from tests.support.restarts import Service, around

WAITS = {
    "get": lambda store: store.get("absent"),
    "multi_get": lambda store: store.multi_get(["absent"]),
    "wait": lambda store: store.wait(["absent"]),
    "queue_pop": lambda store: store.queue_pop("absent"),
    "through PrefixStore": lambda store: PrefixStore("p", store).get("absent"),
}


def expect_timeout(outcome, seconds, *phrases):
    assert isinstance(outcome.error, GroupTimeoutError), repr(outcome.error)
    assert all(phrase in str(outcome.error) for phrase in phrases), outcome.error
    assert seconds <= outcome.seconds < seconds + 1


@pytest.mark.long
@pytest.mark.parametrize("call", WAITS)
@pytest.mark.parametrize("event", ["a rank dies", "the server dies", "ctrl-c"])
def test_a_wait_with_no_timeout_notices(crowd, event, call):
    def job(rank):
        group = join(address, rank, 3, timeout=math.inf)
        if rank:
            return caught(group.recv_obj, 0)
        tell(caught(WAITS[call], group.store))
        return await_parent()

    server = crowd.start(serve)
    address = server.hear()
    waiter, bystander, victim = crowd.ranks(job, 3)
    await_waiters(address, 3)
    if event == "ctrl-c":
        at = waiter.signal(signal.SIGINT)
        expect(outcome := waiter.hear(), KeyboardInterrupt)
        expect(bystander.result(), AbortedError, [0], "KeyboardInterrupt")
    else:
        at = (victim if event == "a rank dies" else server).kill()
        blamed = [2] if event == "a rank dies" else []
        expect(outcome := waiter.hear(), PeerLostError, blamed, "died")
    assert outcome.ended - at < 1


@pytest.mark.ranks(2)
def test_a_wait_that_times_out_names_its_key_and_breaks_nothing(group):
    group.store.set_timeout(timedelta(seconds=0.05))
    for call in WAITS.values():
        expect_timeout(caught(call, group.store), 0.05, "absent", "still usable")
    assert group.all_gather_obj(group.rank) == [0, 1]


def test_a_wait_outlasts_a_rank_that_left_in_order_but_not_the_last_one(crowd, port):
    def job(rank):
        with create(port, rank, 3) as group:
            if rank == 0:
                return group.store.get("first"), caught(group.store.get, "second")
            await_parent()
            return rank == 1 and group.store.set("first", "value")

    waiter, writer, leaver = crowd.ranks(job, 3)
    await_waiters(port, 1)
    for rank in (leaver, writer):
        rank.resume(), rank.result()
    value, outcome = waiter.result()
    assert value == b"value"
    expect(outcome, PeerLostError, [1, 2], "closed the group")


@pytest.fixture
def frozen(crowd):
    """Starts `job(group)` in a member, just after its server is frozen. Returns the two."""

    def start(job, timeout):
        def member():
            group = join(address, 0, 1)
            group.store.queue_push("jobs", "only one")
            group.store.set_timeout(timedelta(seconds=timeout))
            idle(group)
            tell()
            return job(group)

        server = crowd.start(serve)
        address = server.hear()
        child = crowd.start(member)
        child.hear()
        freeze(server)
        child.resume()
        child.hear()
        return server, child

    return start


@pytest.mark.long
def test_a_call_that_a_frozen_server_answers_late_confuses_no_later_one(frozen):
    def job(group):
        tell(caught(group.store.check, ["absent"]))
        await_parent()
        group.store.set_timeout(timedelta(seconds=30))
        return group.store.queue_len("jobs"), group.all_gather_obj("usable")

    server, member = frozen(job, 0.05)
    expect_timeout(member.hear(), 0.05, "does not answer")
    server.signal(signal.SIGCONT)
    member.resume()
    assert member.result() == (1, ["usable"])


def test_a_pop_whose_item_may_have_gone_breaks_the_group(frozen):
    def job(group):
        tell(caught(group.store.queue_pop, "jobs"))
        await_parent()
        return caught(group.barrier)

    server, member = frozen(job, 0.05)
    expect_timeout(member.hear(), 0.05, "does not answer")
    server.signal(signal.SIGCONT)
    member.resume()
    expect(member.result(), GroupTimeoutError, None, "does not answer")


@pytest.mark.parametrize("event", ["ctrl-c", "the server dies"])
def test_a_call_on_a_frozen_server_notices(frozen, event):
    server, member = frozen(lambda group: caught(group.store.set, "key", bytes(14 << 20)), 0)
    await_sleep(member)
    at = member.signal(signal.SIGINT) if event == "ctrl-c" else server.kill()
    outcome = member.result()
    expect(outcome, KeyboardInterrupt if event == "ctrl-c" else PeerLostError)
    assert outcome.ended - at < 1


@pytest.mark.long
@pytest.mark.parametrize("passed", [3, 1 << 20, 5 << 20], ids=["in a head", "early", "late"])
def test_a_receive_that_times_out_in_mid_transfer_loses_nothing(crowd, port, passed):
    def job():
        group = join(f"{HOST}:{port}", 0, 1)
        group.send_obj(large, 0)
        group.send_obj("next", 0)
        idle(group)
        tell(caught(group.recv_obj, 0, timeout=0.05))
        return group.recv_obj(0) == large, group.recv_obj(0), group.all_gather_obj("usable")

    large, inside = random.Random(0).randbytes(9 << 20), parse_address(crowd.start(serve).hear())
    relay = crowd.start(forward, (HOST, port), inside)
    relay.hear()
    member = crowd.start(job)
    member.hear()
    relay.resume({1: passed}), relay.hear()  # the second connection is the one for data
    member.resume()
    expect(member.hear(), GroupTimeoutError, None, "does not answer")
    relay.resume({}), relay.hear()
    assert member.result() == (True, "next", ["usable"])


@pytest.mark.parametrize("resume_within", [None, 30])
@pytest.mark.parametrize("call", ["store", "send_obj"])
def test_a_signal_handler_does_not_wait_for_the_call_that_it_interrupted(
    crowd, resume_within, call
):
    def member():
        group = join(service.address, 0, 1, timeout=math.inf)
        signal.signal(signal.SIGTERM, lambda *_: tell(caught(group.store.add, "inner", 1)))
        idle(group)
        tell()
        group.store.set("outer", "") if call == "store" else group.send_obj("outer", 0)
        return group.store.add("inner", 1), group.all_gather_obj("usable")

    service = Service(crowd, resume_within).start()
    child = crowd.start(member)
    around([child], lambda: freeze(service.child))
    child.hear()
    await_sleep(child)
    child.signal(signal.SIGTERM)
    expect(child.hear(10), RendezvousError, None, "signal handler")
    service.child.signal(signal.SIGCONT)
    assert child.result() == (1, ["usable"])
