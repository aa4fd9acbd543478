"""Groups that admit newcomers."""

import signal

import pytest
import torch

from stateless_pg import PyNcclCommunicator, RendezvousServer, StatelessProcessGroup
from stateless_pg.errors import AbortedError, GroupTimeoutError, MismatchError, PeerLostError
from tests.support import DEADLINE, HOST, await_parent, caught, eventually, results, tell
from tests.support.groups import (
    await_waiters,
    create,
    expect,
    fails,
    in_threads,
    join,
    serve,
    status,
)


def enlist(address, name="job", **options):
    return StatelessProcessGroup.join(address, name, **{"timeout": DEADLINE} | options)


def describe(group):
    return group.rank, group.parent_ranks, group.all_gather_obj(group.rank)


@pytest.fixture
def address(crowd):
    return crowd.start(serve).hear()


def test_members_keep_their_ranks_and_both_groups_work(crowd, address):
    def member(rank):
        old = join(address, rank, 2)
        new = old.grow(2)
        total = PyNcclCommunicator(new, "cpu").all_reduce(torch.ones(1)).item()
        return describe(new), total, old.all_gather_obj(rank), new.name

    def newcomer(_):
        new = enlist(address)
        total = PyNcclCommunicator(new, "cpu").all_reduce(torch.ones(1)).item()
        return describe(new), total

    members, newcomers = crowd.ranks(member, 2), crowd.ranks(newcomer, 2)
    view = [0, 1, None, None], [0, 1, 2, 3]
    assert results(members) == [((rank, *view), 4, [0, 1], "job") for rank in (0, 1)]
    assert sorted(results(newcomers)) == [((rank, *view), 4) for rank in (2, 3)]


def test_with_nobody_waiting_for_this_name_it_returns_the_same_group(crowd, address):
    other = crowd.start(lambda: caught(enlist, address, "other", timeout=1.5))
    await_waiters(address, 1)

    def member(rank):
        with join(address, rank, 2) as group:
            same = group.grow() is group, group.grow(0) is group
            if not rank:
                expect(other.result(), GroupTimeoutError, [], "has the name 'other'", "'job'")
            group.barrier()
            return same

    assert in_threads(member, 2) == [(True, True)] * 2


def test_a_count_admits_the_longest_waiting_and_leaves_the_rest(crowd, address):
    newcomers = []
    for waiting in (1, 2, 3):
        newcomers.append(crowd.start(lambda: describe(enlist(address))))
        await_waiters(address, waiting)
    with join(address, 0, 1) as first, first.grow(1) as second:
        assert describe(second) == (0, [0, None], [0, 1])
        assert newcomers[0].result()[0] == 1
        with first.grow() as third:
            assert describe(third) == (0, [0, None, None], [0, 1, 2])
    assert [rank for rank, *_ in results(newcomers[1:])] == [1, 2]


def test_an_embedded_group_grows_after_a_shrink_and_again(crowd, port):
    def member(rank):
        group = create(port, rank, 3)
        group.barrier()
        if rank == 1:
            return None
        fails(PeerLostError, group.barrier)
        group = group.shrink()
        tell(group.name)
        group = group.grow(1)
        return describe(group.grow(1))

    def newcomer():
        group = StatelessProcessGroup.join(f"{HOST}:{port}", timeout=DEADLINE)
        return describe(group.grow(1) if group.world_size == 3 else group)

    first, _, last = crowd.ranks(member, 3)
    assert [first.hear(), last.hear()] == ["", ""]
    children = [first, last, crowd.start(newcomer), crowd.start(newcomer)]
    assert sorted(results(children)) == [(r, [0, 1, 2, None], [0, 1, 2, 3]) for r in range(4)]


def test_a_newcomer_that_dies_while_it_waits_is_not_counted(crowd, address):
    doomed = crowd.start(enlist, address)
    await_waiters(address, 1)
    members = crowd.ranks(lambda rank: describe(join(address, rank, 2).grow(2)), 2)
    await_waiters(address, 3)
    doomed.kill()
    doomed.process.join()
    newcomers = crowd.ranks(lambda _: describe(enlist(address)), 2)
    assert [ranks for *_, ranks in results(members + newcomers)] == [[0, 1, 2, 3]] * 4


def test_if_the_only_newcomer_dies_half_way_all_keep_the_old_group(crowd, address):
    doomed = crowd.start(enlist, address)
    await_waiters(address, 1)

    def member(rank):
        group = join(address, rank, 2)
        derive = group._derive
        if rank:
            group._derive = lambda *args: (tell(), await_parent(), derive(*args))[2]
        return group.grow() is group, group.all_gather_obj(rank)

    members = crowd.ranks(member, 2)
    members[1].hear()
    doomed.kill()
    doomed.process.join()
    eventually(lambda: "for a grow" not in str(status(address)))
    members[1].resume()
    assert results(members) == [(True, [0, 1])] * 2


def test_a_newcomer_that_dies_once_admitted_is_named_and_the_old_group_goes_on(crowd, address):
    doomed = crowd.start(enlist, address)
    await_waiters(address, 1)
    doomed.signal(signal.SIGSTOP)
    with join(address, 0, 1) as old, old.grow() as new:
        doomed.kill()
        assert fails(PeerLostError, new.barrier).ranks == [1]
        assert old.all_gather_obj("fine") == ["fine"]


@pytest.mark.long
def test_too_few_newcomers_time_out_for_all_and_break_nothing(crowd, address):
    newcomer = crowd.start(lambda: describe(enlist(address)))
    await_waiters(address, 1)

    def member(rank):
        group = join(address, rank, 2)
        outcome = caught(group.grow, 2, timeout=[1, DEADLINE][rank])
        expect(outcome, GroupTimeoutError, [], "1 of 2 newcomers came", "still usable")
        return describe(group.grow())

    assert results([*crowd.ranks(member, 2), newcomer]) == [
        (rank, [0, 1, None], [0, 1, 2]) for rank in range(3)
    ]


@pytest.mark.parametrize(
    ("number", "kind"), [(signal.SIGKILL, PeerLostError), (signal.SIGINT, AbortedError)]
)
def test_a_member_that_fails_in_grow_is_named(crowd, address, number, kind):
    members = crowd.ranks(lambda rank: caught(join(address, rank, 2).grow, 1), 2)
    eventually(lambda: [len(group["members"]) for group in status(address)] == [2, 2])
    members[1].signal(number)
    expect(members[0].result(), kind, [1])


def test_members_that_disagree_on_the_count_are_told():
    with RendezvousServer() as server:

        def member(rank):
            with join(server.address, rank, 2) as group:
                return caught(group.grow, [None, 1][rank])

        for outcome in in_threads(member, 2):
            expect(outcome, MismatchError, [0, 1], "grow()", "grow(1)")


def test_bad_arguments_are_refused():
    with RendezvousServer() as server, join(server.address, 0, 1) as group:
        for count, kind in (
            (-1, ValueError),
            (16384, ValueError),
            (1.5, TypeError),
            (True, TypeError),
        ):
            fails(kind, group.grow, count)
        assert "needs a world_size" in str(fails(ValueError, enlist, server.address, rank=1))
        fails(ValueError, StatelessProcessGroup.join, server.address, world_size=1)
        late = fails(GroupTimeoutError, enlist, server.address, timeout=0.1)
        assert "must call grow()" in str(late)
        assert group.grow() is group
