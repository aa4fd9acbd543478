"""The hardware and the versions that a set of figures belongs to."""

from __future__ import annotations

import datetime
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from stateless_pg import NCCLLibrary
from stateless_pg._comm import cuda


def now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


def hardware(device: torch.device) -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "host": platform.node(),
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "gpu": cuda.gpu_name(device.index) if device.type == "cuda" else None,
    }


def versions(with_cuda: bool) -> dict[str, str]:
    found = {name: importlib.metadata.version(name) for name in ("stateless-pg", "numpy")}
    found |= {"python": platform.python_version(), "torch": str(torch.__version__)}
    if with_cuda:
        found |= {"cuda": str(torch.version.cuda), "nccl": NCCLLibrary().ncclGetVersion()}
    return found
