"""One rank of one library: it sleeps on the driver's socket, and times what it is asked to."""

from __future__ import annotations

import gc
import importlib
import itertools
import json
import mmap
import os
import sys
from multiprocessing.connection import Client, Connection
from pathlib import Path
from time import perf_counter

from benchmarks.cases import OBJECT_OPERATIONS, Reply, Request
from benchmarks.libraries.base import Library, Seat
from benchmarks.workloads import Arena, Objects, Tensors

_CLASSES = {
    "ours": ("on_torch", "Ours"),
    "ours-gloo": ("on_torch", "OursOnGloo"),
    "gloo": ("on_torch", "TorchBackend"),
    "nccl": ("on_torch", "TorchBackend"),
    "vllm": ("on_torch", "Vllm"),
    "queue": ("on_torch", "VllmQueue"),
    "impi": ("mpi", "Mpi"),
    "mpich": ("mpi", "Mpi"),
    "openmpi": ("mpi", "Mpi"),
    "copy": ("base", "Copy"),
}


#: More ranks than this would take turns at the gate for longer than they are apart.
_MOST_AT_GATE = 4


class _Gate:
    """A barrier in a shared file, at which no rank sleeps. Those that wake up are far apart."""

    def __init__(self, seat: Seat) -> None:
        self.seat = seat
        with open(f"{seat.folder}/gate", "a+b") as file:
            file.truncate(8 * seat.ranks)
            self._counts = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    def pass_through(self) -> None:
        self._counts[self.seat.rank] += 1
        while min(self._counts) < self._counts[self.seat.rank]:
            os.sched_yield()


def serve(name: str, seat: Seat, cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    module, member = _CLASSES[name]
    with Client(f"{seat.folder}/driver") as driver:
        library = getattr(importlib.import_module(f"benchmarks.libraries.{module}"), member)(seat)
        arena, gate = Arena(library), _Gate(seat._replace(rank=library.rank))
        gc.freeze()  # or a collection would walk, and in a fork copy, all that torch imported
        driver.send(library.about)
        while request := driver.recv():
            own = [cores[library.rank % len(cores)]]
            os.sched_setaffinity(0, own if request.setting.bound else cores)
            driver.send(_measure(library, arena, gate, request, driver))
        library.close()


def _measure(
    library: Library, arena: Arena, gate: _Gate, request: Request, driver: Connection
) -> Reply:
    def meet_at_driver() -> None:
        driver.send(None)
        driver.recv()

    # The groups' barriers are among the things compared, and some take longer than a burst. So do
    # Gloo's, whose ranks also leave them far apart.
    case = request.case
    objects = case.operation in OBJECT_OPERATIONS
    meet = line_up = library.line_up
    if objects or library.sleeps:
        meet = meet_at_driver
        line_up = gate.pass_through if case.ranks <= _MOST_AT_GATE else meet
    work = Objects(library, request) if objects else Tensors(library, arena, request)
    seconds, wrong, link_bytes = [], 0, 0
    for _ in range(request.bursts + case.unchanged):
        work.prepare()
        calls = itertools.starmap(work.function, work.arguments)
        meet()  # which wakes any rank that slept
        link_bytes -= _link_bytes(gate.seat) if case.hosts > 1 else 0
        line_up()
        began = perf_counter()
        results = list(calls)
        returned = perf_counter()
        library.finish()
        ended = perf_counter() if case.device == "cuda" else returned
        meet()  # nobody checks, and so takes a core, while another is being timed
        link_bytes += _link_bytes(gate.seat) if case.hosts > 1 else 0
        seconds.append(((returned if case.host_only else ended) - began) / request.calls)
        wrong += work.count_wrong(results)
    # An unchanged source has only just been written in the first burst.
    return Reply(seconds[case.unchanged :], wrong, link_bytes / len(seconds) / request.calls)


def _link_bytes(seat: Seat) -> int:
    """What the kernel has counted on this host's interface, both ways."""
    rows = (row.split(":") for row in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    counts = next(counts.split() for name, counts in rows if name.strip() == seat.interface)
    return int(counts[0]) + int(counts[8])


if __name__ == "__main__":
    _name, _seat, _cores = json.loads(sys.argv[1])
    serve(_name, Seat(*_seat), _cores)
