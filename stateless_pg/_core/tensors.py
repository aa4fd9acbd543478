"""Which tensors can be used, where their elements lie, and how to copy any of them."""

from __future__ import annotations

import torch
from torch import Tensor

_INT_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def check(tensor: object, name: str, device: torch.device) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not a {type(tensor).__name__}")
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which holds no plain memory of its own; "
            "of a DTensor, pass full_tensor() for its whole value, which all of its ranks must "
            "call, or to_local() if you mean this rank's shard alone"
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(
            f"{name} is sparse, nested or quantized; make it a plain dense tensor, "
            "or send it with the group's broadcast_obj"
        )
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the communicator is on {device}")
    try:
        check_storage(tensor, name)
    except RuntimeError as error:
        raise TypeError(f"{name} has no memory of its own, as happens under vmap") from error
    return tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory, read from start to end, is its values in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def check_apart(output: Tensor, source: Tensor, in_place_at: int | None) -> None:
    """Plain tensors may overlap only in place: the smaller starting at that byte of the other.

    Any other tensor is used through a copy, so its overlap does no harm.
    """
    if not (is_plain(output) and is_plain(source) and output.numel() and source.numel()):
        return
    whole, part = (output, source) if output.nbytes >= source.nbytes else (source, output)
    offset = part.data_ptr() - whole.data_ptr()
    if offset != in_place_at and -part.nbytes < offset < whole.nbytes:
        allowed = "" if in_place_at is None else ", or exactly this rank's part of the other"
        raise ValueError(f"the output overlaps the input; each must be apart{allowed}")


def copy(target: Tensor, source: Tensor) -> None:
    """`copy_` for any dtype, view and autograd state. `source` may have another shape."""
    with torch.inference_mode():
        if source.shape != target.shape:
            source = source.view(target.shape)
        lazy = target.is_conj() or target.is_neg() or source.is_conj() or source.is_neg()
        if target.dtype == source.dtype and not lazy and target.itemsize in _INT_OF_SIZE:
            # torch has no strided copy for some dtypes, and may alter a NaN's bits in others.
            bits = _INT_OF_SIZE[target.itemsize]
            target, source = target.view(bits), source.view(bits)
        target.copy_(source)


def blank_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device)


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
