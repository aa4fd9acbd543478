"""A sender lends a staging buffer to the receivers on its own GPU, so no byte goes by the host."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor

from stateless_pg._comm import cuda
from stateless_pg._weights.manifest import pack, unpack
from stateless_pg._weights.rounds import Rounds

_log = logging.getLogger("stateless_pg")


class Lender(Protocol):
    """A device's memory, shared between processes. What cannot be done raises RuntimeError."""

    def place(self) -> str:
        """The same for the same device, in any process."""

    def lend(self, nbytes: int) -> tuple[Tensor, bytes]:
        """New flat memory, and the handle by which another process borrows it."""

    def borrow(self, handle: bytes, nbytes: int) -> Tensor: ...

    def synchronize(self) -> None:
        """Wait for this thread's copies."""

    def release(self) -> None:
        """Wait for them, and let go of all that was lent or borrowed. It never raises."""


def lender_for(tensors: Iterable[Tensor]) -> Lender | None:
    return next((cuda.SharedMemory(each.device.index) for each in tensors if each.is_cuda), None)


class Loans:
    def __init__(self, lender: Lender | None) -> None:
        self._lender = lender
        #: Every sender and receiver between which a slot is lent.
        self.pairs: frozenset[tuple[int, int]] = frozenset()
        #: This rank's, by peer.
        self.slots: dict[int, Tensor] = {}

    def arrange(self, rounds: Rounds, places: Sequence[str | None], slot_bytes: int) -> None:
        """All ranks call it. A pair for which it fails goes through the host."""
        receivers = [rank for rank in range(len(places)) if rank not in rounds.senders]
        borrowers = {
            sender: [rank for rank in receivers if places[rank] == places[sender]]
            for sender in rounds.senders
            if places[sender]
        }
        if not any(borrowers.values()):
            return
        rank, lender, handle = rounds.comm.rank, self._lender, b""
        slots: dict[int, Tensor] = {}
        if lender and (own := borrowers.get(rank)):
            try:
                whole, handle = lender.lend(slot_bytes * len(own))
                slots = dict(zip(own, whole.split(slot_bytes), strict=True))
            except RuntimeError as error:
                _say_once(str(error))
        for sender, theirs in enumerate(rounds.share(handle)):
            if lender and theirs and rank in borrowers[sender]:
                try:
                    whole = lender.borrow(theirs, slot_bytes * len(borrowers[sender]))
                    slots[sender] = whole.split(slot_bytes)[borrowers[sender].index(rank)]
                except RuntimeError as error:
                    _say_once(str(error))
        opened = rounds.share(pack(list(slots)))
        self.pairs = frozenset((s, r) for r in receivers for s in unpack(opened[r]))  # type: ignore[attr-defined]
        self.slots = {
            peer: slot for peer, slot in slots.items() if {(rank, peer), (peer, rank)} & self.pairs
        }

    def synchronize(self) -> None:
        assert self._lender
        self._lender.synchronize()

    def release(self) -> None:
        self.slots = {}
        if self._lender:
            self._lender.release()


@functools.cache
def _say_once(why: str) -> None:
    _log.warning("weights go through the host's memory, as CUDA IPC is not possible: %s", why)
