"""Which addresses a server listens on, given the host that it was told."""

from __future__ import annotations

import errno
import logging
import os
import socket
import time
from collections.abc import Sequence

from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._os import sockets
from stateless_pg._os.address import Endpoint, format_address, resolve

_RETRY_SECONDS = 0.1
_EXPLAIN_AFTER_SECONDS = 3.0

_log = logging.getLogger("stateless_pg")


def look_up(host: str, port: int, deadline: Deadline) -> list[Endpoint]:
    """It keeps asking, as Kubernetes publishes a pod's name only once the pod is running."""
    explain_at: Deadline | None = Deadline(_EXPLAIN_AFTER_SECONDS)
    while True:
        try:
            return resolve(host, port, deadline)
        except ConnectionError as error:
            if deadline.remaining() <= _RETRY_SECONDS:
                text = f"{error}, and that was tried for {deadline.seconds:g} s"
                raise Failure(Cause("rendezvous", text)) from None
            if explain_at and explain_at.passed():
                explain_at = None
                _log.warning("%s; trying for %.0f s more", error, deadline.remaining())
        time.sleep(_RETRY_SECONDS)


def for_peers(host: str, port: int, deadline: Deadline) -> list[Endpoint]:
    """Where to listen for ranks that may be on other hosts, and that were given `host` too."""
    endpoints = look_up(host, port, deadline)
    own, name = socket.gethostname().lower(), host.lower()
    is_own_name = name.partition(".")[0] == own.partition(".")[0] != "localhost"
    if is_own_name and all(each.is_loopback for each in endpoints) and _has_network():
        raise only_local(host, endpoints[0])
    return endpoints


def only_local(host: str, endpoint: Endpoint) -> Failure:
    """Which of its other addresses the name stands for elsewhere, this host cannot know."""
    text = (
        f"{host!r} is {endpoint.ip} on this host, where other hosts cannot reach it; give this "
        "host's IP address in its place, or as bind_host. If every rank is on this host, give "
        "127.0.0.1"
    )
    return Failure(Cause("rendezvous", text))


def _has_network() -> bool:
    return any(name != "lo" for _, name in socket.if_nameindex())


class PortTaken(Failure):
    """Something else listens where a server was to."""


def listen(host: str, port: int, deadline: Deadline) -> sockets.Socket:
    return listen_at(for_peers(host, port, deadline), "port")


def listen_at(endpoints: Sequence[Endpoint], argument: str) -> sockets.Socket:
    try:
        return sockets.listen(endpoints)
    except OSError as error:
        if error.errno is None:  # a signal handler's
            raise
        advice = {
            errno.EADDRINUSE: f"; stop whatever holds it, or choose another {argument}",
            errno.EADDRNOTAVAIL: "; give an address of this host's or 0.0.0.0 (a rank's bind_host)",
        }.get(error.errno, "")
        where = format_address(endpoints[-1].ip, endpoints[-1].port)
        text = f"cannot listen on {where}: {os.strerror(error.errno)}{advice}"
        taken = error.errno == errno.EADDRINUSE and argument == "port"
        raise (PortTaken if taken else Failure)(Cause("rendezvous", text)) from None
