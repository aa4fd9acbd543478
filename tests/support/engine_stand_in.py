"""An engine's HTTP server in a process of its own, which fails to order."""

import json
import os
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import HOST, await_parent, tell
from tests.support.vllm_weights import fingerprints

_used_ports = set()


class Workers:
    """They are threads. `handle` gives a route's JSON, or its status and its text."""

    def __init__(self, workers):
        self.workers, self.paused = workers, False
        self.loaded = [[] for _ in range(workers)]
        self.required = set()

    def on_workers(self, work):
        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(work, range(self.workers)))


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, raw = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, route = json.loads(raw or "null"), self.path.removeprefix(server.prefix)
        server.requests.append((route, body))
        fault = server.faults.pop(route, None)
        key = server.key[self.command] if isinstance(server.key, dict) else server.key
        if not self.path.startswith(server.prefix):
            fault = 404, '{"detail": "Not Found"}'
        elif self.headers["Authorization"] != (key and f"Bearer {key}"):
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
            answer = fault or server.engine.handle(route, body)
            status, text = answer if isinstance(answer, tuple) else (200, json.dumps(answer))
        except Exception as error:
            status, text = 500, json.dumps({"error": {"message": str(error)}})
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_POST

    def log_message(self, *args):
        """Keep the tests' output clean."""


def _serve(listener, make_engine, prefix, key, certificate, late):
    if late:
        await_parent()
    listener.listen()
    server = ThreadingHTTPServer(None, Handler, bind_and_activate=False)
    server.socket = listener
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate)
        server.socket = context.wrap_socket(listener, server_side=True)
    server.engine = make_engine()
    server.prefix, server.key = prefix, key
    server.requests, server.faults = [], {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while True:
        match await_parent():
            case "requests":
                requests, server.requests = server.requests, []
                tell(requests)
            case "pause":
                server.engine.paused = True
                tell()
            case "loaded":
                loaded = server.engine.loaded
                server.engine.loaded = [[] for _ in loaded]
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


class Server:
    """A `late` one refuses connections until `process.resume()`.

    `machine` is a host of namespaces.py to listen on. `key` may be one for each method.
    """

    def __init__(
        self,
        crowd,
        make_engine,
        workers,
        *,
        host=HOST,
        port=0,
        prefix="",
        key=None,
        certificate=None,
        late=False,
        faults=None,
        start_method="fork",
        machine=None,
    ):
        host = machine.ip if machine else host
        with _bound(host, port, machine) as listener:
            self.port, self.workers = listener.getsockname()[1], workers
            given = listener, make_engine, prefix, key, certificate, late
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
