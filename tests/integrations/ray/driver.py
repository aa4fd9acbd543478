"""The process in which the tests run: a two-node Ray, a pool of actors, and a check for leaks."""

import functools
import importlib
import os
import queue
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import ray
from ray.cluster_utils import Cluster as RayCluster
from ray.util import placement_group_table

from stateless_pg._os import lifetime
from stateless_pg.integrations.ray import register_backend
from tests.integrations.ray.actors import NODES, AsyncWorker, Worker, get, run
from tests.support import eventually


def _open_here(actor=None):
    """The package's groups, communicators, servers and threads in this process."""
    threads = [each.name for each in threading.enumerate() if each.name.startswith("stateless")]
    return [type(each).__name__ for each in lifetime.tracked()] + threads


def _living_actors():
    """But for the one that Ray gives a compiled graph, which waits for the garbage collector."""
    return {
        key: row["ActorClassName"]
        for key, row in ray._private.state.actors().items()
        if row["State"] != "DEAD" and "DAGDriverProxyActor" not in row["ActorClassName"]
    }


class Cluster:
    """Each node claims to have two GPUs, unless `gpus` gives one node that many real ones."""

    def __init__(self, gpus=None):
        if not gpus:
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        self._ray = RayCluster()
        for number, address in enumerate(NODES[: 1 if gpus else 2]):
            self._ray.add_node(
                node_ip_address=address,
                num_cpus=3,
                num_gpus=gpus or 2,
                resources={f"node{number}": 100},
                include_dashboard=False,
            )
        self.address = self._ray.address
        ray.init(self.address, namespace="tests", _node_ip_address=NODES[0])
        register_backend()
        self._pool = []

    @functools.cached_property
    def pool(self):
        """Two plain actors, a threaded one and an async one, on nodes 0, 1, 0 and 1."""
        kinds = [(Worker, {}), (Worker, {}), (Worker, {"max_concurrency": 4}), (AsyncWorker, {})]
        for number, (kind, options) in enumerate(kinds):
            groups = {"concurrency_groups": {"spare": 1}} if kind is AsyncWorker else {}
            remote = ray.remote(enable_tensor_transport=number < 2, **groups)(kind)
            where = {"num_cpus": 0, "resources": {f"node{number % 2}": 1}}
            self._pool.append(remote.options(name=f"pool{number}", **where, **options).remote())
        get([actor.__ray_ready__.remote() for actor in self._pool])
        return self._pool

    def leftovers(self):
        actors = _living_actors()
        for actor in self._pool:
            assert actors.pop(actor._actor_id.hex(), None), "an actor of the pool has died"
        held = [_open_here(), *get([run(actor, _open_here) for actor in self._pool])]
        placed = [row for row in placement_group_table().values() if row["state"] != "REMOVED"]
        named = ray.util.list_named_actors(all_namespaces=True)
        names = [each for each in named if not each["name"].startswith("pool")]
        return [*actors.values(), *placed, *names, *(each for each in held if each)]


def _run_test(cluster, module, name, parameters):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(cluster, **parameters)
        try:
            eventually(lambda: not cluster.leftovers())
        except AssertionError:
            return f"the test passed, but left behind {cluster.leftovers()}"
    except BaseException as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        values = [
            f"{key} = {value!r:.600}"
            for frame in frames
            if frame.f_code.co_name == name
            for key, value in frame.f_locals.items()
        ]
        return "\n".join([traceback.format_exc(), *values])
    return None


def _listen(pipe, tests):
    try:
        while True:
            tests.put(pipe.recv())
    finally:
        os._exit(0)  # also in the middle of a test, if pytest has given up on it or died


def main():
    *gpus, descriptor = map(int, sys.argv[1:])
    routes = subprocess.check_output(["ip", "route"], text=True).splitlines()
    assert all(" dev lo" in route for route in routes), "Ray must start in a sealed namespace"
    os.set_inheritable(descriptor, False)
    pipe, tests = Connection(descriptor), queue.SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, tests), daemon=True).start()
    cluster = Cluster(*gpus)
    while True:
        pipe.send(_run_test(cluster, *tests.get()))


if __name__ == "__main__":
    main()
