"""What the driver runs in an actor to learn or set its place in the cluster."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stateless_pg import devices
from stateless_pg.integrations.ray import _node

_reservations: list[socket.socket] = []


class Location(NamedTuple):
    node: str
    #: As the node numbers them.
    gpus: list[str]
    #: As the actor's CUDA numbers it.
    gpu_index: int | None


def locate(actor: object) -> Location:
    return Location(_node.node_id(), _node.gpu_ids(), _node.gpu_index())


def sort_key(location: Location, addresses: Mapping[str, str]) -> tuple[Any, ...]:
    host = addresses[location.node]
    try:
        numeric = ipaddress.ip_address(host).packed
    except ValueError:
        numeric = b""
    return numeric, host, location.node, [(len(name), name) for name in location.gpus]


def reserve_port(actor: object) -> int:
    """A port that stays this actor's until it reserves another.

    The socket is bound but never listens, so it accepts nothing, and the system gives its port to
    nobody who asks for a free one. torch's store, which asks for it by number on every interface,
    can still listen there.
    """
    both = socket.has_dualstack_ipv6()
    held = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
    if both:
        held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    held.bind(("", 0))
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    while _reservations:
        _reservations.pop().close()
    _reservations.append(held)
    return int(held.getsockname()[1])


def torch_variables(locations: Sequence[Location], port: int) -> list[dict[str, str]]:
    """For each rank. Code passes `LOCAL_RANK` to `set_device`, so with a GPU it is that index."""
    master = _node.addresses()[locations[0].node]
    common = {"MASTER_ADDR": master, "MASTER_PORT": str(port), "WORLD_SIZE": str(len(locations))}
    on_node: Counter[str] = Counter()
    variables = []
    for rank, location in enumerate(locations):
        local = on_node[location.node] if location.gpu_index is None else location.gpu_index
        variables.append(common | {"RANK": str(rank), "LOCAL_RANK": str(local)})
        on_node[location.node] += 1
    return variables


def export(actor: object, variables: Mapping[str, str]) -> None:
    os.environ.update(variables)


def pin(actor: object) -> Any:
    index = _node.gpu_index()
    return None if index is None else devices.set_numa_affinity(index)
