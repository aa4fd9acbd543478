"""How each step's data moves, once the ranks have agreed on the step.

Every element is reduced from all its inputs at once and in rank order, as the host library does it,
so the results have the same bits as on shared memory.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from stateless_pg._comm.backends.gloo.channel import Channel
from stateless_pg._comm.plan.steps import Step

#: What a rank takes in before it asks for more. It bounds scratch memory, and the time to stop.
ROUND_BYTES = 8 << 20
#: While a rank sends no more than this in all, one round of whole tensors beats two of shares.
DIRECT_BYTES = 256 << 10
_ALIGNMENT = 64


class Algorithms:
    def __init__(self, channel: Channel, rank: int, size: int, reduce: Callable[..., int]) -> None:
        self._channel = channel
        self._rank = rank
        self._size = size
        self._reduce = reduce
        self._others = [(rank + turn) % size for turn in range(1, size)]
        self._piece = max(ROUND_BYTES // size // _ALIGNMENT, 1) * _ALIGNMENT

    def run(self, step: Step) -> None:
        if step.numel:
            getattr(self, f"_{step.name}_step")(step, as_bytes(step.source), as_bytes(step.target))

    def _send_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        self._channel.post([(step.peer, part) for part in source.split(ROUND_BYTES)], [])

    def _recv_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        for part in target.split(ROUND_BYTES):
            self._channel.swap([], [(step.peer, part)])

    def _broadcast_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        """The root sends a large tensor only once: a share to each rank, which passes it on."""
        root, swap = step.peer, self._channel.swap
        takers = [rank for rank in range(self._size) if rank != root]
        direct = len(takers) < 2 or len(target) * len(takers) <= DIRECT_BYTES
        if self._rank == root:
            copy(target, source)
        for whole in target.split(ROUND_BYTES):
            parts = [whole] * len(takers) if direct else _shares(whole, len(takers))
            shares = dict(zip(takers, parts, strict=True))
            if self._rank == root:
                swap(shares.items(), [])
                continue
            own = shares.pop(self._rank)
            swap([], [(root, own)])
            if not direct:
                swap([(peer, own) for peer in shares], shares.items())

    def _all_gather_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        rows = target.view(self._size, -1)
        for piece in self._pieces(len(source)):
            self._spread(source[piece], rows[:, piece].unbind())
            copy(rows[self._rank, piece], source[piece])

    def _reduce_scatter_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        rows = source.view(self._size, -1)
        for piece in self._pieces(len(target)):
            self._reduce_shares(step, rows[:, piece].unbind(), target[piece])

    def _all_reduce_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        if len(source) * len(self._others) <= DIRECT_BYTES:
            kept = _scratch(len(source))  # in place, the result overwrites what is still being sent
            copy(kept, source)
            self._reduce_shares(step, [kept] * self._size, target)
            return
        for given, wanted in zip(source.split(ROUND_BYTES), target.split(ROUND_BYTES), strict=True):
            results = _shares(wanted, self._size)
            self._reduce_shares(step, _shares(given, self._size), results[self._rank])
            self._spread(results[self._rank], results)

    def _reduce_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        for piece in self._pieces(len(source)):
            if self._rank == step.peer:
                self._combine(step, self._collect(source[piece]), target[piece])
            else:
                self._channel.post([(step.peer, source[piece])], [])

    def _spread(self, own: Tensor, rooms: Sequence[Tensor]) -> None:
        others = self._others
        self._channel.swap([(peer, own) for peer in others], [(p, rooms[p]) for p in others])

    def _reduce_shares(self, step: Step, shares: Sequence[Tensor], result: Tensor) -> None:
        self._channel.post([(peer, shares[peer]) for peer in self._others], [])
        self._combine(step, self._collect(shares[self._rank]), result)

    def _collect(self, own: Tensor) -> list[Tensor]:
        inputs = [own if rank == self._rank else _scratch(len(own)) for rank in range(self._size)]
        self._channel.swap([], [(peer, inputs[peer]) for peer in self._others])
        return inputs

    def _combine(self, step: Step, inputs: Sequence[Tensor], result: Tensor) -> None:
        carrier, datatype, scale, op, _ = step.wire_type
        addresses = (ctypes.c_void_p * self._size)(*(each.data_ptr() for each in inputs))
        count = len(result) * scale // carrier.itemsize
        if code := self._reduce(result.data_ptr(), addresses, self._size, count, datatype, op):
            raise RuntimeError(f"statelessReduce returned {code}")

    def _pieces(self, size: int) -> Iterator[slice]:
        return (slice(start, start + self._piece) for start in range(0, size, self._piece))


def as_bytes(plain: Tensor | None) -> Tensor:
    """The same memory, with no dtype and nothing of autograd's."""
    view = _scratch(0)
    if plain is not None:
        start = int(plain.storage_offset()) * plain.itemsize
        view.set_(plain.untyped_storage(), start, (plain.nbytes,), (1,))
    return view


def copy(target: Tensor, source: Tensor) -> None:
    """Not torch's, which would start a pool of threads for each of ours."""
    if target.data_ptr() != source.data_ptr():
        ctypes.memmove(target.data_ptr(), source.data_ptr(), len(source))


def _scratch(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _shares(whole: Tensor, count: int) -> list[Tensor]:
    """Cut between elements of any type. The last shares may be short or empty."""
    size = -(-len(whole) // (count * _ALIGNMENT)) * _ALIGNMENT
    return [whole[index * size : (index + 1) * size] for index in range(count)]
