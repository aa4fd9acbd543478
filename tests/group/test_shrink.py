"""Going on after a failure."""

import pytest

from stateless_pg import (
    AbortedError,
    GroupTimeoutError,
    PeerLostError,
    RendezvousError,
    RendezvousServer,
)
from tests.support import await_parent, caught, results, tell
from tests.support.groups import await_call, await_waiters, create, expect, fails, idle, join


def describe(shrunk, old_rank):
    assert shrunk.parent_ranks[shrunk.rank] == old_rank
    assert shrunk.all_gather_obj(old_rank) == shrunk.parent_ranks
    return shrunk.parent_ranks


@pytest.mark.parametrize("victim", range(3))
def test_on_a_standalone_server_any_rank_may_die_and_be_replaced(crowd, victim):
    def job(rank):
        group = join(server.address, rank, 3)
        if rank == victim:
            return idle(group)
        fails(PeerLostError, group.barrier)
        tell(describe(group.shrink(), rank))
        assert "shrunk already" in str(fails(RendezvousError, group.shrink))
        return join(server.address, rank, 3).all_gather_obj(rank)

    with RendezvousServer() as server:
        ranks = crowd.ranks(job, 3)
        ranks[victim].hear()
        ranks.pop(victim).kill()
        assert [rank.hear() for rank in ranks] == [[r for r in range(3) if r != victim]] * 2
        replacement = crowd.start(lambda: join(server.address, None, 3).all_gather_obj("new"))
        expected = ["new" if rank == victim else rank for rank in range(3)]
        assert results([*ranks, replacement]) == [expected] * 3


def test_a_group_on_an_embedded_server_shrinks_again_and_again(crowd, port):
    def job(rank):
        group, history = create(port, rank, 4), []
        for victim in (1, 2):
            if rank == victim:
                idle(group)
            fails(PeerLostError, group.barrier)
            group = group.shrink()
            history.append((group.parent_ranks, group.all_gather_obj(rank)))
        return history

    ranks = crowd.ranks(job, 4)
    for victim in ranks[1:3]:
        victim.hear()
        victim.kill()
    assert results(ranks[::3]) == [[([0, 2, 3], [0, 2, 3]), ([0, 2], [0, 3])]] * 2


def test_the_death_of_the_host_cannot_be_shrunk_away(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        return caught(group.shrink) if rank else idle(group)

    host, member = crowd.ranks(job, 2)
    await_call(port, "shrink")
    host.kill()
    expect(member.result(), PeerLostError, [0])


@pytest.mark.parametrize("second", ["in shrink", "on its way"])
def test_survivors_agree_when_another_rank_dies_meanwhile(crowd, second):
    def job(rank):
        group = join(server.address, rank, 5)
        if rank == 0:
            idle(group)
        fails(PeerLostError, group.barrier)
        tell()
        if rank == 4 or (rank == 2 and second == "on its way"):
            await_parent()
        return describe(group.shrink(), rank)

    with RendezvousServer() as server:
        ranks = crowd.ranks(job, 5)
        ranks[0].hear()
        ranks[0].kill()
        [rank.hear() for rank in ranks[1:]]
        await_waiters(server.address, 3 if second == "in shrink" else 2)
        ranks[2].kill()
        ranks[2].process.join()
        ranks[4].resume()
        assert results([ranks[1], *ranks[3:]]) == [[1, 3, 4]] * 3


@pytest.mark.ranks(2)
def test_a_late_but_living_rank_is_kept(group):
    work = group.subgroup([0, 1])
    if group.rank == 1:
        group.recv_obj(0)
    else:
        assert fails(GroupTimeoutError, work.barrier, timeout=0.1).ranks == [1]
        group.send_obj("it has timed out", 1)
    assert describe(work.shrink(), group.rank) == [0, 1]


def test_a_rank_that_misses_the_deadline_is_left_out_and_told(crowd, port):
    def job(rank):
        group = create(port, rank, 3)
        if rank != 0:
            await_parent()
        if rank == 1:
            assert "shrink()" in str(fails(AbortedError, group.barrier))
            return caught(group.shrink)
        shrunk = group.shrink(timeout=0.1 if rank else 30)
        tell(describe(shrunk, rank))
        await_parent()

    first, late, last = crowd.ranks(job, 3)
    await_call(port, "shrink")
    last.resume()
    assert first.hear() == last.hear() == [0, 2]
    late.resume()
    expect(late.result(), RendezvousError, None, "left out", "ranks 0 and 2")
