"""Long waits, and ranks that fail, stop, die or never come."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stateless_pg import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
    RendezvousServer,
    StatelessProcessGroup,
)
from stateless_pg._comm.backends.gloo import backend as gloo_backend
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.support import await_parent, caught, tell
from tests.support.weights import KINDS, connect, layers, lazily, push_works


def send(comm, form=dict):
    return send_weights(comm, form(layers()), bucket_bytes=512)


def raise_in_a_block(comm):
    with recv_weights(comm) as weights:
        for name, _ in weights:
            if name == "w4":
                raise KeyError("no such layer")


def raise_after_the_last(comm):
    with recv_weights(comm) as weights:
        raise KeyError(f"{len(list(weights))} are too few")


def break_in_a_block(comm):
    with recv_weights(comm) as weights:
        next(weights)


def raise_in_a_bare_loop(comm):
    for name, _ in recv_weights(comm):
        if name == "w4":
            raise KeyError("no such layer")


def drop(comm):
    recv_weights(comm)
    raise KeyError("it is gone by now")


FAILINGS = {
    raise_in_a_block: "failed at 'w4': KeyError: 'no such layer'",
    raise_after_the_last: "failed after its last tensor, 'w11': KeyError: '12 are too few'",
    break_in_a_block: "stopped early at 'w0', with 'w1' next",
    raise_in_a_bare_loop: "was dropped unfinished at 'w4'",
    drop: "was dropped unfinished before its first tensor",
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", KINDS)
def test_a_receiver_that_fails_or_stops_is_named_with_its_tensor_on_every_other_rank(group, kind):
    for failing, reason in list(FAILINGS.items())[: None if kind in ("shm", "unique id") else 1]:
        comm = connect(group, kind)
        if comm.rank == 1:
            error = caught(failing, comm).error  # its traceback is kept meanwhile
            assert type(error) is (AbortedError if failing is break_in_a_block else KeyError)
        else:
            error = (
                caught(recv_weights_into, comm, layers()) if comm.rank else caught(send, comm)
            ).error
            assert type(error) is AbortedError and error.rank == 1 and reason in error.reason
            assert str(error).startswith("recv_weights_into on" if comm.rank else "send_weights on")
            assert caught(send, comm).error.rank == 1
        group.barrier()


@pytest.mark.ranks(3)
def test_the_sender_hears_of_a_failure_while_another_receiver_is_still_busy(group):
    comm = connect(group, "shm")
    if comm.rank == 0:
        assert caught(send, comm).error.rank == 1
        group.send_obj("heard", 2)
    elif comm.rank == 1:
        caught(break_in_a_block, comm)
    else:
        stream = recv_weights(comm)
        next(stream)
        assert group.recv_obj(0) == "heard"
        assert caught(list, stream).error.rank == 1 and stream.summary is None


@pytest.mark.ranks(2)
def test_a_block_that_takes_exactly_every_tensor_has_finished(group):
    comm = connect(group, "shm")
    if comm.rank == 0:
        assert send(comm, lazily).tensors == 12
        return
    with recv_weights(comm) as weights:
        assert [next(weights)[0] for _ in range(12)] == list(layers())
        assert weights.summary is None
    assert weights.summary.tensors == 12


@pytest.mark.ranks(2)
def test_an_unfinished_stream_that_is_kept_fails_the_next_transfer(group):
    comm = connect(group, "shm")
    if comm.rank == 0:
        error = caught(send, comm).error
    else:
        kept = recv_weights(comm)
        next(kept)
        error = caught(recv_weights, comm).error
    assert type(error) is MismatchError and "rank 1 began another transfer" in str(error)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["shm", "unique id"])
def test_a_source_that_raises_ends_the_receivers_waits_even_if_they_swallow_it(group, kind):
    def running_dry(weights):
        yield from weights.items()
        raise MemoryError("no room to gather")

    def swallowing(comm):
        with recv_weights(comm) as weights:
            caught(list, weights)

    def repeating(weights):
        yield from [*weights.items(), ("w0", weights["w0"])]

    for source, raised in ((running_dry, MemoryError), (repeating, ValueError)):
        comm = connect(group, kind)
        if comm.rank == 0:
            assert type(caught(send, comm, source).error) is raised
            continue
        call = (swallowing, comm) if comm.rank == 1 else (recv_weights_into, comm, layers())
        error = caught(*call).error
        assert type(error) is AbortedError and error.rank == 0
        assert f"send_weights failed after 'w11': {raised.__name__}" in error.reason


@pytest.mark.ranks(3)
def test_receivers_outwait_the_timeout_asleep_and_the_clock_starts_with_the_sender(group):
    gloo_backend._MARGIN_SECONDS = 0.0  # so that Gloo's own timeout is outwaited too
    comms, idle = [connect(group, kind) for kind in ("shm", "gloo", "stand-in")], 1.3

    def push(comm):
        comm._backend.seconds = 1.0
        if comm.rank == 1:
            time.sleep(idle)
            return send_weights(comm, layers())
        return recv_weights_into(comm, layers(), 1)

    group.barrier()
    began, used = time.monotonic(), time.process_time()
    with ThreadPoolExecutor() as pool:
        seconds = [summary.seconds for summary in pool.map(push, comms)]
    assert max(seconds) < time.monotonic() - began - idle / 2
    assert time.process_time() - used < idle / 2


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["shm", "stand-in", "torch group"])
def test_a_receiver_that_never_comes_is_named_by_a_timeout(group, kind):
    comm = connect(group, kind)
    comm._backend.seconds = 0.2 if comm.rank == 2 or kind == "torch group" else 20
    group.barrier()
    if comm.rank:
        error = (caught(send, comm) if comm.rank == 2 else caught(recv_weights, comm, 2)).error
        assert type(error) is GroupTimeoutError and error.ranks == [0]
    group.barrier()


@pytest.mark.ranks(3)
def test_on_nccl_a_receiver_that_waits_for_the_wrong_rank_is_named_by_a_timeout(group):
    comm = connect(group, "stand-in")
    comm._backend.seconds = 20.0 if comm.rank else 0.2
    if comm.rank == 1:
        error = caught(recv_weights, comm, 2).error
    elif comm.rank == 0:
        error = caught(send, comm).error
    assert comm.rank == 2 or (type(error) is GroupTimeoutError and 1 in error.ranks)
    group.barrier()


def _rank(rank, address, kind, busy):
    comm = connect(StatelessProcessGroup.join(address, "job", 3, rank), kind)
    assert push_works(comm, src=2)
    tell()
    if rank == 0:
        return caught(recv_weights, comm, 2) if not busy else caught(list, recv_weights(comm, 2))
    if rank == 1:
        return caught(recv_weights_into, comm, layers(), 2) if busy else await_parent()

    def halting(weights):
        yield from weights.items()
        tell()
        await_parent()

    if busy:
        return caught(send, comm, halting)
    getattr(comm, await_parent())()
    await_parent()


@pytest.mark.parametrize(
    ("kind", "fate", "expected"),
    [
        *((kind, "killed", PeerLostError) for kind in ("shm", "stand-in", "torch group")),
        ("stand-in", "abort", AbortedError),
        ("stand-in", "destroy", PeerLostError),
        ("gloo", "abort", AbortedError),
    ],
)
def test_the_senders_end_ends_an_idle_wait_although_another_rank_is_absent(
    crowd, kind, fate, expected
):
    with RendezvousServer() as server:
        receiver, _, sender = ranks = crowd.ranks(_rank, 3, server.address, kind, False)
        for rank in ranks:
            rank.hear()
        time.sleep(0.05)
        sender.kill() if fate == "killed" else sender.resume(fate)
        error = receiver.hear(5).error
    assert type(error) is expected and error.ranks == [2]


@pytest.mark.parametrize(
    ("number", "expected"), [(signal.SIGKILL, PeerLostError), (signal.SIGINT, AbortedError)]
)
def test_a_sender_that_is_killed_or_interrupted_half_way_fails_every_receiver(
    crowd, number, expected
):
    with RendezvousServer() as server:
        *receivers, sender = crowd.ranks(_rank, 3, server.address, "shm", True)
        for rank in (*receivers, sender, sender):
            rank.hear()
        sender.signal(number)
        errors = [receiver.hear(5).error for receiver in receivers]
    assert [(type(error), error.ranks) for error in errors] == [(expected, [2])] * 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["shm", "stand-in"])
def test_ctrl_c_or_destroy_ends_an_idle_wait_on_its_own_rank(group, kind):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for raised, told in ((KeyboardInterrupt, AbortedError), (ClosedError, PeerLostError)):
        comm = connect(group, kind)
        if comm.rank == 1:
            end = (
                comm.destroy
                if raised is ClosedError
                else lambda: os.kill(os.getpid(), signal.SIGINT)
            )
            (timer := threading.Timer(0.1, end)).start()
            assert type(caught(recv_weights, comm).error) is raised
            timer.join()
        group.barrier()
        if comm.rank == 0:
            error = caught(send, comm).error
            assert type(error) is told and error.ranks == [1]
        group.barrier()


@pytest.mark.ranks(2)
def test_a_transfers_collectives_go_by_the_users_call(group):
    comm, seen = connect(group, "shm"), set()
    for name in ("all_gather", "broadcast"):
        real = getattr(comm, name)
        setattr(comm, name, lambda *a, real=real: (seen.add(comm._backend.doing), real(*a)))
    for receive in (lambda: list(recv_weights(comm)), lambda: recv_weights_into(comm, layers())):
        receive() if comm.rank else send(comm, lazily)
        assert comm._backend.doing is None
    assert seen == ({"recv_weights", "recv_weights_into"} if comm.rank else {"send_weights"})
