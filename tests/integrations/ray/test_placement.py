"""Actors that `ActorGroup` creates, replaces and terminates."""

import os
import signal

import pytest
import ray
from ray.util import placement_group_table

from stateless_pg import ClosedError, GroupTimeoutError, NcclError, PeerLostError, _gpus
from stateless_pg.devices import cuda_device_count_stateless
from stateless_pg.integrations.ray import ActorGroup, create_nccl_communicator_in_ray
from stateless_pg.integrations.ray._node import choose_device
from tests.docs import pages
from tests.integrations.ray.actors import Plain, get
from tests.integrations.ray.harness import on_ray
from tests.support import caught

REBUILD = pages.block("ray.md", "engines.replace(")


def placement_groups():
    return [row for row in placement_group_table().values() if row["state"] != "REMOVED"]


def stand_in_for_nvml(actor):
    """Four GPUs: the even ones are near the first allowed CPU, and the odd ones near the last."""
    from tests.support.nvml import ALLOWED, Card, Nvml

    _gpus.pynvml = Nvml([Card(f"GPU-{i}", [ALLOWED[-(i % 2)]]) for i in range(4)])


def count_with(actor, setting):
    before, os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"], setting
    try:
        return cuda_device_count_stateless(), str(choose_device(None))
    finally:
        os.environ["CUDA_VISIBLE_DEVICES"] = before


@on_ray
def test_a_killed_actor_is_reported_replaced_and_rejoined(cluster):
    class Replica(Plain):
        async def add_up(self, name, failing=None):
            if failing:
                os.kill(os.getpid(), signal.SIGKILL)
            return Plain.add_up(self, name)

    trainer = ActorGroup(cluster.pool[:2])
    with ActorGroup.create(Replica, 1, ["replica"]) as replica:
        view, first = replica.ordered(), replica[0]
        trainer.connect("weights", replica)
        trainer.connect("own")
        everyone = trainer + replica
        outcome = caught(everyone.call, "add_up", "weights", 2)
        assert type(outcome.error) is PeerLostError and outcome.error.ranks == [2]
        assert outcome.seconds < 3
        heard = trainer.submit(lambda actor: caught(actor.add_up, "weights").error).result(5)
        assert [(type(error), error.ranks) for error in heard] == [(PeerLostError, [2])] * 2

        pages.run(REBUILD, engines=replica, trainer=trainer, replicas=[replica])
        assert view[0] == replica[0] != first and view.call("describe") == ["replica"]
        assert everyone.call("add_up", "weights") == [6] * 3
        assert len(placement_groups()) == 1
        last = replica[0]
    assert not placement_groups()
    with pytest.raises(ray.exceptions.ActorDiedError):
        get(last.describe.remote())
    with pytest.raises(ClosedError, match="terminated"):
        view.call("describe")
    view.terminate()
    trainer.disconnect("own")


@on_ray
def test_a_wrapped_actor_gives_way_to_the_replacement_that_is_passed(cluster):
    old = ray.remote(num_cpus=0)(type("Old", (), {})).remote()
    group = ActorGroup([cluster.pool[0], old])
    group.replace(1, cluster.pool[1])
    assert list(group) == cluster.pool[:2]
    with pytest.raises(ray.exceptions.ActorDiedError):
        get(old.__ray_ready__.remote())


@on_ray
def test_actors_with_gpus_are_ordered_counted_and_pinned_by_them(cluster):
    def where(actor):
        return ray.util.get_node_ip_address(), int(ray.get_gpu_ids()[0])

    declared = ray.remote(num_gpus=1, concurrency_groups={"spare": 1})(Plain)
    with ActorGroup.create(declared, 3, strategy="SPREAD") as created:
        places = sorted(created.call(where))
        assert len({node for node, _ in places}) == 2 and len(set(places)) == 3
        group = created[::-1].ordered()
        assert group.call(where) == places == created.ordered().call(where)
        assert created.ordered(reverse=True).call(where) == places[::-1]

        group.set_torch_env()
        assert group.call(lambda actor: os.environ["LOCAL_RANK"]) == ["0"] * 3
        group.call(stand_in_for_nvml)
        assert group.call(lambda actor: cuda_device_count_stateless()) == [1] * 3
        assert group.call(count_with, "3,2,1,0") == [(4, f"cuda:{3 - gpu}") for _, gpu in places]
        assert [group.call_rank(0, count_with, each)[0] for each in ("", "0,1", "2,9")] == [0, 2, 1]

        allowed = sorted(os.sched_getaffinity(0))
        assert all(report.pinned for report in group.set_numa_affinity())
        pinned = group.call(lambda actor: os.sched_getaffinity(0))
        assert pinned == [{allowed[-gpu]} for _, gpu in places]

        def default_device(actor):
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that a real GPU is not found either
            return caught(create_nccl_communicator_in_ray, 0, 1, "on a GPU").error

        error = group.call_rank(0, default_device)
        assert type(error) is NcclError and "cuda" in str(error).lower()
        ActorGroup(group[:1]).terminate()
        with pytest.raises(ClosedError):
            group.call("describe")
        assert len(placement_groups()) == 1 and len(group[1:].call("describe")) == 2


@on_ray
def test_a_placement_group_with_no_room_is_an_error_and_is_removed(cluster):
    outcome = caught(ActorGroup.create, Plain, 2, num_gpus=3, timeout=0.5)
    assert type(outcome.error) is GroupTimeoutError and outcome.seconds < 3
    assert "'GPU': 3" in str(outcome.error) and not placement_groups()
    with pytest.raises(ValueError, match="need nothing"):
        ActorGroup.create(Plain, 2, num_cpus=0)
    with pytest.raises(ValueError, match="num_gpu"):
        ActorGroup.create(Plain, 2, num_gpu=1)


@on_ray
def test_a_constructors_error_is_shown_and_leaves_nothing(cluster):
    class Broken:
        def __init__(self, model):
            raise ValueError(f"no model {model}")

    with pytest.raises(PeerLostError, match="no model huge"):
        ActorGroup.create(Broken, 2, kwargs={"model": "huge"})
    assert not placement_groups()
