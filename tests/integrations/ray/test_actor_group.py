"""`ActorGroup` over actors that exist already."""

import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import ray
import torch
import torch.distributed as dist

from stateless_pg import AbortedError, GroupTimeoutError, NcclError, PeerLostError
from stateless_pg.integrations.ray import ActorGroup, get_communicator
from tests.integrations.ray.actors import NODES, get, nccl_stand_in, run
from tests.integrations.ray.harness import on_ray
from tests.support import DEADLINE, caught, eventually

UNTIDY_JOB = """
import sys, time, ray
from stateless_pg.integrations.ray import ActorGroup
for name in ("before a shutdown", "before the exit"):
    ray.shutdown()
    ray.init(sys.argv[1], _node_ip_address="127.0.0.1")
    actors = [ray.get_actor(name, "tests") for name in sys.argv[2:]]
    ActorGroup(actors).connect("left open")
print(time.monotonic())
"""


def place_in(actor, name):
    comm = get_communicator(name)
    return comm.rank, comm.world_size


def variables(actor):
    names = "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "RANK", "LOCAL_RANK"
    return [os.environ[name] for name in names]


@on_ray
def test_it_calls_methods_and_functions_on_all_ranks_or_one(cluster):
    group = ActorGroup(cluster.pool)
    assert group.call("describe", "<", suffix=">") == ["<sync>"] * 3 + ["<async>"]
    assert group.call_rank(3, "describe", ray.put("an ")) == "an async"
    pids = get([run(actor, lambda actor: os.getpid()) for actor in cluster.pool])
    later = group.submit(lambda actor, method: os.getpid() + method, method=1)
    assert later.result(DEADLINE) == [pid + 1 for pid in pids]
    assert (len(group), group[2], group.index(cluster.pool[3])) == (4, cluster.pool[2], 3)
    assert group[::-2].call(lambda actor: os.getpid()) == pids[::-2]


@on_ray
def test_it_orders_by_node_and_groups_by_a_key(cluster):
    a, b, c, d = group = ActorGroup(cluster.pool)
    assert list(group.ordered()) == [a, c, b, d]
    assert list(group.ordered(reverse=True)) == [d, b, c, a]
    assert {k: list(v) for k, v in group.group_by("describe").items()} == {
        "sync": [a, b, c],
        "async": [d],
    }
    assert group.set_numa_affinity() == [None] * 4


@on_ray
def test_torchs_global_group_forms_on_a_port_that_nobody_else_is_given(cluster):
    def add_up(actor):
        dist.init_process_group("gloo")
        total = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(total)
        dist.destroy_process_group()
        return total.item()

    group, other = ActorGroup(cluster.pool[1:]), ActorGroup(cluster.pool[:1])
    group.set_torch_env()
    other.set_torch_env()
    found, [(_, other_port, *_)] = group.call(variables), other.call(variables)
    port = found[0][1]
    assert found == [[NODES[1], port, "3", rank, local] for rank, local in ("00", "10", "21")]
    assert port != other_port
    with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
        stranger.bind((NODES[1], int(port)))
    assert group.call(add_up) == [6, 6, 6]


@on_ray
def test_collections_join_at_their_offsets_and_groups_overlap(cluster):
    everyone = ActorGroup(cluster.pool)
    trainer, left, right = everyone[3:], everyone[:2], everyone[2:3]
    assert trainer.connect("weights", left, list(right)) == [0, 1, 3]
    assert left.connect("tp") == right.connect("tp") == [0]
    assert everyone.call(place_in, "weights") == [(1, 4), (2, 4), (3, 4), (0, 4)]
    assert everyone.call("add_up", "weights") == [10] * 4
    assert everyone[:3].call("add_up", "tp") == [3, 3, 1]
    with pytest.raises(ValueError, match="'tp' already"):
        trainer.connect("tp", left)
    trainer.disconnect("weights")
    assert left.call("add_up", "tp") == [3, 3]
    gone = left.call_rank(0, lambda actor: caught(get_communicator, "weights").error)
    assert type(gone) is ValueError and "['tp']" in str(gone)
    assert left.connect("weights", trainer) == [0, 2]
    assert (left + trainer).call("add_up", "weights") == [6] * 3
    everyone.disconnect()


@pytest.mark.parametrize("failing", [1, 2, 3])
@on_ray
def test_an_error_reaches_the_driver_and_ends_the_others_waits(cluster, failing):
    group = ActorGroup(cluster.pool)
    group.connect("all")
    error, *_ = outcome = caught(group.call, "add_up", "all", failing)
    assert type(error) is AbortedError and outcome.seconds < 2
    assert (error.rank, error.reason) == (failing, "KeyError: 'lost my batch'")
    assert isinstance(error.__cause__, KeyError) and "in add_up" in str(error.__cause__)
    assert pickle.loads(pickle.dumps(error)).rank == failing
    heard = group.submit(lambda actor: caught(actor.add_up, "all").error).result(5)
    assert {(type(each), each.rank, each.reason) for each in heard} == {
        (AbortedError, failing, error.reason)
    }
    group.disconnect("all")
    group.connect("all")
    assert group.call("add_up", "all") == [10] * 4
    group.disconnect()


@on_ray
def test_an_error_that_nobody_awaits_ends_waits_in_other_collections_and_in_splits(cluster):
    def split(actor):
        actor.part = get_communicator("weights").split(0)

    trainer, replica = ActorGroup(cluster.pool[:1]), ActorGroup(cluster.pool[1:3])
    trainer.connect("weights", replica)
    (trainer + replica).call(split)
    waiting = trainer.submit(lambda actor: actor.part.all_reduce(torch.ones(1)))
    replica[1:].submit(lambda actor: 1 / 0)
    assert "rank 2 aborted the group: ZeroDivisionError" in str(waiting.exception(5))
    trainer.disconnect()


@pytest.mark.parametrize("kind", ["sync", "threaded", "async"])
@on_ray
def test_a_call_queued_behind_a_failed_one_never_pairs_with_the_peers(cluster, kind):
    def fill_a_thread(actor, started):
        started.touch()
        return caught(get_communicator("pair").group.recv_obj, 0)

    peer = ActorGroup(cluster.pool[:1])
    failing = ActorGroup([cluster.pool[1 + ["sync", "threaded", "async"].index(kind)]])
    peer.connect("pair", failing)
    assert (peer + failing).call("step", value=ray.put(1), fn="a name of Ray's") == [2, 2]
    with tempfile.TemporaryDirectory() as folder:  # Ray keeps the order for sync actors alone
        own, *spare = marks = [Path(folder, str(n)) for n in range(4 if kind == "threaded" else 1)]
        others = [run(failing[0], fill_a_thread, mark) for mark in spare]
        waiting, failed = peer.submit("step", 1), failing.submit("step", 1, doom=own)
        eventually(lambda: all(mark.exists() for mark in marks), DEADLINE)
    queued = failing.submit("step", 100)
    error = failed.exception(DEADLINE)
    assert isinstance(error.__cause__, KeyError) and "in step" in str(error.__cause__)
    for [heard] in (waiting.result(DEADLINE), queued.result(DEADLINE)):
        assert type(heard) is AbortedError and (heard.rank, heard.reason) == (1, error.reason)
    get(others)
    peer.disconnect()


@on_ray
def test_waits_end_if_ray_fails_a_call_before_its_method_starts(cluster):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    group = ActorGroup(cluster.pool[:2])
    group.connect("pair")
    waiting = group[:1].submit("step", 1)
    with pytest.raises(AbortedError, match="not a number"):
        group.call_rank(1, "step", Unreadable())
    assert type(waiting.result(DEADLINE)[0]) is PeerLostError
    group.disconnect()


@on_ray
def test_a_connected_actors_methods_keep_their_concurrency_groups(cluster):
    group = ActorGroup(cluster.pool[3:])
    usual, spare = group.call("usual_thread"), group.call("spare_thread")
    group.connect("alone")
    assert group.call("usual_thread") == usual != spare == group.call("spare_thread")
    group.disconnect()


@on_ray
def test_disconnecting_ends_a_wait_for_an_actor_that_never_calls(cluster):
    group = ActorGroup(cluster.pool[:2])
    group.connect("pair")
    waiting = group[:1].submit("add_up", "pair")
    group.disconnect("pair")
    assert "PeerLostError" in waiting.exception(5).reason


@on_ray
def test_a_connect_that_fails_says_why_frees_the_name_and_spares_other_groups(cluster):
    group = ActorGroup(cluster.pool[:2])
    group.connect("older")
    with pytest.raises(NcclError, match=r"cuda:99|without CUDA"):
        group.connect("pair", device=99)
    unplaced = ray.remote(resources={"unobtainable": 1})(type("Unplaced", (), {})).remote()
    with pytest.raises(GroupTimeoutError, match="pair") as late:
        group.connect("pair", [unplaced], timeout=1)
    assert late.value.ranks == [2]
    ray.kill(unplaced)
    outcome = caught(group.connect, "pair", [unplaced])
    assert type(outcome.error) is PeerLostError and outcome.error.ranks == [2]
    group.connect("pair", timeout=5)
    assert group.call("add_up", "pair") == group.call("add_up", "older") == [3, 3]
    group.disconnect()


@on_ray
def test_a_driver_that_never_disconnects_exits_promptly_and_its_actors_let_go(cluster):
    names = ActorGroup(cluster.pool[:2]).call(lambda _: ray.get_runtime_context().get_actor_name())
    command = [sys.executable, "-c", UNTIDY_JOB, cluster.address, *names]
    finished = float(subprocess.check_output(command, timeout=DEADLINE).splitlines()[-1])
    assert time.monotonic() - finished < 5  # a server would wait 10 s for its groups
    for actor in cluster.pool[:2]:
        assert (
            type(get(run(actor, lambda _: caught(get_communicator, "left open"))).error)
            is ValueError
        )


@on_ray
def test_bad_arguments_are_refused_and_break_nothing(cluster):
    group = ActorGroup(cluster.pool)
    group.connect("all")
    for kind, function, *arguments in [
        (ValueError, ActorGroup, []),
        (ValueError, ActorGroup, [group[0], group[0]]),
        (TypeError, ActorGroup, group[0]),
        (TypeError, ActorGroup, ["actor"]),
        (AttributeError, group.call, "no_such_method"),
        (TypeError, group.call, 7),
        (TypeError, group.call, "describe", 1, 2, 3),
        (ValueError, group.call_rank, 4, "describe"),
        (ValueError, group.connect, "twice", group[:1]),
        (ValueError, group.replace, 0),
        (ValueError, group.replace, 0, group[1]),
        (TypeError, pickle.dumps, group),
    ]:
        with pytest.raises(kind):
            function(*arguments)
    assert group.call("add_up", "all") == [10] * 4
    group.disconnect()


@on_ray
def test_a_call_succeeds_only_once_the_gpu_has_finished_its_work(cluster):
    def add_up(actor, stuck=False):
        comm = get_communicator("pair")
        actor.gpu.stuck = stuck and comm.rank == 0
        return comm.all_reduce(torch.ones(1))

    group = ActorGroup(cluster.pool[:2])
    with nccl_stand_in(group):
        group.connect("pair")
    assert [each.item() for each in group.call(add_up)] == [2, 2]
    unfinished = group[:1].submit(add_up, stuck=True)
    group.call_rank(1, add_up)
    group.call_rank(1, lambda actor: get_communicator("pair").abort("as good as dead"))
    assert "as good as dead" in unfinished.exception(DEADLINE).reason
    group.disconnect()
