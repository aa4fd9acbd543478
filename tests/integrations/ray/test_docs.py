"""The blocks of docs/ray.md, as written. test_placement.py runs the one that replaces an actor."""

import inspect
import operator
import re

import pytest
import ray
import ray.dag
import ray.experimental.collective
import torch

import stateless_pg.integrations.ray as module
from tests.docs import pages
from tests.integrations.ray.actors import Plain, on_ranks
from tests.integrations.ray.harness import on_ray

SIGNATURES = [pages.block("ray.md", text) for text in ("max_retries=100", 'strategy="PACK"')]
BY_NAME = pages.block("ray.md", "class Worker")
ACTOR_GROUP = pages.block("ray.md", "existing_actors")
COLLECTIVE = pages.block("ray.md", "init_collective_group")
TRANSPORT = pages.block("ray.md", "sender.produce")
GRAPH = pages.block("ray.md", "InputNode()")


def run(code, **names):
    return pages.run(code, ray=ray, **{n: getattr(module, n) for n in module.__all__}, **names)


def shape(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("code", SIGNATURES, ids=["meeting", "ActorGroup"])
def test_the_signatures_are_the_real_ones(code):
    calls = re.findall(r"^([\w.]+)\((.*?)\)$", code, re.MULTILINE | re.DOTALL)
    assert len(calls) == 2
    for name, parameters in calls:
        shown = run(f"def shown({parameters}): ...")["shown"]
        assert shape(shown) == shape(operator.attrgetter(name)(module))


@on_ray
def test_the_blocks_for_actors(cluster):
    def work(actor, rank):
        run(BY_NAME)["Worker"].__ray_actor_class__.connect(actor, rank, 2)
        with actor.comm as comm:
            tensor = comm.all_reduce(torch.tensor([rank + 1]))
        run(COLLECTIVE, rank=rank, world_size=2, tensor=tensor)
        ray.util.collective.destroy_collective_group()
        return tensor.item()

    assert on_ranks(cluster.pool[:2], work) == [6, 6]


@pytest.mark.long
@on_ray
def test_the_blocks_for_the_driver(cluster):
    engines = run(ACTOR_GROUP, Trainer=Plain, existing_actors=cluster.pool)["engines"]
    assert engines.call(lambda actor: actor.weights.item()) == [7] * 4
    sender, receiver = actors = cluster.pool[:2]
    assert run(TRANSPORT, sender=sender, receiver=receiver)["result"] == [2, 4, 6, 8]
    ray.experimental.collective.destroy_all_collective_groups()
    nodes = {"InputNode": ray.dag.InputNode, "MultiOutputNode": ray.dag.MultiOutputNode}
    results = run(GRAPH, actors=actors, **nodes)["results"]
    assert [each.tolist() for each in results] == [[6, 12, 18, 24]] * 2
