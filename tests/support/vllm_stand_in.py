"""A small server with vLLM's weight routes, whose workers are threads, and which fails to order.

tests/peers checks the client against vLLM's own code. This one needs none of it.
"""

import base64
import functools
import json
import math
import os
import pickletools
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch

from stateless_pg import PyNcclCommunicator
from stateless_pg.integrations.vllm import WeightClient
from tests.support import DEADLINE, HOST, await_parent, eventually, holdings, tell
from tests.support.vllm_weights import fingerprints

INIT, SHUTDOWN = "/init_weight_transfer_engine", "/shutdown_weight_transfer_engine"
START, UPDATE, FINISH = "/start_weight_update", "/update_weights", "/finish_weight_update"

_used_ports = set()


class SmallBuckets(WeightClient):
    push = functools.partialmethod(WeightClient.push, bucket_bytes=1 << 10)


def assert_holds_no_more_than(before):
    """Not "as much as": a thread that was joined just before can still have been counted."""
    eventually(lambda: all(count <= before[kind] for kind, count in holdings().items()))


class Engine:
    def __init__(self, workers, version, device):
        self.workers, self.version, self.device = workers, version, device
        self.comms, self.info, self.active = [], None, False
        self.loaded = [[] for _ in range(workers)]
        self.required, self.named = set(), set()
        self.paused = False

    def handle(self, route, body):
        if route == "/is_paused":
            return {"is_paused": self.paused}
        if route.startswith(("/pause", "/resume")):
            self.paused = route != "/resume"
        if route == "/get_world_size":
            return {"world_size": self.workers}
        if route == "/version":
            return {"version": self.version}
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
        return {}

    def on_workers(self, work):
        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(work, range(self.workers)))

    def join(self, worker):
        info = self.info
        if "nccl_unique_id_b64" in info:
            unique_id = base64.b64decode(info["nccl_unique_id_b64"], validate=True)
        else:
            unique_id = read_id(info["master_address"], info["master_port"], info["world_size"])
        return stock_rank(unique_id, info["rank_offset"] + worker, info["world_size"], self.device)

    def receive(self, worker, names, dtype_names, shapes):
        comm, dtypes = self.comms[worker], [getattr(torch, name) for name in dtype_names]
        specs = list(zip(shapes, dtypes, strict=True))
        if self.info["packed"]:
            pads, spans, end = self.version.startswith("0.35.0"), [], 0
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


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, raw = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, route = json.loads(raw or "null"), self.path.removeprefix(server.prefix)
        server.requests.append((route, body))
        fault = server.faults.pop(route, None)
        if not self.path.startswith(server.prefix):
            fault = 404, '{"detail": "Not Found"}'
        elif self.headers["Authorization"] != (server.key and f"Bearer {server.key}"):
            fault = 401, '{"error": "Unauthorized"}'
        if fault == "die":
            os._exit(1)
        if fault == "hang":
            threading.Event().wait()
        if fault == "hang up":
            return
        if isinstance(fault, bytes):
            self.wfile.write(fault)
            return
        try:
            status, text = fault or (200, json.dumps(server.engine.handle(route, body)))
        except Exception as error:
            status, text = 500, json.dumps({"error": {"message": str(error)}})
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST

    def log_message(self, *args):
        """Keep the tests' output clean."""


def _serve(listener, workers, version, prefix, key, certificate, late, find_device):
    if late:
        await_parent()
    listener.listen()
    server = ThreadingHTTPServer(None, Handler, bind_and_activate=False)
    server.socket = listener
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate)
        server.socket = context.wrap_socket(listener, server_side=True)
    server.engine = Engine(workers, version, find_device() if find_device else "cpu")
    server.prefix, server.key = prefix, key
    server.requests, server.faults = [], {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while True:
        match await_parent():
            case "requests":
                requests, server.requests = server.requests, []
                tell(requests)
            case "pause":
                tell(server.engine.handle("/pause", None))
            case "loaded":
                loaded = server.engine.loaded
                server.engine.loaded = [[] for _ in range(workers)]
                tell(loaded)
            case set(names):
                tell(server.engine.required.update(names))
            case faults:
                tell(server.faults.update(faults))


def _new_socket(family, machine):
    """A socket stays in the network namespace of the thread that made it."""
    with ThreadPoolExecutor(1, initializer=machine and machine._namespace.enter) as pool:
        return pool.submit(socket.socket, family).result()


def _bound(host, port, machine):
    """The process remembers its pushes by URL, so no test may get an earlier one's by chance."""
    while True:
        listener = _new_socket(socket.AF_INET6 if ":" in host else socket.AF_INET, machine)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
        if port or listener.getsockname()[1] not in _used_ports:
            _used_ports.add(listener.getsockname()[1])
            return listener
        listener.close()


class StandIn:
    """A `late` one refuses connections until `process.resume()`.

    `machine` is a host of namespaces.py to listen on.
    """

    def __init__(
        self,
        crowd,
        workers=2,
        version="0.35.0",
        *,
        host=HOST,
        port=0,
        prefix="",
        key=None,
        certificate=None,
        late=False,
        faults=None,
        find_device=None,
        machine=None,
    ):
        host = machine.ip if machine else host
        with _bound(host, port, machine) as listener:
            self.port, self.workers = listener.getsockname()[1], workers
            given = listener, workers, version, prefix, key, certificate, late, find_device
            start_method = "spawn" if find_device else "fork"
            self.process = crowd.start(_serve, *given, start_method=start_method)
        self.url = f"http://{host}:{self.port}"
        if not late:
            self.fail(faults or {})

    def fail(self, faults):
        """Once for each route: 'die', 'hang', 'hang up', raw bytes, or (status, text)."""
        self._ask(faults)

    def pause(self):
        self._ask("pause")

    def require(self, names):
        """As vLLM 0.35 does, refuse to finish an update that lacks one, but end it."""
        self._ask(set(names))

    def requests(self):
        """(route, body) since the last look."""
        return self._ask("requests")

    def routes(self):
        return [route for route, _ in self.requests()]

    def loaded(self):
        """Each worker's fingerprints since the last look."""
        return self._ask("loaded")

    def assert_loaded(self, weights):
        assert self.loaded() == [fingerprints(weights.items())] * self.workers

    def _ask(self, what):
        self.process.resume(what)
        return self.process.hear()


ONE = {"w": torch.arange(5.0)}


def client_of(url, **options):
    return SmallBuckets(url, "cpu", **{"timeout": DEADLINE} | options)
