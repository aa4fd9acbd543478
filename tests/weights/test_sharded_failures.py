"""Layouts that do not fit, senders that disagree or die, and waits that run out."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial

from stateless_pg import GroupTimeoutError, MismatchError, PeerLostError, PyNcclCommunicator
from stateless_pg._weights.sharded import mover
from stateless_pg.testing import run_ranks
from stateless_pg.weights import Slice, recv_weights, recv_weights_into, send_weights
from tests.support import caught
from tests.support.groups import expect, fails
from tests.support.weights import connect, layers, push_works
from tests.weights.test_layouts import side_of

WHOLE = torch.arange(24.0).view(6, 4)


def rows(start, stop, whole=WHOLE):
    return Slice(whole[start:stop].clone(), whole.shape, (start, 0))


def halves(rank):
    return {"w": rows(3 * rank, 3 * rank + 3), "b": torch.ones(2)}


def blank():
    return {"w": torch.zeros(6, 4), "b": torch.zeros(2)}


def sharded_push_works(comm):
    if comm.rank < 2:
        return send_weights(comm, halves(comm.rank))
    recv_weights_into(comm, target := blank())
    return torch.equal(target["w"], WHOLE)


#: What rank 1 sends in place of its half, what rank 3 has in place of its target, and the error.
MISFITS = [
    ({"w": rows(4, 6)}, {}, "no sender holds the box [3:4, 0:4] of 'w'"),
    ({"w": rows(2, 6)}, {}, "of 'w', rank 0's box [0:3, 0:4] and rank 1's [2:6, 0:4] overlap"),
    ({"w": WHOLE[3:]}, {}, "'w' is float32 [6, 4] on rank 0 but float32 [3, 4] on rank 1"),
    ({"w": rows(3, 6, WHOLE.half())}, {}, "but float16 [6, 4] on rank 1"),
    ({"extra": torch.ones(1)}, {}, "the target has no 'extra', nor has any other"),
    ({}, {"w": rows(0, 3, torch.zeros(7, 4))}, "'w' is float32 [7, 4] but is sent as"),
    ({}, {"b": torch.zeros(2).half()}, "'b' is float16 [2] but is sent as float32 [2]"),
    ({}, {"more": torch.zeros(1)}, "nothing is sent for 'more'"),
]


@pytest.mark.ranks(4)
def test_layouts_that_do_not_fit_are_refused_everywhere_before_any_weight_changes(group):
    comm = connect(group, "shm")
    for sent, wanted, complaint in MISFITS:
        target = blank() | (wanted if comm.rank == 3 else {})
        if comm.rank < 2:
            outcome = caught(send_weights, comm, halves(comm.rank) | (sent if comm.rank else {}))
        else:
            outcome = caught(recv_weights_into, comm, target)
        expect(outcome, MismatchError, None, complaint, "No weight was changed")
        assert not any(getattr(value, "tensor", value).any() for value in target.values())
        assert len(set(group.all_gather_obj(str(outcome.error).partition("failed")[2]))) == 1
    assert sharded_push_works(comm)


@pytest.mark.ranks(3)
def test_senders_must_agree_on_the_version_the_step_and_what_each_holds_whole(group):
    def push(source, version=None):
        if comm.rank < 2:
            return caught(send_weights, comm, source, version=version)
        return caught(recv_weights_into, comm, blank())

    comm = connect(group, "shm")
    expect(push(halves(comm.rank % 2), comm.rank), MismatchError, [0, 1], "sends version 0, but")
    unmarked = {"w": WHOLE + comm.rank, "b": torch.ones(2)}
    expect(push(unmarked), MismatchError, [0, 1], "all of 'w', but their values differ")
    if comm.rank == 1:
        fails(TypeError, send_weights, comm, {"w": "no tensor"})
    expect(push(halves(comm.rank % 2)), MismatchError, [1], "an earlier send_weights raised")
    assert sharded_push_works(comm)


@pytest.mark.ranks(4)
def test_receivers_get_the_same_values_of_replicas_that_differ(group):
    comm, state = connect(group, "shm"), layers(value=100.0 * group.rank)
    (send_weights if comm.rank < 2 else recv_weights_into)(comm, state)
    firsts = group.all_gather_obj([tensor[0].item() for tensor in state.values()])
    assert firsts[2] == firsts[3] and {value // 100 for value in firsts[2]} == {0, 1}


@pytest.mark.ranks(3)
def test_a_partial_dtensor_is_refused_on_every_rank(group):
    comm, own = connect(group, "shm"), side_of(group, 2)
    if comm.rank < 2:
        partial = DTensor.from_local(WHOLE, init_device_mesh("cpu", (2,)), [Partial()])
        outcome = caught(send_weights, comm, {"w": partial})
    else:
        outcome = caught(recv_weights, comm)
    expect(outcome, MismatchError, [0, 1], "'w' is placed as Partial", "[0:6, 0:4]")
    assert sharded_push_works(comm)
    dist.destroy_process_group()
    own.close()


@pytest.mark.ranks(3)
def test_tied_or_overlapping_targets_get_the_senders_values_or_a_refusal(group):
    comm, shared = connect(group, "shm"), torch.zeros(6, 4)
    for other in (shared, Slice(shared[2:5], (6, 4), (2, 0))):
        for shift in (0, 1):
            if comm.rank < 2:
                half = 3 * comm.rank, 3 * comm.rank + 3
                call = send_weights, comm, {"a": rows(*half), "b": rows(*half, WHOLE + shift)}
            else:
                call = recv_weights_into, comm, {"a": shared, "b": other}
            if shift:
                expect(caught(*call), MismatchError, [2], "shares memory with another")
            else:
                call[0](*call[1:])
                assert comm.rank < 2 or torch.equal(shared, WHOLE)


@pytest.mark.ranks(2)
def test_a_cast_is_only_between_ordinary_floats(group):
    comm = connect(group, "shm")
    for dtype in (torch.int32, torch.float8_e4m3fn):
        if comm.rank:
            outcome = caught(recv_weights_into, comm, {"w": WHOLE.to(dtype)}, cast=True)
        else:
            outcome = caught(send_weights, comm, {"w": WHOLE})
        expect(outcome, MismatchError, [1], "but is sent as float32 [6, 4]")


def test_a_slice_must_lie_inside_its_tensor():
    for full_shape, offsets in (((6, 4), (1, 0)), ((6, 4), (-1, 0)), ((6,), (0,)), ((6, 4), (0,))):
        assert "Slice(a tensor of shape [6, 4]" in str(
            fails(ValueError, Slice, WHOLE, full_shape, offsets)
        )
    fails(TypeError, Slice, WHOLE, 6, 0)
    fails(TypeError, Slice, [1.0], (1,), (0,))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["shm", "gloo", "stand-in"])
def test_a_wait_that_times_out_breaks_nothing(group, kind):
    comm = connect(group, kind)
    for _ in range(2):
        if comm.rank:
            expect(caught(recv_weights, comm, timeout=0.05), GroupTimeoutError, [0], "no push")
            fails(GroupTimeoutError, recv_weights_into, comm, layers(), timeout=0)
        assert comm.all_reduce(torch.ones(1)).item() == 3
        if comm.rank:
            assert recv_weights_into(comm, layers(), timeout=20).tensors == 12
        else:
            time.sleep(0.05)
            send_weights(comm, layers())
        assert push_works(comm, src=1)
    group.barrier()
    if comm.rank:
        fails(PeerLostError, recv_weights, comm, timeout=20)
    else:
        comm.destroy()
    group.barrier()


@pytest.mark.ranks(2)
def test_a_timeout_needs_a_server(group):
    comm = connect(group, "unique id")
    assert "server" in str(fails(ValueError, recv_weights, comm, 1 - comm.rank, timeout=1))


@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize("victim", [1, 3])
def test_a_death_in_mid_push_is_named_everywhere_and_the_survivors_can_push(backend, victim):
    def push(comm, senders):
        state = layers(value=float(comm.rank < senders))
        if comm.rank < senders:
            return send_weights(comm, state, bucket_bytes=256).tensors == 12
        recv_weights_into(comm, state)
        return all(torch.equal(state[name], wanted) for name, wanted in layers().items())

    def job(group):
        def die_at_the_third(*given):
            turns.append(take_turn(*given))
            if len(turns) == 3:
                os.kill(os.getpid(), signal.SIGKILL)

        turns, take_turn = [], mover.Mover._take_turn
        if group.rank == victim:
            mover.Mover._take_turn = die_at_the_third
        expect(caught(push, PyNcclCommunicator(group, "cpu", backend=backend), 2), PeerLostError)
        survivors = group.shrink()
        comm = PyNcclCommunicator(survivors, "cpu", backend=backend)
        return victim not in survivors.parent_ranks and push(comm, 2 - (victim < 2))

    results = run_ranks(job, 4, may_die=[victim], start_method="fork")
    assert results == [None if rank == victim else True for rank in range(4)]


@pytest.mark.ranks(3)
def test_shards_cannot_pass_for_replicas_by_wrong_offsets_or_by_coming_late(group):
    def swapped(wrong):
        tops = (3, 0) if wrong else (0, 3)
        return {"w": [Slice(WHOLE[top:][:3], (6, 4), (3 * n, 0)) for n, top in enumerate(tops)]}

    def stage(wrong):
        yield from [("first", torch.ones(64))] * (comm.rank == 0)
        yield "w", WHOLE + wrong

    def push(source, wrong):
        if comm.rank < 2:
            return send_weights(comm, source(wrong and comm.rank == 1), bucket_bytes=64)
        assert torch.equal(dict(recv_weights(comm))["w"], WHOLE) or wrong
        return None

    comm = connect(group, "shm")
    for source, what in ((swapped, "the box [0:3, 0:4]"), (stage, "all")):
        complaint = f"{what} of 'w', but their values differ"
        expect(caught(push, source, True), MismatchError, [0, 1], complaint)
        push(source, False)
