"""An actor that misses a call must not pair its next one with the peers that are still in it."""

import builtins
import contextlib
import os
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import ray
import torch
from ray.exceptions import PendingCallsLimitExceeded

from stateless_pg import AbortedError, GroupTimeoutError, PeerLostError, RendezvousServer
from stateless_pg.integrations.ray import (
    ActorGroup,
    _groups_in_actor,
    _groups_in_driver,
    get_communicator,
)
from stateless_pg.integrations.ray._groups_in_actor import Ticket
from tests.integrations.ray.actors import get, run
from tests.integrations.ray.harness import on_ray
from tests.support import DEADLINE, eventually


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


class PicklesOnce:
    used = False

    def __reduce__(self):
        if self.used:
            raise PendingCallsLimitExceeded("as for an actor with max_pending_calls")
        self.used = True
        return int, (1,)


class Meddling:
    """Arrives as 1. When it is pickled for the second actor, it first runs `meddle`."""

    def __init__(self, meddle):
        self._steps = iter([lambda: None, meddle])

    def __reduce__(self):
        next(self._steps)()
        return int, (1,)


@contextlib.contextmanager
def signalling(handler):
    """Gives a function that has the main thread run `handler`, and waits until that has begun."""
    begun = threading.Event()

    def handle(*_):
        begun.set()
        handler()

    def meddle():
        os.kill(os.getpid(), signal.SIGUSR1)
        assert begun.wait(DEADLINE)

    former = signal.signal(signal.SIGUSR1, handle)
    try:
        yield meddle
    finally:
        signal.signal(signal.SIGUSR1, former)


def await_file(actor, path):
    eventually(path.exists, DEADLINE)
    return 1


@contextlib.contextmanager
def busy(actor):
    """Gives the ref of a call that lasts as long as the block."""
    with tempfile.TemporaryDirectory() as folder:
        ref = run(actor, await_file, Path(folder, "go"))
        yield ref
        Path(folder, "go").touch()
        get(ref)


def slow_to_close():
    """The actors do not hear in time that the driver has closed their server."""
    return mock.patch.object(RendezvousServer, "close")


def assert_aborted_by_rank_one(*futures):
    for [heard] in [each.result(DEADLINE) for each in futures]:
        assert type(heard) is AbortedError, heard
        assert heard.rank == 1 and "earlier call" in heard.reason


@pytest.mark.parametrize("argument", ["unreadable", "failed ref"])
@on_ray
def test_a_call_queued_behind_one_that_ray_failed_never_pairs(cluster, argument):
    peer, failing = ActorGroup(cluster.pool[:1]), ActorGroup([ray.get_actor("pool1")])
    bad = Unreadable() if argument == "unreadable" else run(peer[0], lambda actor: 1 / 0)
    peer.connect("pair", failing)
    with slow_to_close():
        with busy(failing[0]):
            waiting, failed = peer.submit("step", 1), failing.submit("step", bad)
            queued = ActorGroup(cluster.pool[1:2]).submit("step", 100)
        assert type(failed.exception(DEADLINE)) is AbortedError
        assert_aborted_by_rank_one(waiting, queued)
    peer.disconnect()
    peer.connect("pair", failing)
    assert (peer + failing).call("step", 1) == [2, 2]
    peer.disconnect()


@pytest.mark.parametrize("index", [2, 3], ids=["threaded", "async"])
@on_ray
def test_a_call_made_after_the_driver_saw_ray_fail_one_never_pairs(cluster, index):
    peer, failing = ActorGroup(cluster.pool[:1]), ActorGroup([cluster.pool[index]])
    peer.connect("pair", failing)
    with slow_to_close():
        waiting = peer.submit("step", 1)
        with pytest.raises(AbortedError, match="not a number"):
            failing.call("step", Unreadable())
        assert_aborted_by_rank_one(waiting, failing.submit("step", 100))
    peer.disconnect()


@on_ray
def test_a_call_that_reaches_only_some_members_breaks_their_group_alone(cluster):
    group = ActorGroup(cluster.pool[:2])
    group.connect("pair")
    group[1:].connect("alone")
    with pytest.raises(PendingCallsLimitExceeded):
        group.submit("step", PicklesOnce())
    [heard] = group[1:].submit("step", 100).result(DEADLINE)
    assert type(heard) in (AbortedError, PeerLostError)
    assert group[1:].submit("add_up", "alone").result(DEADLINE) == [1]
    group.disconnect()


@on_ray
def test_a_call_that_reaches_nobody_breaks_nothing(cluster):
    group = ActorGroup(cluster.pool[:2])
    group.connect("pair")
    with pytest.raises(TypeError, match="pickle"):
        group.call("step", (each for each in ()))
    assert group.call("step", 1) == [2, 2]
    group.disconnect()


@pytest.mark.parametrize("name", ["pool2", "pool3"], ids=["threaded", "async"])
@on_ray
def test_a_call_may_overtake_another_where_ray_keeps_no_order(cluster, name):
    group = ActorGroup([ray.get_actor(name)])
    group.connect("pair")
    with busy(cluster.pool[0]) as late:
        overtaken = group.submit("step", late)
        assert group.call("step", 5) == [5]
    assert overtaken.result(DEADLINE) == [1]
    group.disconnect()


@on_ray
def test_a_call_may_overtake_one_in_another_concurrency_group(cluster):
    @ray.remote(num_cpus=0, concurrency_groups={"spare": 1})
    class Divided:
        @ray.method(concurrency_group="spare")
        def aside(self, path):
            return await_file(self, path)

    def add_up(actor):
        return get_communicator("alone").all_reduce(torch.ones(1)).item()

    with ActorGroup([Divided.remote()]) as group, tempfile.TemporaryDirectory() as folder:
        group.connect("alone")
        overtaken = [group.submit("aside", Path(folder, "go")) for _ in range(2)]
        assert group.call(add_up) == [1]
        Path(folder, "go").touch()
        assert [each.result(DEADLINE) for each in overtaken] == [[1], [1]]


@pytest.mark.parametrize("name", ["pool2", "pool3"], ids=["threaded", "async"])
@on_ray
def test_calls_that_use_a_group_out_of_order_fail_and_give_no_crossed_sums(cluster, name):
    def add_up(actor, value):
        return actor.part.all_reduce(torch.tensor([value])).item()

    def split(actor):
        actor.part = get_communicator("pair").split(0)

    group = ActorGroup([cluster.pool[0], ray.get_actor(name)])
    group.connect("pair")
    group.call(split)
    with busy(cluster.pool[1]) as late:
        first = group[:1].submit(add_up, 1)
        overtaken = group[1:].submit(add_up, late)
        second = group.submit(add_up, 100)
        first.exception(DEADLINE)
    for call in (overtaken, second):
        assert "after a later one had" in call.exception(DEADLINE).reason
    group.disconnect()


@on_ray
def test_ray_never_runs_a_members_call_again(cluster):
    @ray.remote(num_cpus=0, max_restarts=1, max_task_retries=1)
    class Retried:
        def die_once(self, path):
            if not path.exists():
                path.touch()
                os._exit(1)

    with ActorGroup([Retried.remote()]) as group, tempfile.TemporaryDirectory() as folder:
        group.connect("alone")
        with pytest.raises(PeerLostError):
            group.call("die_once", Path(folder, "ran"))


def test_only_a_number_that_was_passed_over_is_a_gap(monkeypatch):
    monkeypatch.setattr(_groups_in_actor, "_reached", {b"joined": 0})
    monkeypatch.setattr(_groups_in_actor, "abort", abort := mock.Mock())
    for number in (1, 2, 1, None, 3):
        _groups_in_actor.admit([Ticket(b"joined", number, False), Ticket(b"forgotten", 7, False)])
    abort.assert_not_called()
    _groups_in_actor.admit([Ticket(b"joined", 5, False)])
    abort.assert_called_once_with([b"joined"], mock.ANY)


@on_ray
def test_the_calls_of_many_threads_reach_all_members_in_one_order(cluster):
    def add_up(value):
        return ActorGroup(cluster.pool[:2][:: 1 if value % 2 else -1]).call("step", value)

    group = ActorGroup(cluster.pool[:2])
    group.connect("pair")
    with ThreadPoolExecutor(4) as threads:
        sums = threads.map(add_up, range(100))
        for _ in range(3):  # another group comes and goes meanwhile
            group.connect("passing")
            group.disconnect("passing")
        assert list(sums) == [[2 * value] * 2 for value in range(100)]
    group.disconnect()


@pytest.mark.parametrize("kind", ["TimeoutError", "KeyboardInterrupt"])
@on_ray
def test_a_call_that_is_interrupted_on_the_driver_still_reaches_everyone(cluster, kind):
    def interrupt():
        raise getattr(builtins, kind)

    group = ActorGroup(cluster.pool[:2])
    group.connect("pair")
    with signalling(interrupt) as meddle, pytest.raises(getattr(builtins, kind)):
        group.submit("step", Meddling(meddle))
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(group.call, "step", 100).result(DEADLINE) == [200, 200]
    group.disconnect()


@on_ray
def test_a_signal_handlers_call_goes_after_the_one_that_it_interrupted(cluster):
    group, inner = ActorGroup(cluster.pool[:2]), []
    group.connect("pair")
    with signalling(lambda: inner.append(group.call("step", 100))) as meddle:
        assert group.call("step", Meddling(meddle)) == [2, 2]
    assert inner == [[200, 200]]
    group.disconnect()


@on_ray
def test_a_call_from_inside_pickling_is_refused(cluster):
    group = ActorGroup(cluster.pool[:2])
    group.connect("pair")
    with pytest.raises(RuntimeError, match="while it pickles"):
        group.call("step", Meddling(lambda: group.call("step", 100)))
    group.disconnect()


@on_ray
def test_the_timeout_holds_behind_a_call_that_is_slow_to_go_out(cluster):
    def dawdle():
        begun.set()
        assert over.wait(DEADLINE)

    group, begun, over = ActorGroup(cluster.pool[:2]), threading.Event(), threading.Event()
    group.connect("pair")
    with ThreadPoolExecutor(1) as other_thread:
        slow = other_thread.submit(group.call, "step", Meddling(dawdle))
        assert begun.wait(DEADLINE)
        with pytest.raises(GroupTimeoutError, match="behind another thread's call"):
            ActorGroup(group, timeout=0.1).ordered()
        over.set()
        assert slow.result(DEADLINE) == [2, 2]
    group.disconnect()


@on_ray
def test_an_actor_at_its_limit_of_pending_calls_can_be_terminated(cluster):
    @ray.remote(num_cpus=0, max_pending_calls=3)
    class Limited:
        def wait(self):
            threading.Event().wait()

    group = ActorGroup([Limited.remote()])
    group.connect("alone")
    pending = []
    with pytest.raises(PendingCallsLimitExceeded):
        for _ in range(4):
            pending.append(group.submit("wait"))
    group.terminate()
    assert type(pending[0].exception(DEADLINE)) is PeerLostError


@on_ray
def test_a_call_that_is_given_up_before_its_turn_never_goes_out(cluster):
    def give_up():
        raise KeyboardInterrupt

    group, send = ActorGroup(cluster.pool[:2]), mock.Mock()
    group.connect("pair")
    [connection] = _groups_in_driver.involving(group)
    with connection.sending, pytest.raises(KeyboardInterrupt):
        _groups_in_driver.in_one_order([connection], send, give_up)
    eventually(lambda: not any("ray-send" in each.name for each in threading.enumerate()))
    send.assert_not_called()
    group.disconnect()
