"""What Ray knows of this process: its node and its GPU."""

from __future__ import annotations

import os

import ray
import torch

from stateless_pg._comm import cuda
from stateless_pg._comm.startup import Device, parse_device
from stateless_pg.errors import RendezvousError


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
