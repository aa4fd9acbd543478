"""Whichever MPI this interpreter's environment holds, through mpi4py on NumPy arrays."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import mpi4py
from mpi4py import MPI

from benchmarks.libraries.base import Call, Library, Seat


class Mpi(Library):
    scatters_to_front = True

    def __init__(self, seat: Seat) -> None:
        self._world = MPI.COMM_WORLD
        super().__init__(seat._replace(rank=self._world.rank, ranks=self._world.size))
        self.group = SimpleNamespace(
            barrier=self._world.Barrier,
            all_gather_obj=self._world.allgather,
            broadcast_obj=self._world.bcast,
        )
        vendor, version = MPI.get_vendor()
        self.about = {vendor: ".".join(map(str, version)), "mpi4py": mpi4py.__version__}

    def buffer(self, span: slice, dtype: str) -> Any:
        # Naming the datatype spares mpi4py working it out on each call.
        return [super().buffer(span, dtype), MPI.FLOAT]

    def call(self, operation: str, source: Any, target: Any, in_place: bool) -> Call:
        world = self._world
        if operation == "broadcast":
            return world.Bcast, (target, 0)
        if operation == "reduce_scatter":
            pair = (MPI.IN_PLACE, source) if in_place else (source, target)
            return world.Reduce_scatter_block, pair
        function = world.Allreduce if operation == "all_reduce" else world.Allgather
        return function, (MPI.IN_PLACE if in_place else source, target)

    def line_up(self) -> None:
        self._world.Barrier()
