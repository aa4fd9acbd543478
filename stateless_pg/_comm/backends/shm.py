"""CPU tensors on one host, through the host library. It sees deaths and mismatches by itself."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from time import monotonic

from stateless_pg._comm.backends.library import IN_PROGRESS, LibraryBackend
from stateless_pg._comm.plan.steps import Step
from stateless_pg._core.deadline import PATIENCE, Deadline
from stateless_pg._core.failure import Cause, Failure, aborted, timed_out
from stateless_pg._core.text import name_ranks
from stateless_pg._nccl.abi import Diagnosis, UniqueId

_NEWS_SECONDS = 0.1


class ShmBackend(LibraryBackend):
    name = "shm"

    def connect_by_id(self, unique_id: UniqueId, deadline: Deadline) -> None:
        def init() -> None:
            result = self.handle.init(unique_id, self.monitor.rank)
            self.wait_result(
                "PyNcclCommunicator()", result, self.monitor.failure_or_departure, deadline
            )

        self.guard(init)

    def execute(self, call: str, steps: Sequence[Step]) -> None:
        if result := self.launch(steps, None):
            self.wait_result(call, result, self.known_failure)

    def begin(self, call: str, steps: Sequence[Step]) -> Callable[[], bool]:
        done, comm = ctypes.c_int(), self.handle.pointer
        result = self.bind("statelessCommBeginBatch")(comm)
        for step in steps:
            result = result or self.issue(step, None)
        if result := result or self.bind("statelessCommEndBatch")(comm, done):
            raise Failure(self.explain(call, result))
        return lambda: bool(done.value)

    def advance(self, call: str) -> None:
        if (result := self.handle.state()) not in (0, IN_PROGRESS):
            raise Failure(self.explain(call, result))

    def wake(self) -> None:
        self._wake(self.handle.cell)

    @functools.cached_property
    def _wake(self) -> Callable[[ctypes.c_void_p], int]:
        """It keeps the GIL, so no thread can free the communicator once the cell has been read."""
        prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
        return prototype(("statelessCommWake", self.handle.binding.dll))

    def peer_failure(self) -> Cause | None:
        return self.known_failure()

    def issue(self, step: Step, stream: int | None) -> int:
        if step.name == "compare":
            return int(self.bind("statelessCommCompare")(self.handle.pointer, step.wire_type.label))
        if step.wire_type.label:
            self.bind("statelessCommLabelNextCall")(self.handle.pointer, step.wire_type.label)
        return super().issue(step, stream)

    def release(self, clean: bool) -> None:
        self.handle.release(clean)

    def shut(self, cause: Cause, block: bool) -> None:
        if not (self.closed or self.failure):  # for peers in `root_comes`, who need no counts
            nothing = [0] * self.monitor.world_size
            self.monitor.retire(self._comm_id, 0, nothing, nothing)
        super().shut(cause, block)
        self.monitor.forget(self._comm_id)

    def awaited(self) -> list[int]:
        return self.handle.diagnose()[1]

    def overdue(self, call: str, seconds: float) -> Cause:
        return timed_out(self.monitor.rank, call, seconds, self.awaited())

    def explain(self, call: str, result: int) -> Cause:
        diagnosis, ranks = self.handle.diagnose()
        if diagnosis is Diagnosis.Mismatch:
            text = self.handle.binding.last_error(self.handle.pointer)
            return Cause("mismatch", f"{text}; the ranks' calls must agree", ranks)
        if diagnosis is Diagnosis.Aborted:
            # Whoever aborted has told the coordinator why.
            return self.monitor.await_cause(PATIENCE) or aborted(
                ranks[0], "its communicator failed"
            )
        if diagnosis is Diagnosis.PeerLost:
            return self._loss(ranks)
        return super().explain(call, result)

    def _loss(self, ranks: list[int]) -> Cause:
        """The coordinator may know more: how the rank left, or an abort just before it did."""
        monitor = self.monitor
        monitor.wait(
            lambda: monitor.cause or ranks[0] in monitor.departures, monotonic() + _NEWS_SECONDS
        )
        if known := monitor.departures.get(ranks[0]):
            return known._replace(ranks=ranks)
        text = f"{name_ranks(ranks)} exited or destroyed the communicator; see the log there"
        return Cause("lost", text, ranks)
