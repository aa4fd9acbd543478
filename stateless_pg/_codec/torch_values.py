"""torch's dtypes, sizes and devices."""

from typing import Any

import torch

from .format import Node, Tag, Unreceivable, require

_DTYPES = {
    str(value).removeprefix("torch."): value
    for value in list(vars(torch).values())
    if type(value) is torch.dtype
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def dtype_name(dtype: torch.dtype) -> str:
    return _DTYPE_NAMES[dtype]


def split_dtype(dtype: torch.dtype) -> Node:
    return Tag.TORCH_DTYPE, dtype_name(dtype)


def build_dtype(name: Any) -> torch.dtype:
    require(type(name) is str, "a dtype's name must be a string")
    if name not in _DTYPES:
        raise Unreceivable(f"torch {torch.__version__} has no dtype {name[:40]!r}")
    return _DTYPES[name]


def split_size(size: torch.Size) -> Node:
    return Tag.TORCH_SIZE, *map(int, size)


def build_size(*sizes: Any) -> torch.Size:
    require(all(type(size) is int for size in sizes), "a torch.Size must hold integers")
    return torch.Size(sizes)


def split_device(device: torch.device) -> Node:
    return Tag.TORCH_DEVICE, str(device)


def build_device(name: Any) -> torch.device:
    # torch warns about "mkldnn", which no tensor can be on.
    require(type(name) is str and not name.startswith("mkldnn"), "a device's name is not valid")
    device = torch.device(name)
    require(str(device) == name, "a device's index is out of range")
    return device
