"""One rank of one library: it sleeps on the driver's socket, and times what it is asked to."""

from __future__ import annotations

import gc
import importlib
import itertools
import json
import os
import sys
from multiprocessing.connection import Client, Connection
from time import perf_counter

from benchmarks.cases import OBJECT_OPERATIONS, Reply, Request
from benchmarks.libraries.base import Library, Seat
from benchmarks.workloads import Arena, Objects, Tensors

_CLASSES = {
    "ours": ("on_torch", "Ours"),
    "gloo": ("on_torch", "TorchBackend"),
    "nccl": ("on_torch", "TorchBackend"),
    "vllm": ("on_torch", "Vllm"),
    "mpich": ("mpi", "Mpi"),
    "openmpi": ("mpi", "Mpi"),
    "copy": ("base", "Copy"),
}


def serve(name: str, seat: Seat, cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    module, member = _CLASSES[name]
    with Client(f"{seat.folder}/driver") as driver:
        library = getattr(importlib.import_module(f"benchmarks.libraries.{module}"), member)(seat)
        arena = Arena(library)
        gc.freeze()  # or a collection would walk, and in a fork copy, all that torch imported
        driver.send(library.about)
        while request := driver.recv():
            own = [cores[library.rank % len(cores)]]
            os.sched_setaffinity(0, own if request.setting.bound else cores)
            driver.send(_measure(library, arena, request, driver))
        library.close()


def _measure(library: Library, arena: Arena, request: Request, driver: Connection) -> Reply:
    def meet_at_driver() -> None:
        driver.send(None)
        driver.recv()

    # The groups' barriers are among the things compared, and some take longer than a burst.
    objects = request.case.operation in OBJECT_OPERATIONS
    line_up = meet_at_driver if objects else library.line_up
    work = Objects(library, request) if objects else Tensors(library, arena, request)
    seconds, wrong = [], 0
    for _ in range(request.bursts):
        work.prepare()
        calls = itertools.starmap(work.function, work.arguments)
        line_up()  # the first wakes any rank that slept, the second lines them up
        line_up()
        began = perf_counter()
        results = list(calls)
        returned = perf_counter()
        library.finish()
        ended = perf_counter() if request.case.device == "cuda" else returned
        line_up()  # nobody checks, and so takes a core, while another is being timed
        seconds.append(((returned if request.case.host_only else ended) - began) / request.calls)
        wrong += work.count_wrong(results)
    return Reply(seconds, wrong)


if __name__ == "__main__":
    _name, _seat, _cores = json.loads(sys.argv[1])
    serve(_name, Seat(*_seat), _cores)
