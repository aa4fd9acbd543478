"""The actors that the tests use, and short ways to run things in them."""

import asyncio
import contextlib
import threading
import time
from unittest import mock

import ray
import torch

from stateless_pg import StatelessError
from stateless_pg.integrations.ray import _server, get_communicator, register_backend
from tests.support import DEADLINE, cuda_stand_in

NODES = ["127.0.0.1", "127.0.0.2"]


class Plain:
    def __init__(self, label=None):
        self.label = label

    def describe(self, prefix="", *, suffix=""):
        return f"{prefix}{self.label}{suffix}"

    def publish(self):
        get_communicator("weights").broadcast(torch.tensor([7.0]), 0)

    def update(self):
        self.weights = torch.zeros(1)
        get_communicator("weights").broadcast(self.weights, 0)

    def add_up(self, name, failing=None):
        """The group's sum of rank + 1, unless this is the rank that is to fail."""
        comm = get_communicator(name)
        if comm.rank == failing:
            raise KeyError("lost my batch")
        return comm.all_reduce(torch.tensor([comm.rank + 1], device=comm.device)).item()

    def step(self, value, *, doom=None, fn=None):
        """The group's sum of `value`, or its error. With `doom`, it makes that file and raises."""
        if doom:
            doom.touch()
            time.sleep(0.2)  # for the peer to be waiting, and the next call to be queued
            raise KeyError("lost my batch")
        try:
            return get_communicator("pair").all_reduce(torch.tensor([value])).item()
        except StatelessError as error:
            return error


class Worker(Plain):
    def __init__(self):
        super().__init__("sync")
        register_backend()

    def scaled(self, factor):
        return torch.arange(1.0, 5.0) * factor

    def unless_none(self, tensor, token):
        """`tensor`, if `token` is a number. It raises for None, and gives a string back."""
        return token if isinstance(token, str) else tensor + 0 * token

    def listed(self, tensor):
        return tensor.tolist()

    # The names that docs/ray.md uses.
    backward, consume = scaled, listed

    def produce(self):
        return self.scaled(2)

    def data_parallel_rank(self):
        return NODES.index(ray.util.get_node_ip_address())


class AsyncWorker(Worker):
    async def describe(self, prefix="", *, suffix=""):
        return f"{prefix}async{suffix}"

    async def step(self, value, *, doom=None, fn=None):
        await asyncio.sleep(0)
        return super().step(value, doom=doom)

    async def usual_thread(self):
        return threading.get_ident()

    @ray.method(concurrency_group="spare")
    async def spare_thread(self):
        return threading.get_ident()

    async def aside(self, function, *args):
        return await asyncio.to_thread(function, self, *args)


def run(actor, function, *args, **kwargs):
    return actor.__ray_call__.remote(function, *args, **kwargs)


def get(refs):
    return ray.get(refs, timeout=DEADLINE)


def on_ranks(actors, function, *args):
    """`function(actor, rank, *args)` in each."""
    return get([run(actor, function, rank, *args) for rank, actor in enumerate(actors)])


def calls_made(comm):
    """Counts the tensor calls that reach `comm` from now on, and lets them through."""
    names = []

    def counted(name, method):
        def call(*args, **kwargs):
            names.append(name)
            return method(*args, **kwargs)

        return call

    for name in (
        "all_reduce",
        "all_gather",
        "reduce_scatter",
        "reduce",
        "broadcast",
        "send",
        "recv",
    ):
        setattr(comm, name, counted(name, getattr(comm, name)))
    return names


@contextlib.contextmanager
def nccl_stand_in(actors):
    """The actors' new communicators run the NCCL backend's code. Each gets its `actor.gpu`."""

    def begin(actor, rank):
        def communicator_owning(group, device):
            comm, actor.gpu = cuda_stand_in.connect(group, noted=False)
            comm._owns_group = True
            return comm

        actor.stand_in = mock.patch.object(_server, "communicator_owning", communicator_owning)
        actor.stand_in.start()

    on_ranks(actors, begin)
    yield
    on_ranks(actors, lambda actor, rank: actor.stand_in.stop())
