"""The comparisons, by section, and the ratio that each should reach."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.cases import Case, Cell

KIB, MIB = 1 << 10, 1 << 20
SMALL = (8, KIB)
LARGE = (64 * KIB, MIB, 16 * MIB, 64 * MIB)
MPIS = ("mpich", "openmpi")
NAMES = {
    "ours": "stateless-pg",
    "mpich": "MPICH",
    "openmpi": "Open MPI",
    "gloo": "Gloo",
    "vllm": "vLLM",
    "nccl": "torch's NCCL",
    "copy": "one thread's copy",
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

    @property
    def ours(self) -> Cell:
        return Cell(self.case, "ours")


def every_target() -> Iterator[Target]:
    for ranks in (2, 4):
        for size in SMALL + LARGE:
            goal = 1 if size in SMALL else 2
            yield _against("all_reduce", Case("all_reduce", ranks, size), MPIS, goal)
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
                yield _against(operation, Case(operation, ranks, size), MPIS, 1)
    for size in (8, 128, KIB, 8 * KIB, *LARGE):
        goal = 50 if size <= 64 * KIB else 3 if size == 64 * MIB else None
        yield _against("gloo", Case("all_reduce", 2, size), ("gloo",), goal)
    for ranks in (8, 16):
        for size in (*SMALL, 64 * KIB, MIB):
            yield _against("crowded", Case("all_reduce", ranks, size, cores=2), ("gloo",), 10)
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


def _against(section: str, case: Case, libraries: tuple[str, ...], goal: float | None) -> Target:
    name = "the faster MPI" if libraries == MPIS else NAMES[libraries[0]]
    return Target(section, case, name, tuple(Cell(case, one) for one in libraries), goal)
