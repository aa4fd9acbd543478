"""Named groups on a server that belongs to no rank."""

import gc
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from stateless_pg import GroupTimeoutError, PeerLostError, RendezvousServer
from tests.support import HOST, await_parent, caught, eventually, results, tell
from tests.support.groups import (
    await_call,
    await_sleep,
    await_waiters,
    expect,
    fails,
    freeze,
    idle,
    in_threads,
    is_listening,
    join,
    listeners,
    serve,
    status,
    store_of,
)


def test_a_server_binds_loopback_and_frees_its_ports_on_close():
    before = listeners()
    with RendezvousServer() as server:
        opened = listeners() - before
        assert [ip for ip, _ in opened] == [HOST]
        assert server.address in {f"{ip}:{port}" for ip, port in opened}
    server.close()
    assert listeners() == before


def test_closing_a_server_ends_the_waits_on_it(crowd):
    with RendezvousServer() as server:
        waiter = crowd.start(lambda: caught(join(server.address, 0, 1).recv_obj, 0))
        await_call(server.address, "recv_obj(src=0)")
    expect(waiter.result(), PeerLostError, [], "the server has closed")


def test_a_dropped_server_lasts_as_long_as_its_groups(port):
    server = RendezvousServer(HOST, port)
    with join(server.address, 0, 1) as group:
        del server
        gc.collect()
        assert group.subgroup([0]).all_gather_obj("still here") == ["still here"]
    eventually(lambda: not is_listening(port))


def test_the_server_assigns_the_ranks_that_nobody_asked_for(crowd):
    def job(wanted):
        group = join(server.address, wanted, 5)
        assert group.all_gather_obj(group.rank) == list(range(5))
        return group.rank

    with RendezvousServer() as server:
        ranks = results([crowd.start(job, wanted) for wanted in (None, 3, None, None, 0)])
    assert (ranks[1], ranks[4]) == (3, 0) and sorted(ranks) == list(range(5))


def test_members_may_start_before_the_server(crowd, port, capfd):
    def job(rank):
        tell()
        return join(f"{HOST}:{port}", rank, 2).all_gather_obj(rank)

    ranks = crowd.ranks(job, 2)
    for rank in ranks:
        rank.hear()
        await_sleep(rank)
    with RendezvousServer(HOST, port):
        assert results(ranks) == [[0, 1]] * 2
    assert capfd.readouterr().err == ""


def test_joiners_carry_on_at_a_server_that_was_restarted(crowd, port):
    first = crowd.start(serve, HOST, port)
    address = first.hear()
    early = crowd.start(lambda: join(address, 0, 2).all_gather_obj("early"))
    await_waiters(address, 1)
    first.kill()
    first.process.join()
    crowd.start(serve, HOST, port).hear()
    with join(address, 1, 2) as group:
        assert group.all_gather_obj("late") == early.result() == ["early", "late"]


def test_a_join_that_times_out_names_the_missing_ranks(crowd):
    with RendezvousServer() as server:
        early = crowd.start(caught, join, server.address, 1, 4, "rollout")
        await_waiters(server.address, 1)
        outcome = caught(join, server.address, None, 4, "rollout", timeout=0.1)
        for each in (outcome, early.result()):
            expect(each, GroupTimeoutError, [2, 3], '"rollout"', server.address, "ranks 2 and 3")
        assert status(server.address) == []


@pytest.mark.parametrize("ending", ["close", "crash"])
def test_a_name_can_be_used_again_at_once_with_no_stale_value(crowd, ending):
    def life(rank, number):
        group = join(server.address, rank, 2)
        assert not group.store.check([f"from life {number - 1}"])
        group.store.set(f"from life {number}", "value")
        for _ in range(2):  # the second is never taken
            group.send_obj(number, 1 - rank)
        tell((group.recv_obj(1 - rank), group.all_gather_obj(number)))
        if ending == "crash":
            os.kill(os.getpid(), signal.SIGKILL)

    with RendezvousServer() as server:
        for number in range(5):
            heard = [rank.hear() for rank in crowd.ranks(life, 2, number)]
            assert heard == [(number, [number, number])] * 2


def test_joining_a_name_that_has_formed_waits_for_the_next_generation(crowd):
    def job(rank):
        old = join(server.address, rank, 2)
        idle(old)
        new = join(server.address, 0, 2) if rank == 0 else None
        return old.all_gather_obj("old"), new and new.all_gather_obj("new")

    with RendezvousServer() as server:
        ranks = crowd.ranks(job, 2)
        [rank.hear() for rank in ranks]
        newcomer = crowd.start(lambda: join(server.address, 1, 2).all_gather_obj("newcomer"))
        await_call(server.address, "join")
        [rank.resume() for rank in ranks]
        assert results(ranks) == [(["old"] * 2, ["new", "newcomer"]), (["old"] * 2, None)]
        assert newcomer.result() == ["new", "newcomer"]


def test_one_groups_failure_or_slowness_never_touches_another(crowd):
    def troubled(rank):
        group = join(server.address, rank, 3, "troubled")
        tell()
        while True:
            group.all_gather_obj(bytes(16 << 20))

    def healthy(rank):
        group = join(server.address, rank, 2, "healthy")
        while await_parent():
            for number in range(50):
                assert group.all_gather_obj((rank, number), timeout=2) == [(0, number), (1, number)]
            tell()

    def check():
        [each.resume(True) for each in pair]
        [each.hear() for each in pair]

    with RendezvousServer() as server:
        pair, others = crowd.ranks(healthy, 2), crowd.ranks(troubled, 3)
        [each.hear() for each in others]
        check()
        freeze(others[0])
        check()
        others[1].kill()
        check()


def test_64_groups_run_at_once_on_one_server(crowd):
    def job(rank):
        groups = in_threads(lambda n: join(server.address, (rank + n) % 3, 3, f"g{n}"), 64)
        idle(groups)

        def work(n):
            for step in range(10):
                gathered = groups[n].all_gather_obj((n, step, rank))
                assert gathered == [(n, step, (r - n) % 3) for r in range(3)]

        with ThreadPoolExecutor(64) as pool:
            return len(list(pool.map(work, range(64))))

    with RendezvousServer() as server:
        ranks = crowd.ranks(job, 3)
        [rank.hear() for rank in ranks]
        live = {group["name"] for group in status(server.address) if group["state"] == "live"}
        assert live == {f"g{n}" for n in range(64)}
        [rank.resume() for rank in ranks]
        assert results(ranks) == [64] * 3
        store = store_of(server)
        eventually(lambda: status(server.address) == [] and store.num_keys() == 0)


def test_a_killed_server_ends_every_group_on_it(crowd, capfd):
    def job(name):
        group = join(address, 0, 1, name)
        outcome = caught(group.recv_obj, 0)
        fails(PeerLostError, group.shrink)
        fails(PeerLostError, lambda: group.store)
        return outcome

    server = crowd.start(serve)
    address = server.hear()
    members = [crowd.start(job, name) for name in "ab"]
    eventually(lambda: [g["missing"] for g in status(address)] == [[0], [0]])
    killed = server.kill()
    for outcome in results(members):
        expect(outcome, PeerLostError, [], "the server died")
        assert outcome.ended - killed < 1
    assert capfd.readouterr().err == ""
