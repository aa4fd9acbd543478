"""A broadcast over Gloo, piece by piece, in which each taker receives every byte once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from stateless_pg._comm.backends.gloo.buffers import shares
from stateless_pg._comm.backends.gloo.channel import DIRECT_BYTES, Channel

#: Gloo sends nothing until its receive is posted, so a taker asks for this many pieces ahead.
_AHEAD = 3


class Broadcast:
    """The root sends a large tensor only once: a share to each taker, which passes it on."""

    def __init__(self, channel: Channel, root: int, takers: Sequence[int], size: int) -> None:
        self._channel, self._root, self._takers = channel, root, takers
        self._direct = len(takers) < 2 or size * len(takers) <= DIRECT_BYTES

    def offer(self, piece: Tensor) -> None:
        """On the root. It does not wait."""
        self._channel.post(self._cut(piece).items(), [])

    def arrivals(self, rank: int, pieces: Sequence[Tensor]) -> Iterator[Tensor]:
        """On a taker: each piece, once it has been filled."""
        channel = self._channel
        relays = [] if self._direct else [peer for peer in self._takers if peer != rank]

        def ask_for(piece: Tensor) -> Tensor:
            cut = self._cut(piece)
            channel.post([], [(self._root, cut[rank]), *((peer, cut[peer]) for peer in relays)])
            return cut[rank]

        own = [ask_for(piece) for piece in pieces[:_AHEAD]]
        for index, piece in enumerate(pieces):
            channel.take(self._root)
            channel.post([(peer, own[index]) for peer in relays], [])
            own += map(ask_for, pieces[index + _AHEAD : index + _AHEAD + 1])
            for peer in relays:
                channel.take(peer)
            yield piece

    def _cut(self, piece: Tensor) -> dict[int, Tensor]:
        if self._direct:
            return dict.fromkeys(self._takers, piece)
        return dict(zip(self._takers, shares(piece, len(self._takers)), strict=True))
