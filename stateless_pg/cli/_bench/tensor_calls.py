"""Each tensor operation as one rank calls it, with the result that the rank must get."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stateless_pg import PyNcclCommunicator
from stateless_pg.cli._bench.job import Case
from stateless_pg.cli._bench.values import Values


class Work(NamedTuple):
    """`function(output, *arguments)` must turn an output that held `before` into `expected`."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]
    expected: Tensor
    before: Tensor | None = None


class TensorCalls:
    """Has a method for each operation, under its name."""

    def __init__(self, comm: PyNcclCommunicator, case: Case, values: Values, root: int) -> None:
        self._comm, self._values, self._root = comm, values, root
        self._rank, self._ranks = comm.rank, comm.world_size
        self._numel, self._share = case.numel, case.share
        # A sum is left to the default, as callers leave it.
        self._op = () if case.op == "sum" else (case.op,)
        self._equal = [case.share] * self._ranks
        # Each even rank passes half of its share to the next, if there is one.
        self._unequal = list(self._equal)
        for rank in range(1, self._ranks, 2):
            self._unequal[rank - 1] -= case.share // 2
            self._unequal[rank] += case.share // 2

    def all_reduce(self) -> Work:
        given, expected = self._values.given(self._rank, self._numel), self._reduced()
        return Work(self._comm.all_reduce, (None, *self._op) if self._op else (), expected, given)

    def broadcast(self) -> Work:
        sent = self._values.given(self._root, self._numel)
        before = sent if self._rank == self._root else None
        return Work(self._comm.broadcast, (self._root,), sent, before)

    def reduce(self) -> Work:
        arguments = self._input(self._numel), self._root, *self._op
        return Work(self._comm.reduce, arguments, self._at_root(self._reduced()))

    def all_gather(self) -> Work:
        return Work(self._comm.all_gather, (self._input(self._share),), self._joined(self._equal))

    def all_gatherv(self) -> Work:
        arguments = self._input(self._unequal[self._rank]), self._unequal
        return Work(self._comm.all_gatherv, arguments, self._joined(self._unequal))

    def reduce_scatter(self) -> Work:
        expected = self._values.reduced(self._share, self._rank * self._share)
        return Work(self._comm.reduce_scatter, (self._input(self._numel), *self._op), expected)

    def reduce_scatterv(self) -> Work:
        sizes = self._unequal
        expected = self._values.reduced(sizes[self._rank], sum(sizes[: self._rank]))
        arguments = self._input(self._numel), sizes, *self._op
        return Work(self._comm.reduce_scatterv, arguments, expected)

    def all_to_all(self) -> Work:
        expected = self._joined(self._equal, self._rank * self._share)
        return Work(self._comm.all_to_all, (self._input(self._numel),), expected)

    def gather(self) -> Work:
        arguments = self._input(self._share), None, self._root
        return Work(self._comm.gather, arguments, self._at_root(self._joined(self._equal)))

    def scatter(self) -> Work:
        expected = self._values.given(self._root, self._share, self._rank * self._share)
        return Work(self._comm.scatter, (self._input(self._numel), None, self._root), expected)

    def sendrecv(self) -> Work:
        comm, given = self._comm, self._input(self._numel)
        right, left = (self._rank + 1) % self._ranks, (self._rank - 1) % self._ranks

        def shift(output: Tensor) -> None:
            comm.group_start()
            comm.send(given, right)
            comm.recv(output, left)
            comm.group_end()

        return Work(shift, (), self._values.given(left, self._numel))

    def pingpong(self) -> Work:
        comm, given, peer = self._comm, self._input(self._numel), self._rank ^ 1

        def serve(output: Tensor) -> None:
            comm.send(given, peer)
            comm.recv(output, peer)

        def answer(output: Tensor) -> None:
            comm.recv(output, peer)
            comm.send(given, peer)

        return Work(answer if self._rank % 2 else serve, (), self._values.given(peer, self._numel))

    def _input(self, count: int) -> Tensor:
        return self._values.given(self._rank, count).to(self._comm.device)

    def _reduced(self) -> Tensor:
        return self._values.reduced(self._numel)

    def _joined(self, sizes: list[int], start: int = 0) -> Tensor:
        return torch.cat([self._values.given(rank, n, start) for rank, n in enumerate(sizes)])

    def _at_root(self, expected: Tensor) -> Tensor:
        return expected if self._rank == self._root else self._values.unwritten(len(expected))
