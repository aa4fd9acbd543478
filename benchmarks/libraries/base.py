"""What the timing loop needs of a library, and the memory copy that serves as the floor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Call = tuple[Callable[..., Any], tuple[Any, ...]]


class Seat(NamedTuple):
    rank: int
    ranks: int
    device: str
    #: A folder that the ranks share, and a port that is theirs.
    folder: str
    port: int
    #: Rank 0's address, and the interface that leads to it.
    ip: str = "127.0.0.1"
    interface: str = "lo"


class Library:
    """`call` hands back the library's own function, so that no wrapper of ours is timed."""

    #: Where an in-place reduce_scatter leaves its result: at the rank's own share, or the first.
    scatters_to_front = False
    #: Whether its ranks wait for each other asleep, on sockets.
    sleeps = False
    #: For the object operations: has `barrier`, `all_gather_obj` and `broadcast_obj`.
    group: Any

    def __init__(self, seat: Seat) -> None:
        self.rank, self.ranks = seat.rank, seat.ranks
        self.about: dict[str, str] = {}
        self.memory = np.empty(0, np.uint8)

    def use(self, memory: np.ndarray) -> None:
        """Take the bytes that all buffers are cut from."""
        self.memory = memory

    def buffer(self, span: slice, dtype: str) -> Any:
        return self.memory[span].view(dtype)

    def call(self, operation: str, source: Any, target: Any, in_place: bool) -> Call:
        raise NotImplementedError

    def object_call(self, operation: str, value: Any, root: int) -> Call:
        arguments = {"barrier": (), "all_gather_obj": (value,), "broadcast_obj": (value, root)}
        return getattr(self.group, operation), arguments[operation]

    def line_up(self) -> None:
        """The library's quickest way to have the ranks wait for each other."""

    def upload(self, span: slice) -> None:
        """Copy from `memory` to the device, if there is one."""

    def download(self, span: slice) -> None:
        """Copy from the device to `memory`."""

    def finish(self) -> None:
        """Wait for the device."""

    def close(self) -> None:
        """End what would not end with the process."""


class Copy(Library):
    """On one rank, an out-of-place all_reduce is a copy."""

    def call(self, operation: str, source: Any, target: Any, in_place: bool) -> Call:
        return np.copyto, (target, source)
