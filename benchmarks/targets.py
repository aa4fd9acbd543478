"""The comparisons, by section, and the ratio that each should reach."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.cases import Case, Cell

KIB, MIB = 1 << 10, 1 << 20
SMALL = (8, KIB)
LARGE = (64 * KIB, MIB, 16 * MIB, 64 * MIB)
MPIS = ("impi", "mpich", "openmpi")
NAMES = {
    "ours": "stateless-pg",
    "ours-gloo": "stateless-pg on Gloo",
    "impi": "Intel MPI",
    "mpich": "MPICH",
    "openmpi": "Open MPI",
    "gloo": "Gloo",
    "vllm": "vLLM's group",
    "queue": "vLLM's MessageQueue",
    "nccl": "torch's NCCL",
    "copy": "one thread's copy",
}
#: The most that may cross between hosts, over the least that must.
LINK_CEILING = 1.1
#: By section, the ranks and sizes.
_HEADLINES = {
    "all_reduce": [(2, 8), (2, 64 * KIB), (2, MIB), (2, 64 * MIB), (4, 8), (4, 16 * MIB)],
    "broadcast": [(2, MIB), (2, 16 * MIB), (4, 16 * MIB)],
    "all_gather": [(2, 16 * MIB)],
    "reduce_scatter": [(2, 16 * MIB)],
    "hosts": [(4, MIB), (4, 64 * MIB)],
    "gloo": [(2, 8), (2, 16 * MIB)],
}


class Target(NamedTuple):
    section: str
    case: Case
    against: str
    #: The fastest of these is the one to beat.
    rivals: tuple[Cell, ...]
    #: The least that its time over ours may be. None: it is only reported.
    goal: float | None
    #: The ratio is ours over its time instead, and `goal` is the most that it may be.
    ceiling: bool = False
    #: The goal holds for each round's ratio too.
    every_round: bool = False
    library: str = "ours"

    @property
    def ours(self) -> Cell:
        return Cell(self.case, self.library)


def every_target() -> Iterator[Target]:
    for ranks in (2, 4):
        for size in SMALL + LARGE:
            for case in _both_sources(Case("all_reduce", ranks, size)):
                yield _against("all_reduce", case, MPIS, 1.3 if size in SMALL else 2)
    for size in LARGE:
        goal = 2 if size == 64 * MIB else None
        yield _against("floor", Case("all_reduce", 2, size), ("copy",), goal)._replace(ceiling=True)
    for dtype in ("bfloat16", "float16"):
        for ranks in (2, 4):
            for size in LARGE:
                case = Case("all_reduce", ranks, size)
                rival = (Cell(case, "ours"),)
                yield Target("half", case._replace(dtype=dtype), "our float32", rival, 1.3, True)
    for operation in ("broadcast", "all_gather", "reduce_scatter"):
        for ranks in (2, 4):
            for size in LARGE:
                for case in _both_sources(Case(operation, ranks, size)):
                    yield _against(operation, case, MPIS, 1)._replace(every_round=True)
    for size in LARGE[1:]:
        for operation in ("all_reduce", "broadcast"):
            yield _against("hosts", Case(operation, 4, size, hosts=2), ("gloo",), 1.5)
        for ranks in (2, 4):
            target = _against("gloo", Case("broadcast", ranks, size), ("gloo",), 1)
            yield target._replace(library="ours-gloo")
    for size in (8, 128, KIB, 8 * KIB, *LARGE):
        goal = 50 if size <= 64 * KIB else 3 if size == 64 * MIB else None
        yield _against("gloo", Case("all_reduce", 2, size), ("gloo",), goal)
    for ranks in (8, 16):
        for size in (*SMALL, 64 * KIB, MIB):
            yield _against("crowded", Case("all_reduce", ranks, size, cores=2), ("gloo",), 10)
    for ranks in (2, 4):
        case = Case("broadcast_obj", ranks, one_root=True)
        yield _against("broadcast_obj", case, ("queue",), 1)
        yield _against("broadcast_obj", case, MPIS, 0.5)
        yield _against("all_gather_obj", Case("all_gather_obj", ranks), MPIS, 1)
        yield _against("barrier", Case("barrier", ranks), MPIS, 0.25)
    goals = {"barrier": (10, 40), "all_gather_obj": (1.5, 15), "broadcast_obj": (0.7, 1)}
    for operation, pair in goals.items():
        for ranks, goal in zip((4, 64), pair, strict=True):
            yield _against(operation, Case(operation, ranks), ("vllm",), goal)
    for library in ("nccl", "vllm"):
        for size, host_only in (
            (8, True),
            (MIB, True),
            (8, False),
            (MIB, False),
            (LARGE[-1], False),
        ):
            case = Case("all_reduce", 2, size, device="cuda", host_only=host_only)
            yield _against("gpu", case, (library,), None)


def least_link_bytes(case: Case) -> int:
    """Between two hosts, both ways together."""
    return case.size * (2 if case.operation == "all_reduce" else 1)


def is_headline(target: Target) -> bool:
    """Whether it is one of the rows of docs/performance.md."""
    section, case = target.section, target.case
    if case.unchanged:
        return (section, case.ranks, case.size) == ("broadcast", 2, MIB)
    if not case.size:
        return case.ranks == 4 and target.against != NAMES["vllm"]
    return (case.ranks, case.size) in _HEADLINES.get(section, ())


def _both_sources(case: Case) -> list[Case]:
    """The largest size stays in no cache, however its source is treated."""
    return [case, case._replace(unchanged=True)] if case.size in LARGE[:-1] else [case]


def _against(section: str, case: Case, libraries: tuple[str, ...], goal: float | None) -> Target:
    name = "the fastest MPI" if libraries == MPIS else NAMES[libraries[0]]
    return Target(section, case, name, tuple(Cell(case, one) for one in libraries), goal)
