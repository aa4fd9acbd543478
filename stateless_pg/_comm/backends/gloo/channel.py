"""An ordered stream of messages to and from each peer, on Gloo's send and recv.

Three habits of Gloo shape it:

- When a connection closes, Gloo wakes the waits for messages that have not started, but not for one
  that is half way. So a long message is followed by an empty one, which is what is waited for, and
  sends are never waited for: they are kept until the peer has said that it has them.
- Closing resets the connection, which drops what the kernel has yet to send. So no rank leaves a
  step until its peers have said that they have everything.
- A wait that times out closes every connection, and nothing else does.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from stateless_pg._core.deadline import for_torch

#: A rank, and the bytes to send to it or to fill from it.
Transfer = tuple[int, Tensor]

#: Up to this size, a message fits in one packet with Gloo's preamble, and so arrives whole.
WHOLE_BYTES = 1024
#: While a rank sends no more than this in all, one round of whole tensors beats two of shares.
DIRECT_BYTES = 256 << 10
NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")

_UNUSED_TAG = 0
_FOR_EVER = for_torch(math.inf)


class Disconnected(Exception):
    def __init__(self, peer: int, detail: str) -> None:
        super().__init__(detail)
        self.peer = peer


class Channel:
    """One thread's. Everything of Gloo's is held here, so that `clear` is enough to free it."""

    def __init__(self, gloo: Any, tags: tuple[int, int], timeout: timedelta) -> None:
        #: The peer that is being waited for.
        self.awaited: int | None = None
        #: Set once nothing that a peer does can undo the step.
        self.parting = False
        self._gloo = gloo
        self._out, self._in = tags
        self._timeout = timeout
        #: By peer, the parts of each message.
        self._receiving: defaultdict[int, deque[list[Any]]] = defaultdict(deque)
        self._sending: list[Any] = []
        self._farewells: list[Any] = []

    def post(self, sends: Iterable[Transfer], receives: Iterable[Transfer]) -> None:
        peer = -1
        try:
            for peer, room in receives:
                self._receiving[peer].append(works := [])
                for part in _with_trailer(room):
                    works.append(self._gloo.recv([part], peer, self._in))
            for peer, data in sends:
                for part in _with_trailer(data):
                    self._sending.append(self._gloo.send([part], peer, self._out))
        except RuntimeError as error:
            raise Disconnected(peer, str(error)) from None

    def take(self, peer: int, patient: bool = False) -> None:
        """Wait for the oldest receive from `peer`: if `patient`, with no timeout."""
        self.awaited = peer
        try:
            self._receiving[peer][0][-1].wait(_FOR_EVER if patient else self._timeout)
        except RuntimeError as error:
            raise Disconnected(peer, str(error)) from None
        self.awaited = None
        self._receiving[peer].popleft()

    def swap(self, sends: Iterable[Transfer], receives: Collection[Transfer]) -> None:
        """Returns once `receives` are filled. The memory of `sends` is in use until `part`."""
        self.post(sends, receives)
        for peer, _ in receives:
            self.take(peer)

    def part(self, peers: Sequence[int], large: bool) -> None:
        """End a step, by telling each peer that this rank has all its data, and hearing the same.

        A peer that has heard may exit, and take its own last word with it, so a closed connection
        is no failure in the last round. After a `large` step that would hide a peer's death in the
        middle of the data, so a round that must succeed comes first.
        """
        signals = [(peer, NOTHING) for peer in peers]
        if large:
            self.swap(signals, signals)
        self.parting = True
        delivered = len(self._sending)
        for signal in signals:
            with contextlib.suppress(Disconnected):
                self.post([signal], [signal])
        for peer in peers:
            if self._receiving[peer][0]:
                with contextlib.suppress(Disconnected):
                    self.take(peer)
            self._receiving[peer].clear()
        self._farewells, self._sending = self._sending[delivered:], []

    def clear(self) -> None:
        self._gloo = None
        self._receiving.clear()
        self._sending, self._farewells = [], []


def sever(gloo: Any) -> None:
    """Close every connection. Once this returns, Gloo touches no buffer and every wait ends."""
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):  # a closed one refuses, so each is tried
                gloo.recv([NOTHING], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _with_trailer(data: Tensor) -> tuple[Tensor, ...]:
    return (data,) if data.numel() <= WHOLE_BYTES else (data, NOTHING)
