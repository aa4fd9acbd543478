"""Groups that form from a name alone."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
import torch

from stateless_pg import (
    ClosedError,
    GroupTimeoutError,
    PeerLostError,
    PyNcclCommunicator,
    RendezvousError,
    StatelessProcessGroup,
)
from stateless_pg._core.deadline import Deadline
from stateless_pg._group.client import status
from stateless_pg._os.address import parse_address, resolve
from stateless_pg.integrations.ray import (
    _rendezvous,
    _server,
    create_nccl_communicator_in_ray,
    create_process_group_in_ray,
)
from tests.integrations.ray.actors import NODES, get, on_ranks, run
from tests.integrations.ray.harness import on_ray
from tests.support import DEADLINE, caught, eventually

ANOTHER_JOB = """
import sys, ray, torch
from stateless_pg.integrations.ray import create_nccl_communicator_in_ray as create
ray.init(sys.argv[1], namespace="another", _node_ip_address="127.0.0.1")
with create(0, 2, "shared") as comm:
    print(comm.all_reduce(torch.tensor([1])).item(), flush=True)
    comm.group.barrier()
create(0, 3, "shared")
"""


def add_up(actor, rank, size, name, *patience):
    with create_nccl_communicator_in_ray(rank, size, name, *patience) as comm:
        return comm.all_reduce(torch.tensor([rank + 1])).item()


def fail_to_meet(actor, *arguments):
    return caught(create_nccl_communicator_in_ray, *arguments)


def await_waiters(name, count):
    """Until that many ranks are waiting under `name`."""

    def waiting():
        address_actor = _rendezvous.find_address_actor(f"group/{name}")
        if not (
            lobby := address_actor and _rendezvous.read_lobby(address_actor, Deadline(DEADLINE))
        ):
            return 0
        server_address = lobby.server_address
        where = resolve(*parse_address(server_address.address), Deadline(DEADLINE))
        groups = status.ask_status(where, server_address.token, Deadline(DEADLINE))
        return sum(len(group["members"]) for group in groups)

    eventually(lambda: waiting() == count, DEADLINE)


@on_ray
def test_every_kind_of_caller_meets_with_rank_zero_last_and_nobody_polls(cluster):
    def meet(actor, rank):
        comm = create_nccl_communicator_in_ray(rank, 6, "all", max_retries=2, interval_s=1000)
        total = comm.all_reduce(torch.tensor([rank + 1])).item()
        seen = type(comm), str(comm.device), comm.rank, total, comm.group.address.split(":")[0]
        comm.destroy()
        return seen, type(caught(comm.group.barrier).error)

    plain, far, threaded, asynchronous = cluster.pool
    refs = [run(asynchronous, meet, 4), run(threaded, meet, 3), run(plain, meet, 2)]
    refs.append(ray.remote(max_calls=1)(meet).remote(None, 5))
    await_waiters("all", 4)
    assert not get(
        run(_rendezvous.find_address_actor("group/all"), lambda _: "torch" in sys.modules)
    )
    refs.append(run(far, meet, 0))
    outcomes = [meet(None, 1), *get(refs)]
    assert outcomes == [
        ((PyNcclCommunicator, "cpu", rank, 21, NODES[1]), ClosedError)
        for rank in (1, 4, 3, 2, 5, 0)
    ]


@on_ray
def test_threads_of_an_async_actor_meet_while_its_event_loop_goes_on(cluster):
    actor = cluster.pool[3]
    first = actor.aside.remote(add_up, 1, 2, "threads")
    await_waiters("threads", 1)
    assert get(actor.describe.remote()) == "async"
    assert get([first, actor.aside.remote(add_up, 0, 2, "threads")]) == [3, 3]


@on_ray
def test_a_plain_group_binds_its_nodes_address_alone_and_admits_no_stranger(cluster):
    def meet(actor, rank):
        actor.group = create_process_group_in_ray(rank, 2, "objects")
        return actor.group.all_gather_obj({"rank": rank}), actor.group.address

    actors = cluster.pool[1::-1]
    (gathered, address), second = on_ranks(actors, meet)
    assert gathered == [{"rank": 0}, {"rank": 1}] and second == (gathered, address)
    eventually(lambda: not _rendezvous.find_address_actor("group/objects"))
    with pytest.raises(RendezvousError, match="token"):
        StatelessProcessGroup.join(address, "objects", 1)
    host, port = parse_address(address)
    assert host == NODES[1]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((NODES[0], port))
    on_ranks(actors, lambda actor, rank: actor.group.close())


@on_ray
def test_a_name_is_free_at_once_even_while_its_last_group_lives(cluster):
    def meet_thrice(actor, rank):
        comms = [create_nccl_communicator_in_ray(rank, 2, "again") for _ in range(3)]
        sums = [c.all_reduce(torch.tensor([rank + n])).item() for n, c in enumerate(comms)]
        for comm in comms:
            comm.destroy()
        return sums

    assert on_ranks(cluster.pool[:2], meet_thrice) == [[1, 3, 5]] * 2


@on_ray
def test_the_deadline_names_the_group_and_the_missing_ranks(cluster):
    first = run(cluster.pool[0], fail_to_meet, 2, 4, "short-handed")
    await_waiters("short-handed", 1)
    own = fail_to_meet(None, 1, 4, "short-handed", 3, 0.1)
    assert 0.3 <= own.seconds < 2
    for error in (own.error, get(first).error):
        assert type(error) is GroupTimeoutError and error.ranks == [0, 3]
        assert '"short-handed"' in str(error) and "0.3 s" in str(error)
    alone = fail_to_meet(None, 0, 2, "short-handed", 1, 0.2).error
    assert type(alone) is GroupTimeoutError and alone.ranks == [1]


@pytest.mark.parametrize(
    ("rank", "size", "words"), [(0, 2, "rank 0 was claimed twice"), (1, 3, "world sizes differ")]
)
@on_ray
def test_an_ambiguous_name_is_an_error_for_all_who_use_it(cluster, rank, size, words):
    refs = [
        run(cluster.pool[0], fail_to_meet, 0, 2, "mine"),
        run(cluster.pool[1], fail_to_meet, rank, size, "mine"),
    ]
    for outcome in get(refs):
        assert type(outcome.error) is RendezvousError
        assert words in str(outcome.error) and '"mine"' in str(outcome.error)


@on_ray
def test_another_jobs_rank_is_met_and_its_crash_leaves_the_name_usable(cluster):
    actors = cluster.pool[:2]
    command = [sys.executable, "-c", ANOTHER_JOB, cluster.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            with create_nccl_communicator_in_ray(1, 2, "shared") as comm:
                assert comm.all_reduce(torch.tensor([2])).item() == 3
                comm.group.barrier()
            assert job.stdout.readline() == "3\n"
            await_waiters("shared", 1)  # the job again, which now owns the named actor
            waiter = run(actors[1], fail_to_meet, 1, 3, "shared")
            retry = run(actors[1], add_up, 1, 2, "shared")
            await_waiters("shared", 2)
            killed = time.monotonic()
            os.kill(job.pid, signal.SIGKILL)
            outcome = get(waiter)
        finally:
            job.kill()
    assert type(outcome.error) is PeerLostError and outcome.error.ranks == [0]
    assert outcome.ended - killed < 2
    assert get([run(actors[0], add_up, 0, 2, "shared"), retry]) == [3, 3]


@on_ray
def test_ranks_that_come_to_a_closing_or_closed_lobby_start_again(cluster):
    server, server_address = _server.open_server()
    stale = _rendezvous.start_address_actor(
        "group/stale", _rendezvous.Lobby(server_address, opener=2)
    )
    with ThreadPoolExecutor(1) as threads:
        refs = [run(cluster.pool[0], add_up, 0, 3, "stale")]
        own = threads.submit(add_up, None, 1, 3, "stale", DEADLINE, 1)
        await_waiters("stale", 2)
        server.close()
        refs.append(run(cluster.pool[1], add_up, 2, 3, "stale"))
        error = fail_to_meet(None, 1, 3, "stale", 1, 0.3).error
        assert type(error) is GroupTimeoutError and 'group "stale"' in str(error)
        ray.kill(stale)
        assert [own.result(), *get(refs)] == [6] * 3


@on_ray
def test_a_world_of_one_and_bad_arguments_wait_for_nobody(cluster):
    assert add_up(None, 0, 1, "alone") == 1
    for arguments, options, kind in [
        ((2, 2, "a"), {}, ValueError),
        ((0, 2, ""), {}, ValueError),
        ((0, 2, 7), {}, TypeError),
        ((0, 2, "a", 0), {}, ValueError),
        ((0, 2, "a", 5, -1), {}, ValueError),
        ((0, 2, "a"), {"device": "tpu"}, ValueError),
        ((0, 2, "a"), {"timeout": "soon"}, TypeError),
    ]:
        with pytest.raises(kind):
            create_nccl_communicator_in_ray(*arguments, **options)
