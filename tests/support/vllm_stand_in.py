"""A small server with vLLM's weight routes, whose workers are threads, and which fails to order.

tests/peers checks the client against vLLM's own code. This one needs none of it.
"""

import base64
import functools
import math
import pickletools

import torch

from stateless_pg import PyNcclCommunicator
from stateless_pg.integrations.vllm import WeightClient
from tests.support import DEADLINE, eventually, holdings
from tests.support.engine_stand_in import Server, Workers
from tests.support.vllm_weights import fingerprints

INIT, SHUTDOWN = "/init_weight_transfer_engine", "/shutdown_weight_transfer_engine"
SERVER_INFO = "/server_info?config_format=json"
START, UPDATE, FINISH = "/start_weight_update", "/update_weights", "/finish_weight_update"


class SmallBuckets(WeightClient):
    push = functools.partialmethod(WeightClient.push, bucket_bytes=1 << 10)


def assert_holds_no_more_than(before):
    """Not "as much as": a thread that was joined just before can still have been counted."""
    eventually(lambda: all(count <= before[kind] for kind, count in holdings().items()))


class Engine(Workers):
    def __init__(self, workers, version, config=None, find_device=None):
        super().__init__(workers)
        self.version, self.config = version, config or {}
        self.device = find_device() if find_device else "cpu"
        self.comms, self.info, self.active, self.named = [], None, False, set()
        parallel = self.config.get("parallel_config", {})
        self.per_replica = workers // parallel.get("data_parallel_size_local", 1)
        self.first = self.per_replica * parallel.get("data_parallel_rank", 0)
        self.total = self.per_replica * parallel.get("data_parallel_size", 1)

    def handle(self, route, body):
        if route == "/is_paused":
            return {"is_paused": self.paused}
        if route.startswith(("/pause", "/resume")):
            self.paused = route != "/resume"
        if route == "/get_world_size":
            return {"world_size": self.total}
        if route == SERVER_INFO:
            return {"vllm_config": self.config}
        if route == "/version":
            return {"version": self.version}
        return self.transfer(route, body) or {}

    def transfer(self, route, body):
        if route == INIT:
            self.info = body["init_info"]
            self.comms = self.on_workers(self.join)
        elif route == SHUTDOWN:
            self.comms = []
        elif route == START:
            assert not self.active, "a weight update is already active"
            self.active, self.named = True, set()
        elif route == UPDATE:
            assert self.active and body["update_info"]["names"]
            self.active = False
            self.named.update(body["update_info"]["names"])
            self.on_workers(lambda worker: self.receive(worker, **body["update_info"]))
            self.active = True
        elif route == FINISH:
            assert self.active, "called without a matching start"
            self.active = False
            assert self.named >= self.required, "the update did not load every parameter"

    def join(self, worker):
        info = self.info
        if "nccl_unique_id_b64" in info:
            unique_id = base64.b64decode(info["nccl_unique_id_b64"], validate=True)
        else:
            unique_id = read_id(info["master_address"], info["master_port"], info["world_size"])
        assert info["rank_offset"] > 0, "the sender's rank must be below the offset"
        rank = info["rank_offset"] + self.first + worker
        return stock_rank(unique_id, rank, info["world_size"], self.device)

    def receive(self, worker, names, dtype_names, shapes):
        comm, dtypes = self.comms[worker], [getattr(torch, name) for name in dtype_names]
        specs = list(zip(shapes, dtypes, strict=True))
        if self.info["packed"]:
            pads, spans, end = self.version.startswith(("0.35.0", "0.36.0")), [], 0
            for shape, dtype in specs:
                size = math.prod(shape) * dtype.itemsize
                start = end + -end % 16 if pads else end
                spans.append(slice(start, start + size) if size or not pads else slice(0, 0))
                end = start + size if size else end
            assert end < self.info["packed_buffer_size_bytes"]
            packed = torch.empty(end, dtype=torch.uint8, device=self.device)
            if end or not pads:
                comm.broadcast(packed, 0)
            received = [packed[at].view(d).view(s) for at, (s, d) in zip(spans, specs, strict=True)]
        else:
            received = [
                torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in specs
            ]
            for tensor in received:
                comm.broadcast(tensor, 0)
        comm.synchronize()
        assert "unknown" not in names, "the model has no such parameter"
        self.loaded[worker] += fingerprints(zip(names, received, strict=True))


def read_id(host, port, world_size):
    store = torch.distributed.TCPStore(host, port, world_size, use_libuv=False)
    values = [value for _, value, _ in pickletools.genops(store.get("broadcast_from/0/0"))]
    return next(value for value in values if isinstance(value, bytes))


def stock_rank(unique_id, rank, world_size, device="cpu"):
    place = unique_id, rank, world_size
    comm = PyNcclCommunicator.from_unique_id_bytes(*place, device, timeout=DEADLINE)
    comm.all_reduce(torch.zeros(1, device=device))
    comm.synchronize()
    return comm


class StandIn(Server):
    def __init__(
        self, crowd, workers=2, version="0.35.0", *, config=None, find_device=None, **options
    ):
        make = functools.partial(Engine, workers, version, config, find_device)
        start_method = "spawn" if find_device else "fork"
        super().__init__(crowd, make, workers, start_method=start_method, **options)


def behind_a_balancer(first, count, of, kind="external"):
    """The `config` of a server that reaches `count` replicas."""
    places = {"data_parallel_rank": first, "data_parallel_size_local": count}
    return {
        "parallel_config": places | {"data_parallel_size": of, f"data_parallel_{kind}_lb": True}
    }


ONE = {"w": torch.arange(5.0)}


def client_of(url, **options):
    return SmallBuckets(url, "cpu", **{"timeout": DEADLINE} | options)
