"""Moves pieces of tensors between a rank and all its peers, through one bucket.

Each peer has a *slot* of the bucket. Both ends of a pair cut their pieces into the same *loads*,
each of which fits the slot, and a rank moves one load with each of its peers at a time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stateless_pg._comm import PyNcclCommunicator
from stateless_pg._core.tensors import is_plain
from stateless_pg._weights import copying, memory
from stateless_pg._weights.manifest import padded
from stateless_pg._weights.sharded.lending import Loans


class Piece(NamedTuple):
    view: Tensor
    #: As it travels.
    dtype: torch.dtype
    nbytes: int
    #: Given the first element and the count of each stretch of it, once that is written.
    written: Callable[[Tensor, int, int], None] | None = None


class _Stretch(NamedTuple):
    piece: Piece
    start: int
    nbytes: int
    #: In the slot.
    offset: int


class Mover:
    def __init__(
        self,
        comm: PyNcclCommunicator,
        sending: bool,
        slot_bytes: int,
        direct_bytes: int,
        loans: Loans,
    ) -> None:
        """A piece of `direct_bytes` or more is a message of its own, and so may need no copy."""
        self._comm, self._sending, self._loans = comm, sending, loans
        self._slot_bytes, self._direct_bytes = slot_bytes, min(direct_bytes, slot_bytes)
        self._slots: dict[int, Tensor] = {}

    def move(self, by_peer: Mapping[int, Sequence[Piece]], moved: Callable[[int], None]) -> None:
        for loads in itertools.zip_longest(*map(self._loads, by_peer.values())):
            turn = {peer: load for peer, load in zip(by_peer, loads, strict=True) if load}
            self._take_turn(turn)
            moved(sum(stretch.nbytes for load in turn.values() for stretch in load))

    def release(self) -> None:
        self._slots = {}

    def _loads(self, pieces: Sequence[Piece]) -> Iterator[list[_Stretch]]:
        """Small pieces come first, so that those of a load are one message."""
        load: list[_Stretch] = []
        used, direct = 0, self._direct_bytes
        for piece in sorted(pieces, key=lambda piece: piece.nbytes >= direct):
            start = 0
            while start < piece.nbytes:
                if self._slot_bytes - used < min(piece.nbytes - start, direct):
                    yield load
                    load, used = [], 0
                size = min(piece.nbytes - start, self._slot_bytes - used)
                load.append(_Stretch(piece, start, size, used))
                start, used = start + size, used + padded(size)
        if load:
            yield load

    def _take_turn(self, turn: Mapping[int, list[_Stretch]]) -> None:
        comm, lent = self._comm, self._loans.slots
        messages: list[tuple[Tensor, int]] = []
        staged: list[tuple[Tensor, _Stretch]] = []
        for peer, load in turn.items():
            if peer in lent:  # the message only says that the slot is full
                staged += [(lent[peer], stretch) for stretch in load]
                messages.append((self._token(), peer))
            else:
                messages += [(flat, peer) for flat in self._messages(peer, load, staged)]
        borrowers = [peer for peer in turn if peer in lent]
        if self._sending:
            self._copy(staged, bool(borrowers))
        self._exchange(comm.send if self._sending else comm.recv, messages)
        if not self._sending:
            self._copy(staged, bool(borrowers))
        answers = [(self._token(), peer) for peer in borrowers]
        self._exchange(comm.recv if self._sending else comm.send, answers)

    def _messages(
        self, peer: int, load: list[_Stretch], staged: list[tuple[Tensor, _Stretch]]
    ) -> Iterator[Tensor]:
        if small := [each for each in load if each.piece.nbytes < self._direct_bytes]:
            slot = self._slot(peer)
            staged += [(slot, stretch) for stretch in small]
            yield slot[: small[-1].offset + small[-1].nbytes]
        for stretch in load[len(small) :]:
            (view, dtype, _, written), start, size, offset = stretch
            as_it_is = view.dtype is dtype and view.device == self._comm.device and is_plain(view)
            if as_it_is and not written:
                yield copying.as_bytes(view)[start : start + size]
            else:
                staged.append((self._slot(peer), stretch))
                yield self._slot(peer)[offset : offset + size]

    def _copy(self, staged: Sequence[tuple[Tensor, _Stretch]], lent: bool) -> None:
        for slot, (piece, start, size, offset) in staged:
            view, dtype, nbytes, written = piece
            if size == nbytes and view.dtype is dtype:
                (copying.pack if self._sending else copying.unpack)(slot, [(view, offset)])
            else:
                copy = copying.read if self._sending else copying.write
                copy(slot[offset : offset + size], view, start, dtype)
            if written:
                written(view, start // dtype.itemsize, size // dtype.itemsize)
        if lent:
            self._loans.synchronize()

    def _exchange(
        self, transfer: Callable[[Tensor, int], object], messages: Sequence[tuple[Tensor, int]]
    ) -> None:
        if len(messages) == 1:
            transfer(*messages[0])
        elif messages:
            with self._comm.grouped():
                for message in messages:
                    transfer(*message)
        if messages and self._comm.backend == "nccl":  # nothing unfinished may reach a weight
            self._comm.synchronize()

    def _slot(self, peer: int) -> Tensor:
        if peer not in self._slots:  # zeros, as the gaps between packed pieces are sent too
            self._slots[peer] = memory.zeros(self._slot_bytes, self._comm.device)
        return self._slots[peer]

    def _token(self) -> Tensor:
        return torch.zeros(1, dtype=torch.uint8, device=self._comm.device)
