"""Counting GPUs and running near them, without initialising CUDA."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from dataclasses import dataclass

import torch

from stateless_pg import _gpus
from stateless_pg._comm import cuda

__all__ = ["Affinity", "cuda_device_count_stateless", "set_numa_affinity"]

_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")

_log = logging.getLogger("stateless_pg")


@dataclass(frozen=True)
class Affinity:
    """What `set_numa_affinity` did."""

    pinned: bool
    #: The GPU's CUDA index, if one was settled on.
    device: int | None
    #: Where the process may run now.
    cpus: frozenset[int]
    message: str


def cuda_device_count_stateless() -> int:
    """How many GPUs CUDA would find if it started now. With no driver, 0."""
    return len(_gpus.survey().visible)


def set_numa_affinity(device: int | str | torch.device | None = None) -> Affinity:
    """Pin this process's threads to those of its allowed CPUs that are nearest to a GPU.

    By default that is the current CUDA device, or before CUDA has started, the launcher's local
    rank, counted round the visible GPUs. Where it cannot pin, it logs a warning and changes
    nothing.
    """
    index, survey = _index_of(device), _gpus.survey()
    if not survey.visible:
        return _left_alone(None, survey.problem or "no GPU is visible")
    if index is None:
        index = _own_index() % len(survey.visible)
    if index >= len(survey.visible):
        return _left_alone(None, f"cuda:{index} is not among {len(survey.visible)} visible GPUs")
    if not survey.order_known:
        return _left_alone(index, "the GPUs differ in model; set CUDA_DEVICE_ORDER=PCI_BUS_ID")
    near, allowed = survey.visible[index].cpus, os.sched_getaffinity(0)
    if not near:
        return _left_alone(index, f"NVML does not say which CPUs are near cuda:{index}")
    if not (cpus := near & allowed):
        why = f"cuda:{index} is near CPUs {_ranges(near)}, but only {_ranges(allowed)} are allowed"
        return _left_alone(index, why)
    try:
        os.sched_setaffinity(0, cpus)
    except OSError as error:
        return _left_alone(index, f"the system refused: {error}")
    _pin_other_threads(cpus)
    message = f"pinned to CPUs {_ranges(cpus)}, near cuda:{index}"
    _log.info("%s", message)
    return Affinity(True, index, cpus, message)


def _index_of(device: object) -> int | None:
    if device is None:
        return None
    if isinstance(device, bool) or not isinstance(device, int | str | torch.device):
        raise TypeError(f"device must be a CUDA index, a string or a torch.device, not {device!r}")
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if not (match := re.fullmatch(r"cuda(?::([0-9]+))?", name)):
        raise ValueError(f"device must be a CUDA device, not {device!r}")
    return int(match[1]) if match[1] else None


def _own_index() -> int:
    if cuda.is_initialized():
        return cuda.current_index()
    values = (os.environ.get(name, "").strip() for name in _LOCAL_RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _pin_other_threads(cpus: frozenset[int]) -> None:
    """Affinity belongs to a thread, and torch may have started its own already."""
    with contextlib.suppress(FileNotFoundError):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError):  # it has ended
                os.sched_setaffinity(int(thread), cpus)


def _left_alone(index: int | None, why: str) -> Affinity:
    message = f"the CPU affinity was left alone: {why}"
    _log.warning("%s", message)
    return Affinity(False, index, frozenset(os.sched_getaffinity(0)), message)


def _ranges(cpus: set[int] | frozenset[int]) -> str:
    """'0-3,8'."""
    firsts = sorted(cpu for cpu in cpus if cpu - 1 not in cpus)
    lasts = sorted(cpu for cpu in cpus if cpu + 1 not in cpus)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
