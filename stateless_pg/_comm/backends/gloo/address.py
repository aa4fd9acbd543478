"""Which of its addresses a rank gives Gloo to listen on."""

from __future__ import annotations

import ipaddress
import socket

from stateless_pg._core.deadline import Deadline
from stateless_pg._group import Bootstrap
from stateless_pg._os import lifetime
from stateless_pg._os.address import resolve

_LOOPBACK = "127.0.0.1"
_ANY_PORT = 9


def choose(bootstrap: Bootstrap, deadline: Deadline) -> str:
    """The address by which this rank reaches the host where the ranks met.

    Without that, it is the address of this host's name, or loopback if all ranks are here.
    """
    met_at, place = bootstrap.rendezvous_host, lifetime.memory_domain()
    own = _toward(met_at or socket.gethostname(), deadline)
    everyone = bootstrap.all_gather_obj([own, place], deadline)
    if met_at is None and all(where == place for _, where in everyone):
        return _LOOPBACK
    if not _is_loopback(own):
        return own
    # This rank is on that very host, where loopback would shut the others out.
    outside = sorted((where == place, ip) for ip, where in everyone if not _is_loopback(ip))
    return _toward(outside[0][1], deadline) if outside else str(everyone[0][0])


def _toward(host: str, deadline: Deadline) -> str:
    try:
        ip = resolve(host, _ANY_PORT, deadline)[0].reachable().source().numeric_host()
    except OSError:
        return _LOOPBACK
    return ip.removeprefix("::ffff:") if "." in ip else ip


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback
