"""/healthz and /metrics. The server's own thread answers, so an answer shows that it is running.

Nothing here names a group or a host, as the port asks for no token.
"""

from __future__ import annotations

import contextlib
import importlib
import select
from collections import Counter
from collections.abc import Iterator
from http import HTTPStatus
from typing import TYPE_CHECKING

import h11

from stateless_pg._core.failure import KINDS
from stateless_pg._group.server.coordinator import Coordinator
from stateless_pg._os import descriptors
from stateless_pg._os.address import Endpoint
from stateless_pg._os.listening import listen_at
from stateless_pg._os.sockets import AT_ONCE, Socket

if TYPE_CHECKING:
    from prometheus_client import Metric

#: Beyond these, the oldest is hung up on. So idle clients cannot keep a probe out.
_MOST_CLIENTS = 32
_LONGEST_REQUEST = 16384
_TEXT = "text/plain; charset=utf-8"
#: Every scraper reads this format, so nothing of a stranger's Accept header need be parsed.
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


class Monitoring:
    def __init__(self, endpoint: Endpoint) -> None:
        # It is too slow to import for every program, and for a server that has members to answer.
        importlib.import_module("prometheus_client.core")
        self._listener = listen_at([endpoint], "http_port")
        self.endpoint = self._listener.local
        self._poller = select.epoll()
        self._poller.register(self._listener, select.EPOLLIN)
        self._reserve = descriptors.Reserve()
        self._clients: dict[int, tuple[Socket, h11.Connection]] = {}

    def fileno(self) -> int:
        """Readable when `serve` has something to do."""
        return self._poller.fileno()

    def serve(self, coordinator: Coordinator, now: float) -> None:
        for descriptor, _ in self._poller.poll(0):
            if descriptor == self._listener.fileno():
                self._accept()
            elif descriptor in self._clients and self._converse(descriptor, coordinator, now):
                self._hang_up(descriptor)

    def close(self) -> None:
        self._poller.close()
        self._listener.close()
        self._reserve.release()
        while self._clients:
            self._clients.popitem()[1][0].close()

    def _accept(self) -> None:
        if len(self._clients) >= _MOST_CLIENTS:
            self._hang_up(next(iter(self._clients)))
        try:
            client = self._listener.take_connection()
        except OSError as error:
            if descriptors.ran_out(error) and not self._reserve.release() and self._clients:
                self._hang_up(next(iter(self._clients)))
            return
        self._clients[client.fileno()] = client, h11.Connection(h11.SERVER, _LONGEST_REQUEST)
        self._poller.register(client, select.EPOLLIN)

    def _hang_up(self, descriptor: int) -> None:
        self._poller.unregister(descriptor)
        self._clients.pop(descriptor)[0].close()
        self._reserve.refill()

    def _converse(self, descriptor: int, coordinator: Coordinator, now: float) -> bool:
        """Whether it is done with. An answer is small enough to go in one piece."""
        client, http = self._clients[descriptor]
        with contextlib.suppress(OSError, h11.ProtocolError):
            try:
                http.receive_data(client.recv(_LONGEST_REQUEST))
            except BlockingIOError:
                return False
            request = http.next_event()
            if isinstance(request, h11.Request):
                status, kind, body = _answer(request, coordinator, now)
                headers = {"Content-Type": kind, "Content-Length": str(len(body))}
                headers |= {"Allow": "GET, HEAD", "Connection": "close"}
                reply = h11.Response(
                    status_code=status, reason=status.phrase, headers=list(headers.items())
                )
                client.send(http.send(reply) + body * (request.method != b"HEAD"), AT_ONCE)
            return request is not h11.NEED_DATA
        return True


def _answer(
    request: h11.Request, coordinator: Coordinator, now: float
) -> tuple[HTTPStatus, str, bytes]:
    path = request.target.partition(b"?")[0].rstrip(b"/")
    if path not in (b"/healthz", b"/metrics"):
        return HTTPStatus.NOT_FOUND, _TEXT, b"there are /healthz and /metrics\n"
    if request.method not in (b"GET", b"HEAD"):
        return HTTPStatus.METHOD_NOT_ALLOWED, _TEXT, b"use GET\n"
    if path == b"/healthz":
        return HTTPStatus.OK, _TEXT, b"ok\n"
    from prometheus_client import generate_latest

    return HTTPStatus.OK, _METRICS, generate_latest(_Figures(coordinator, now))


class _Figures:
    def __init__(self, coordinator: Coordinator, now: float) -> None:
        self._shared = coordinator.shared
        self._groups = coordinator.status(now)

    def collect(self) -> Iterator[Metric]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        states = Counter(group["state"] for group in self._groups)
        groups = GaugeMetricFamily("stateless_pg_groups", "Groups, by state", labels=["state"])
        for state in ("forming", "live", "broken"):
            groups.add_metric([state], states[state])
        yield groups
        everyone = (member for group in self._groups for member in group["members"])
        members = [member for member in everyone if member["pid"] and not member["left"]]
        waits = [wait["seconds"] for member in members for wait in member["waiting"]]
        storage = self._shared.storage
        for name, text, value in (
            (
                "members",
                "Members that are connected, those who wait to join included",
                len(members),
            ),
            ("waits", "Calls that are waiting", len(waits)),
            (
                "longest_wait_seconds",
                "How long the oldest of them has waited",
                max(waits, default=0),
            ),
            ("store_bytes", "What the store holds", storage.used),
            ("store_limit_bytes", "What the store may hold", storage.limit),
        ):
            yield GaugeMetricFamily(f"stateless_pg_{name}", text, value)
        text = "Groups that broke or failed to form, by kind"
        failures = CounterMetricFamily("stateless_pg_failures", text, labels=["kind"])
        for kind in KINDS:
            failures.add_metric([kind], self._shared.failures[kind])
        yield failures
