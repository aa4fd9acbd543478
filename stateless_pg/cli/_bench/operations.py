"""The operations that can be timed, and how each one's size and bandwidth are counted."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    TENSOR = enum.auto()
    OBJECT = enum.auto()
    BARRIER = enum.auto()
    CREATION = enum.auto()


class Operation(NamedTuple):
    kind: Kind
    reduces: bool = False
    #: The size is that of all the ranks' shares together.
    divided: bool = False
    #: Ranks pair up, and the time is half of a message's way there and back.
    round_trip: bool = False

    @property
    def sized(self) -> bool:
        return self.kind in (Kind.TENSOR, Kind.OBJECT)


OPERATIONS = {
    "all_reduce": Operation(Kind.TENSOR, reduces=True),
    "broadcast": Operation(Kind.TENSOR),
    "reduce": Operation(Kind.TENSOR, reduces=True),
    "all_gather": Operation(Kind.TENSOR, divided=True),
    "all_gatherv": Operation(Kind.TENSOR, divided=True),
    "reduce_scatter": Operation(Kind.TENSOR, reduces=True, divided=True),
    "reduce_scatterv": Operation(Kind.TENSOR, reduces=True, divided=True),
    "all_to_all": Operation(Kind.TENSOR, divided=True),
    "gather": Operation(Kind.TENSOR, divided=True),
    "scatter": Operation(Kind.TENSOR, divided=True),
    "sendrecv": Operation(Kind.TENSOR),
    "pingpong": Operation(Kind.TENSOR, round_trip=True),
    "broadcast_obj": Operation(Kind.OBJECT),
    "all_gather_obj": Operation(Kind.OBJECT, divided=True),
    "gather_obj": Operation(Kind.OBJECT, divided=True),
    "scatter_obj": Operation(Kind.OBJECT, divided=True),
    "pingpong_obj": Operation(Kind.OBJECT, round_trip=True),
    "barrier": Operation(Kind.BARRIER),
    "create": Operation(Kind.CREATION),
    "subgroup": Operation(Kind.CREATION),
    "communicator": Operation(Kind.CREATION),
}


def bus_factor(name: str, ranks: int) -> float:
    """busbw over algbw: the part of the size that must cross the busiest rank's link."""
    others = (ranks - 1) / ranks
    return 2 * others if name == "all_reduce" else others if OPERATIONS[name].divided else 1.0
