"""The timeout that one barrier may have of its own. A communicator has only one for all calls."""

from __future__ import annotations

from stateless_pg._comm import PyNcclCommunicator, internals_of
from stateless_pg._core.deadline import PATIENCE
from stateless_pg._core.failure import timed_out
from stateless_pg._group import PeerMonitor
from stateless_pg._os.threads import Thread
from stateless_pg._work import Task, Work, task_of
from stateless_pg.integrations.torch_distributed._plans import Plan, refuse

#: The private group has no communicator, so any id is free.
_ID = 0


class Barriers:
    """Each rank reports its count to the `private` group, whose coordinator can name the late."""

    def __init__(self, private: PeerMonitor, seconds: float) -> None:
        self._private, self._seconds = private, seconds
        self._count = 0

    def plan(self, comm: PyNcclCommunicator, seconds: float | None) -> Plan:
        if seconds is not None and seconds > self._seconds:
            refuse(
                f"barrier with a timeout longer than its group's {self._seconds:g} s; "
                "give the longer one when you make the group"
            )

        def barrier(async_op: bool = False) -> Work | None:
            self._count += 1
            if not self._private.cause:  # before any lock: see _os/threads.py
                self._private.mark(_ID, self._count)
            if seconds is None:
                return comm.barrier(async_op=async_op)
            work = comm.barrier(async_op=True)
            given = task_of(work), internals_of(comm).monitor, self._count, seconds
            Thread(target=self._watch, args=given, name="stateless-pg-barrier", daemon=True).start()
            return work if async_op else work.wait()

        return Plan([barrier], [])

    def _watch(self, task: Task, monitor: PeerMonitor, number: int, seconds: float) -> None:
        if not task.poll(seconds):
            self._private.stalled(_ID, number, "barrier", seconds)
            cause = self._private.await_cause(PATIENCE / 2)
            monitor.fail(cause or timed_out(monitor.rank, "barrier", seconds, monitor.hosts), 0)
