"""Small aids for tests."""

from __future__ import annotations

import errno
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from stateless_pg._comm import cuda

_F = TypeVar("_F", bound=Callable[..., object])

#: Clear of Ray's workers, torch's defaults and Kubernetes' node ports.
_QUIET_PORTS = [range(20000, 29000), range(61000, 65536)]
_ENOUGH_PORTS = 2000


def get_open_port(host: str = "127.0.0.1") -> int:
    """A port on `host` that any socket can bind, and that nobody else is given for a minute.

    The kernel does not hand it out, as it lies outside the ephemeral range. No other call does,
    in any process, as each port has a companion that this one leaves in TIME_WAIT.
    """
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    with socket.socket(family) as probe:
        probe.bind(address)  # raises unless the address is this host's
    ports = _candidates()
    count = len(ports) // 2
    start = secrets.randbelow(count)  # not `random`, which tests seed alike on every rank
    for step in range(count):
        index = (start + step) % count
        if _claim(ports[index], companion=ports[count + index]):
            return ports[index]
    raise OSError(errno.EADDRINUSE, f"all {count} ports are in use or were given out this minute")


def _candidates() -> list[int]:
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    for spans in (_QUIET_PORTS, [range(1024, 65536)]):
        ports = [port for span in spans for port in span if not low <= port <= high]
        if len(ports) >= _ENOUGH_PORTS:
            return ports
    return [port for span in _QUIET_PORTS for port in span]


def _claim(port: int, companion: int) -> bool:
    """Binding the companion is the lock, so a probe never disturbs the port's rightful owner."""
    with socket.socket() as listener, socket.socket() as client:
        try:
            listener.bind(("127.0.0.1", companion))
            with _wildcard_socket() as probe:
                probe.bind(("", port))
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
            return False
        listener.listen()
        client.connect(listener.getsockname())
        listener.accept()[0].close()  # the side that closes first is the one that lingers
    return True


def _wildcard_socket() -> socket.socket:
    """One that clashes with a socket on any address, of either family."""
    if not socket.has_dualstack_ipv6():
        return socket.socket()
    both = socket.socket(socket.AF_INET6)
    both.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return both


def multi_gpu_test(num_gpus: int) -> Callable[[_F], _F]:
    """A pytest decorator that skips the test with fewer GPUs. It does not initialise CUDA."""
    import pytest

    visible = cuda.visible_gpus()
    reason = f"needs {num_gpus} GPU{'s' * (num_gpus != 1)}, and {visible} are visible"
    return pytest.mark.skipif(visible < num_gpus, reason=reason)
