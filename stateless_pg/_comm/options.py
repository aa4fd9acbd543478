"""What a caller asks of a communicator, checked."""

from __future__ import annotations

import os
from dataclasses import dataclass

import torch

from stateless_pg._comm import cuda

Device = int | str | torch.device
LibraryPath = str | os.PathLike[str] | None
_BACKENDS = {"cpu": ("shm", "gloo"), "cuda": ("nccl",)}


def parse_device(device: Device) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, int | str | torch.device):
        raise TypeError(f"device must be a CUDA index, a string or a torch.device, not {device!r}")
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in _BACKENDS:
        raise ValueError(f"device must be 'cpu' or a CUDA device, not {device!r}")
    if parsed.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", cuda.current_index()) if parsed.index is None else parsed


@dataclass
class Options:
    device: torch.device
    library_path: LibraryPath
    seconds: float
    backend: str | None = None
    check: bool = False

    def __post_init__(self) -> None:
        allowed = _BACKENDS[self.device.type]
        if self.backend is not None and self.backend not in allowed:
            names = " or ".join(map(repr, allowed))
            raise ValueError(f"on {self.device}, backend must be {names}, not {self.backend!r}")
        if self.library_path is not None:
            self.library_path = os.fspath(self.library_path)
