"""Which message goes to which receive. Nothing here waits or sends."""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

_Receive = TypeVar("_Receive")
_Message = TypeVar("_Message")


class Matcher(Generic[_Receive, _Message]):
    """As in MPI, each takes the oldest of the other kind that has its tag and fits its source."""

    def __init__(self) -> None:
        #: Oldest first, each with its tag and its source, which is None for any rank.
        self.receives: dict[_Receive, tuple[int, int | None]] = {}
        self._early: dict[int, deque[tuple[int, _Message]]] = {}

    def post(self, receive: _Receive, tag: int, src: int | None) -> tuple[int, _Message] | None:
        """The source and the message that came before it. If there is none, it is kept."""
        for index, found in enumerate(early := self._early.get(tag, deque())):
            if src in (None, found[0]):
                del early[index]
                if not early:
                    del self._early[tag]
                return found
        self.receives[receive] = tag, src
        return None

    def claim(self, tag: int, src: int) -> _Receive | None:
        """Take out the receive that a message is for."""
        for receive, wanted in self.receives.items():
            if wanted in ((tag, src), (tag, None)):
                del self.receives[receive]
                return receive
        return None

    def keep(self, message: _Message, tag: int, src: int) -> None:
        """For a message that `claim` has no receive for."""
        self._early.setdefault(tag, deque()).append((src, message))

    def clear(self) -> list[_Receive]:
        receives, self.receives, self._early = list(self.receives), {}, {}
        return receives
