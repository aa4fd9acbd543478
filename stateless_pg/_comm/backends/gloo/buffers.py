"""Memory as tensors of bytes, which is what Gloo takes."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable

import torch
from torch import Tensor

ALIGNMENT = 64


class Scratch:
    """Named buffers that are kept from step to step, as fresh memory costs a fault a page."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Tensor] = {}

    def get(self, name: Hashable, size: int) -> Tensor:
        kept = self._kept.get(name)
        if kept is None or kept.numel() < size:
            kept = self._kept[name] = blank(size)
        return kept if kept.numel() == size else kept[:size]


def blank(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def as_bytes(plain: Tensor | None) -> Tensor:
    """The same memory, with no dtype and nothing of autograd's."""
    view = blank(0)
    if plain is not None:
        start = int(plain.storage_offset()) * plain.itemsize
        view.set_(plain.untyped_storage(), start, (plain.nbytes,), (1,))
    return view


def copy(target: Tensor, source: Tensor) -> None:
    """Not torch's, which would start a pool of threads for each of ours."""
    if target.data_ptr() != source.data_ptr():
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.numel())


def pieces(whole: Tensor, size: int) -> list[Tensor]:
    total = whole.numel()
    return [whole] if total <= size else [whole[at : at + size] for at in range(0, total, size)]


def shares(whole: Tensor, count: int) -> list[Tensor]:
    """Cut between elements of any type. The last shares may be short or empty."""
    size = -(-whole.numel() // (count * ALIGNMENT)) * ALIGNMENT
    return [whole[index * size : (index + 1) * size] for index in range(count)]
