"""What every parser owes every input: little time, and memory in proportion to its size."""

import time
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

CPU_SECONDS = 1.0
#: One byte of msgpack can stand for an empty dict, and four for an empty set.
BYTES_PER_BYTE = 128


class Target(NamedTuple):
    #: Gives an input to the product, and raises if the product mishandles it.
    run: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]
    #: Takes an input and a `Mutator`.
    mutate: Callable[..., bytes]
    #: The memory that even the shortest input may take.
    base_bytes: int


class Cost(NamedTuple):
    seconds: float
    nbytes: int


def judge(target, data):
    """tracemalloc must be on. It counts what Python and NumPy ask for, even if never touched."""
    tracemalloc.reset_peak()  # not `clear_traces`, which leaks
    started, held = time.thread_time(), tracemalloc.get_traced_memory()[0]
    target.run(data)
    cost = Cost(time.thread_time() - started, tracemalloc.get_traced_memory()[1] - held)
    assert cost.seconds < CPU_SECONDS, f"{len(data)} bytes took {cost.seconds:.1f} s"
    allowed = target.base_bytes + BYTES_PER_BYTE * len(data)
    assert cost.nbytes <= allowed, f"{len(data)} bytes made it allocate {cost.nbytes:,}"
    return cost


def require_no_failed_allocation(error):
    """torch reports one as a RuntimeError, which would otherwise pass for a refusal."""
    while error:
        assert not isinstance(error, MemoryError), "an allocation failed"
        if isinstance(error, RuntimeError):
            text = str(error)
            assert "can't allocate" not in text and "bad_alloc" not in text, text
        error = error.__cause__
