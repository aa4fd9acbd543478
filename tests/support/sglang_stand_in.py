"""A small server with SGLang's weight routes. tests/peers checks against SGLang's own code."""

import functools
import json
import math
from datetime import timedelta

import torch
from torch.distributed import PrefixStore, ProcessGroupGloo, TCPStore

from stateless_pg import PyNcclCommunicator
from stateless_pg.integrations.sglang import WeightClient
from tests.support import DEADLINE
from tests.support.engine_stand_in import Server, Workers
from tests.support.vllm_weights import fingerprints

INIT, DESTROY = "/init_weights_update_group", "/destroy_weights_update_group"
BEGIN, UPDATE, END = (
    "/begin_weight_update",
    "/update_weights_from_distributed",
    "/end_weight_update",
)
PAUSE, RESUME = "/pause_generation", "/continue_generation"
FLUSH, VERSION = "/flush_cache", "/update_weight_version"


class Engine(Workers):
    def __init__(self, workers, info):
        super().__init__(workers)
        self.info, self.groups, self.open = {"tp_size": workers} | info, {}, False

    def handle(self, route, body):
        if route == "/server_info":
            return self.info
        if route == "/ready":
            return 503 if self.paused else 200, ""
        if route == FLUSH:
            return 200, "Done.\n"
        try:
            self.change(route, body)
        except Exception as error:
            return 400, json.dumps({"success": False, "message": str(error)})
        return {"success": True}

    def change(self, route, body):
        assert isinstance(body, dict), "a body is required"
        if route in (PAUSE, RESUME):
            self.paused = route == PAUSE
        elif route == INIT:
            assert body["group_name"] not in self.groups, "the name is taken"
            self.groups[body["group_name"]] = self.on_workers(lambda w: join(w, **body))
        elif route == DESTROY:
            assert self.groups.pop(body["group_name"], None), "the group does not exist"
        elif route in (BEGIN, END):
            assert self.open == (route == END), (
                f"a session is {'already' if self.open else 'not'} open"
            )
            self.open = route == BEGIN
        elif route == UPDATE:
            assert self.open and body["load_format"] == "flattened_bucket"
            self.on_workers(lambda worker: self.receive(worker, **body))

    def receive(self, worker, names, dtypes, shapes, group_name, **options):
        specs = [(getattr(torch, d), shape) for d, shape in zip(dtypes, shapes, strict=True)]
        sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in specs]
        flat = torch.empty(sum(sizes), dtype=torch.uint8)
        self.groups[group_name][worker](flat)
        assert "unknown" not in names, "the model has no such parameter"
        tensors = [
            raw.view(d).view(s) for raw, (d, s) in zip(flat.split(sizes), specs, strict=True)
        ]
        self.loaded[worker] += fingerprints(zip(names, tensors, strict=True))


def join(worker, master_address, master_port, rank_offset, world_size, group_name, backend):
    """Returns what receives a broadcast."""
    rank, timeout = rank_offset + worker, timedelta(seconds=DEADLINE)
    store = TCPStore(master_address, master_port, world_size, timeout=timeout)
    store = PrefixStore(f"{group_name}/", PrefixStore(group_name, store))
    if backend == "gloo":
        options = ProcessGroupGloo._Options()
        options._devices, options._timeout = (
            [ProcessGroupGloo.create_device(master_address)],
            timeout,
        )
        gloo = ProcessGroupGloo(PrefixStore("cpu/", store), rank, world_size, options)
        return lambda flat: gloo.broadcast(flat, 0).wait()

    @functools.cache
    def comm():
        unique_id = PrefixStore("cuda/", store).get("0")
        place = unique_id, rank, world_size, "cpu"
        return PyNcclCommunicator.from_unique_id_bytes(*place, timeout=DEADLINE)

    return lambda flat: comm().broadcast(flat, 0)


class StandIn(Server):
    def __init__(self, crowd, workers=2, info=None, **options):
        super().__init__(crowd, functools.partial(Engine, workers, info or {}), workers, **options)


class SmallBuckets(WeightClient):
    push = functools.partialmethod(WeightClient.push, bucket_bytes=1 << 10)


def client_of(url, **options):
    return SmallBuckets(url, "cpu", **{"timeout": DEADLINE} | options)
