"""`subgroup` and `split`."""

import time

import pytest

from stateless_pg import AbortedError, GroupTimeoutError, MismatchError, PeerLostError
from stateless_pg._core.deadline import Deadline
from stateless_pg._group import rendezvous
from tests.support import await_parent, caught, results, tell
from tests.support.groups import await_call, create, expect, fails, idle, listeners


@pytest.mark.ranks(4)
def test_only_members_call_subgroup_and_they_are_numbered_as_listed(group):
    if group.rank != 1:
        sub = group.subgroup([3, 0, 2])
        assert (sub.rank, sub.world_size) == ([3, 0, 2].index(group.rank), 3)
        assert sub.all_gather_obj(group.rank) == sub.parent_ranks == [3, 0, 2]
        assert sub.address == group.address and group.parent_ranks is None


def test_subgroups_overlap_and_nest_and_open_no_port(crowd, port):
    def job(rank):
        group = create(port, rank, 4)
        before = listeners()
        layouts = [each for each in ([0, 1, 2], [3, 2, 1], [2, 0], [0, 1, 2]) if rank in each]
        subs = [group.subgroup(ranks) for ranks in layouts]
        for ranks, sub in zip(layouts, subs, strict=True):
            assert sub.all_gather_obj(rank) == ranks
            inner = sub.split(min(sub.rank, 1))
            turned = inner.subgroup(reversed(range(inner.world_size)))
            assert turned.all_gather_obj(rank) == (ranks[:0:-1] if sub.rank else ranks[:1])
        assert listeners() == before
        group.barrier()

    results(crowd.ranks(job, 4))


@pytest.mark.ranks(6)
def test_split_orders_by_key_then_rank_and_none_opts_out(group):
    color = ["a", 1, "a", None, 1, "a"][group.rank]
    part = group.split(color, key=[5, 0, -1, 0, 0, 5][group.rank])
    if color is None:
        assert part is None
    else:
        expected = {"a": [2, 0, 5], 1: [1, 4]}[color]
        assert part.all_gather_obj(group.rank) == part.parent_ranks == expected
    assert group.split(None) is None


def test_a_host_that_opts_out_and_exits_leaves_the_others_their_group(crowd, port):
    def job(rank):
        part = create(port, rank, 3).split(0 if rank else None)
        return part and [part.all_gather_obj(rank) for _ in range(50)][-1]

    assert results(crowd.ranks(job, 3)) == [None, [1, 2], [1, 2]]


@pytest.mark.parametrize("victim", [3, 0], ids=["outsider", "host"])
def test_a_subgroup_outlives_an_outsider_unless_that_is_the_host(crowd, port, victim):
    def job(rank):
        group = create(port, rank, 4)
        sub = group.subgroup([1, 2]) if rank in (1, 2) else None
        group.barrier()
        if sub is None:
            return idle(group)
        tell()
        assert fails(PeerLostError, group.barrier).ranks == [victim]
        return sub.all_gather_obj(rank) if victim else str(fails(PeerLostError, sub.barrier))

    ranks = crowd.ranks(job, 4)
    [rank.hear() for rank in ranks]
    ranks[victim].kill()
    for value in results(ranks[1:3]):
        assert value == [1, 2] if victim else "the server died" in value


@pytest.mark.ranks(3)
def test_a_break_spreads_neither_up_nor_down(group):
    middle = group.subgroup([0, 1, 2])
    inner = middle.subgroup([2, 1, 0])
    group.barrier()
    if group.rank == 1:
        middle.abort("only this one")
    fails(AbortedError, middle.barrier)
    fails(AbortedError, middle.subgroup, [middle.rank])
    assert group.all_gather_obj(group.rank) == [0, 1, 2]
    assert inner.all_gather_obj(group.rank) == [2, 1, 0]


@pytest.mark.ranks(3)
def test_a_subgroup_that_fails_to_form_names_the_parents_ranks_and_breaks_nothing(group):
    if group.rank:
        orders = {1: [1, 2], 2: [2, 1]}
        expect(
            caught(group.subgroup, orders[group.rank]), MismatchError, [1, 2], "[2, 1]", "[1, 2]"
        )
    else:
        expect(caught(group.subgroup, [2, 0], timeout=0.1), GroupTimeoutError, [2])
    assert group.all_gather_obj(group.rank) == [0, 1, 2]


def test_a_member_that_dies_while_a_subgroup_forms_is_named(crowd, port):
    def job(rank):
        group = create(port, rank, 3)
        if rank == 2:
            return caught(group.subgroup, [2, 1, 0])
        await_parent()
        return caught(group.subgroup, [2, 1, 0]) if rank == 1 else None

    _, late, victim = crowd.ranks(job, 3)
    await_call(port, "subgroup")
    victim.kill()
    late.resume()
    expect(late.result(), PeerLostError, [2])


form = rendezvous.from_parent


def stuck_before(parent, request, deadline):
    await_parent()
    return form(parent, request, deadline)


def stuck_after(parent, request, deadline):
    try:
        return form(parent, request, deadline)
    finally:
        tell()
        await_parent()


def in_vain(parent, request, deadline):
    return stuck_after(parent, request, Deadline(0.2))


def impatient(parent, request, deadline):
    entry = stuck_after(parent, request, deadline)
    deadline.at = time.monotonic()
    return entry


@pytest.mark.long
@pytest.mark.parametrize("mate", ["still waiting", "has timed out", "has its part"])
def test_a_split_that_times_out_names_the_stuck_rank_and_not_one_that_waits_for_it(
    crowd, port, mate
):
    """Ranks 1 and 2 have one colour and rank 2 is stuck. It is rank 0's time that runs out."""

    def job(rank):
        group = create(port, rank, 3)
        rendezvous.from_parent = [
            impatient,
            in_vain if mate == "has timed out" else form,
            stuck_after if mate == "has its part" else stuck_before,
        ][rank]
        return caught(group.split, min(rank, 1))

    first, waiting, stuck = crowd.ranks(job, 3)
    first.hear()
    if mate == "still waiting":
        await_call(port, "subgroup")
    elif mate == "has timed out":
        waiting.hear()
    else:
        stuck.hear()
        await_call(port, "split (forming)")
    first.resume()
    expect(first.result(), GroupTimeoutError, [2])


@pytest.mark.long
def test_a_split_names_stuck_ranks_though_they_have_asked_for_a_subgroup(crowd, port):
    """Rank 1 asked in vain before the split, rank 2 has its part, and rank 3 never asked."""

    def job(rank):
        group = create(port, rank, 4)
        if rank == 1:
            fails(GroupTimeoutError, group.subgroup, [1, 3], timeout=0.1)
        rendezvous.from_parent = [impatient, stuck_before, stuck_after, stuck_before][rank]
        return caught(group.split, rank)

    first, _, formed, _ = crowd.ranks(job, 4)
    first.hear()
    formed.hear()
    first.resume()
    expect(first.result(), GroupTimeoutError, [1, 2, 3])
