"""What Ray knows of this process: its node and its GPU.

Functions that take the actor first are run in it by the driver.
"""

from __future__ import annotations

import ipaddress
import os
import socket
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray
import torch

from stateless_pg import devices
from stateless_pg._comm import Device, cuda, parse_device
from stateless_pg.errors import RendezvousError

_reservations: list[socket.socket] = []


def require_ray() -> None:
    """Ray would otherwise start a cluster of its own, in which no peer would ever appear."""
    if not ray.is_initialized():
        raise RendezvousError("this process is not connected to Ray; call ray.init() first")


def node_id() -> str:
    return ray.get_runtime_context().get_node_id()


def session() -> tuple[str, str] | None:
    """Changes with each `ray.init`. Actor handles from an earlier one are of no use."""
    return (node_id(), ray.get_runtime_context().get_job_id()) if ray.is_initialized() else None


def addresses() -> dict[str, str]:
    """By node id. They come from the node table, so no socket is aimed anywhere to learn them."""
    table = ray.nodes()  # type: ignore[no-untyped-call,unused-ignore]
    return {node["NodeID"]: node["NodeManagerAddress"] for node in table}


def address() -> str:
    return addresses()[node_id()]


def gpu_ids() -> list[str]:
    """The GPUs that Ray gave this process, as its node numbers or names them, lowest first."""
    return sorted(map(str, ray.get_gpu_ids()), key=lambda name: (len(name), name))


def gpu_index() -> int | None:
    """The CUDA index of this process's GPU. Ray hides the others, unless told not to."""
    if not (own := gpu_ids()):
        return None
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        indices = [int(name) for name in own if name.isdecimal()]
    else:
        indices = [i for i, name in enumerate(setting.split(",")) if name.strip() in own]
    current = cuda.current_index() if cuda.is_initialized() else 0
    return current if current in indices or not indices else indices[0]


def choose_device(device: Device | None) -> torch.device:
    if device is None:
        index = gpu_index()
        device = "cpu" if index is None else index
    return parse_device(device)


class Location(NamedTuple):
    node: str
    #: As the node numbers them.
    gpus: list[str]
    #: As the actor's CUDA numbers it.
    gpu_index: int | None


def locate(actor: object) -> Location:
    return Location(node_id(), gpu_ids(), gpu_index())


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
    master = addresses()[locations[0].node]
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
    index = gpu_index()
    return None if index is None else devices.set_numa_affinity(index)
