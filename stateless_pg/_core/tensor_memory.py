"""Where a strided tensor's elements lie."""

from __future__ import annotations

import torch
from torch import Tensor


def span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def check_storage(tensor: Tensor, name: str) -> None:
    """torch lets a storage be resized beneath its tensors, and checks nothing when it copies."""
    storage, needed = tensor.untyped_storage(), span(tensor)
    held = storage.nbytes() if storage.data_ptr() else 0
    if needed and tensor.storage_offset() * tensor.itemsize + needed > held:
        fate = f"shrunk to {held} bytes" if held else "freed"
        raise ValueError(f"{name} has {tensor.numel()} elements, but its storage has been {fate}")


def check_writable(tensor: Tensor, name: str) -> None:
    if shares_elements(tensor):
        raise ValueError(
            f"several elements of {name} share one address, as after expand(), "
            "so it cannot hold a result; clone() it"
        )


def shares_elements(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    steps = sorted((st, n) for st, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    reach, nested = 0, True
    for stride, size in steps:
        nested = nested and stride > reach
        reach += stride * (size - 1)
    if nested or reach < tensor.numel() - 1:
        return not nested
    # Dimensions that interleave, as only as_strided and unfold make them: count the addresses.
    offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
    for stride, size in steps:
        offsets = (offsets[:, None] + torch.arange(size, device="cpu") * stride).flatten()
    return bool(offsets.unique().numel() < tensor.numel())
