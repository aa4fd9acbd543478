"""Small collectives through shared memory, for a busy group whose ranks are all on one host.

The board, in csrc/board, only stands in front of the server. A round that it cannot complete
within a `SLICE`, for any reason, is diverted there on every rank. So deaths, timeouts, mismatches
and `status` have no code here.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from stateless_pg._core.arguments import switch_from_env
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.framing import Buffer
from stateless_pg._group.protocol.messages import ANY

#: A group gets its board at this collective, so that one which is little used pays nothing.
#: All ranks must agree on it, so it is part of the wire protocol.
FIRST_CALL = 32
MOST_BYTES = 60 << 10
_MOST_RANKS = 1024

try:
    _native: Any = importlib.import_module("stateless_pg._group.client._board")
except ImportError:  # it is built only where Python's headers are installed
    _native = None

#: One collective through the server: what to write, and whose messages to read.
Exchange = Callable[[Mapping[int, Sequence[Buffer]], Sequence[int]], dict[int, Buffer]]


class Board(Protocol):
    def meet(
        self, call: str, payload: bytes | None, seconds: float, first: int, end: int, /
    ) -> dict[int, Buffer] | None:
        """The payloads of the other ranks in that range, or None if the round was diverted."""


def is_allowed() -> bool:
    return not switch_from_env("STATELESS_PG_OBJECTS_BY_SERVER") and _native is not None


def set_up(
    rank: int, local_rank: int, size: int, allowed: bool, exchange: Exchange
) -> Board | None:
    """All ranks get one, or none does. Only the last rank knows whether all share a host.

    The others open its memory through /proc, which only the same user can.
    """
    if not 1 < size <= _MOST_RANKS:
        return None
    last, board, offer = size - 1, None, list[Any]()
    try:
        if rank == last:
            if allowed and local_rank == last:
                with contextlib.suppress(OSError):
                    key = secrets.token_bytes(16)
                    board = _native.Board(key, rank, size)
                    offer = [key, os.getpid(), board.fileno(), os.fstat(board.fileno()).st_ino]
            exchange({ANY: [framing.pack(offer)]}, ())
        else:
            offer = framing.parse(exchange({}, [last])[last])
            match offer:
                case [bytes(key), int(pid), int(descriptor), int(inode)] if allowed:
                    path = f"/proc/{pid}/fd/{descriptor}"
                    with contextlib.suppress(OSError):
                        board = _native.Board(key, rank, size, path, inode)
        if offer:
            exchange({}, ())
        return board if board and board.has_everyone() else None
    finally:
        board = None  # or an error's traceback would keep its memory and descriptor


def payload_of(messages: Mapping[int, Sequence[Buffer]]) -> bytes | None:
    """None if it is too large. A scatter's messages go together, by destination."""
    if sum(len(part) for parts in messages.values() for part in parts) > MOST_BYTES:
        return None
    if ANY in messages:
        return b"".join(messages[ANY])
    return framing.pack([b"".join(messages.get(dst, ())) for dst in range(max(messages) + 1)])


def share_of(payload: Buffer, dst: int) -> bytes:
    share: bytes = framing.parse(payload)[dst]
    return share
