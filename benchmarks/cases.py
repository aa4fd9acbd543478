"""What the driver and the ranks say to each other. It needs only the standard library."""

from __future__ import annotations

from typing import NamedTuple

OBJECT_OPERATIONS = ("barrier", "all_gather_obj", "broadcast_obj")


class Case(NamedTuple):
    operation: str
    ranks: int
    #: Bytes in the larger buffer.
    size: int = 0
    dtype: str = "float32"
    device: str = "cpu"
    #: Stop the clock when the calls have returned, without waiting for the GPU.
    host_only: bool = False
    #: Confine the ranks to this many cores.
    cores: int | None = None
    #: The source is written once. Otherwise it is written afresh before every call.
    unchanged: bool = False
    #: Rank 0 is the root of every object's broadcast. Otherwise the ranks take turns.
    one_root: bool = False
    #: Network namespaces, each with an equal run of the ranks.
    hosts: int = 1


class Cell(NamedTuple):
    """One library's figure for one case."""

    case: Case
    library: str


class Setting(NamedTuple):
    in_place: bool
    #: Whether rank r is held on core r, modulo the cores.
    bound: bool


class Request(NamedTuple):
    case: Case
    setting: Setting
    bursts: int
    #: In each burst.
    calls: int


class Reply(NamedTuple):
    #: A call's mean time in each burst.
    seconds: list[float]
    wrong: int
    #: What this rank's host sent to the others and received from them, for each call.
    link_bytes: float
