"""The thread that starts a CUDA communicator, watches its work, and ends it.

NCCL keeps state in the thread that starts a communicator, and may block the one that ends it. So
callers do neither: they wait for this thread, under a deadline.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from stateless_pg._comm.backends.base import DRAIN_SECONDS, REPORT_AFTER_SECONDS
from stateless_pg._comm.backends.call_counts import CallCounts
from stateless_pg._comm.backends.library import IN_PROGRESS
from stateless_pg._comm.backends.nccl.call_checks import CallChecks
from stateless_pg._comm.backends.nccl.call_log import CallLog
from stateless_pg._comm.backends.nccl.handover import LONGEST_SECONDS, Handover
from stateless_pg._comm.backends.nccl.in_flight import InFlight, Unfinished
from stateless_pg._core.deadline import PATIENCE, SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import describe_exception
from stateless_pg._group import PeerMonitor
from stateless_pg._nccl.abi import UniqueId
from stateless_pg._nccl.handle import Handle
from stateless_pg._os.threads import Event, Thread

#: How long anyone waits for NCCL to free a communicator. It may go on in the background.
RELEASE_SECONDS = 3.0
#: Work that has finished on the rank that then broke the group is about to finish here.
LAST_CHANCE_SECONDS = 0.2

#: From this version, ncclCommFinalize waits for every rank on the host.
_FIRST_VERSION_THAT_ENDS_TOGETHER = 23100

#: While a peer's `synchronize` waits to hear of this rank's calls, they are reported this often.
_PROMPT_SECONDS = 0.001
_SPIN_SECONDS = 0.002
_NAP_SECONDS = 0.0005


def pause(began: float) -> None:
    """Between two polls of something that usually takes microseconds."""
    if monotonic() - began < _SPIN_SECONDS:
        os.sched_yield()
    else:
        time.sleep(_NAP_SECONDS)


class Watched(Protocol):
    """The backend, as far as its watchdog knows it."""

    handle: Handle
    lock: threading.Lock
    seconds: float
    failure: Cause | None
    closed: Cause | None
    doing: str | None
    checks: CallChecks | None

    def explain(self, call: str, result: int) -> Cause: ...

    def forget(self) -> None: ...


class Watchdog:
    def __init__(
        self,
        backend: Watched,
        monitor: PeerMonitor,
        in_flight: InFlight,
        call_counts: CallCounts,
        log: CallLog | None,
        handover: Handover,
        blocking: bool,
    ) -> None:
        """For `blocking`, every rank must be one of ours. See `_connect`."""
        self._backend, self._monitor, self._in_flight = backend, monitor, in_flight
        self._counts, self._log, self._handover = call_counts, log, handover
        self._blocking = blocking
        self.connected = Event()
        self.ending = Event()
        self._reported = False
        self._thread: Thread | None = None
        self._seen: object = None
        self._seen_since = 0.0

    def start(self, unique_id: UniqueId) -> None:
        self._thread = Thread(
            target=self._live, args=(unique_id,), name="stateless-pg-watchdog", daemon=True
        )
        self._thread.start()

    def stop(self, block: bool) -> bool:
        """Returns whether nothing more is to be waited for."""
        self.ending.set()
        if self._thread and block:
            draining = 0 if self._backend.failure else min(self._backend.seconds, DRAIN_SECONDS)
            if self.connected.is_set():  # the handover needs the lifeline, which may be closed next
                self._handover.done.wait(draining + LONGEST_SECONDS)
            self._thread.join(RELEASE_SECONDS)
        return block or not self._thread

    def poll_until_done(self, result: int, give_up: Callable[[], bool] | None = None) -> int:
        """Poll a call that is in progress, from a thread of ours."""
        while result == IN_PROGRESS and not (give_up or self.ending.is_set)():
            time.sleep(_NAP_SECONDS)
            result = self._backend.handle.state()
        return result

    def _live(self, unique_id: UniqueId) -> None:
        backend = self._backend
        try:
            self._in_flight.gpu.adopt_thread()
            self._connect(unique_id)
            self._watch()
            if not backend.failure:
                self._drain()
        except Exception as error:
            text = f"CUDA failed on rank {self._monitor.rank}: {describe_exception(error)}"
            cause = error.cause if isinstance(error, Failure) else Cause("nccl", text)
            if cause.kind != "closed":
                cause = self._monitor.fail(cause, PATIENCE)
            backend.failure = backend.failure or cause
        finally:
            self._end()

    def _watch(self) -> None:
        log, inspection = self._log, Deadline(SLICE)
        while not self.ending.wait(_PROMPT_SECONDS if log and log.is_awaited() else SLICE):
            if log:
                log.publish()
            if inspection.passed():
                inspection = Deadline(SLICE)
                self._inspect()

    def _connect(self, unique_id: UniqueId) -> None:
        """Only a non-blocking init can be aborted, but that mode starts a thread for every call.

        So a non-blocking communicator forms first, and a blocking copy is split off it for use.
        """
        handle = self._backend.handle
        self._require("ncclCommInitRankConfig", handle.init(unique_id, self._monitor.rank))
        if self._blocking:
            self._require("ncclCommSplit", handle.split_blocking(self._monitor.rank) or IN_PROGRESS)
            handle.become_child()
        self.connected.set()

    def _require(self, name: str, result: int) -> None:
        backend = self._backend
        if result := self.poll_until_done(result):
            raise Failure(backend.failure or backend.closed or backend.explain(name, result))

    def _inspect(self) -> list[Unfinished]:
        """Raise if the work in hand cannot finish, or return what has not finished yet."""
        backend, call_counts = self._backend, self._counts
        self._monitor.poll()
        call_counts.publish()
        if cause := self._peer_failure():
            time.sleep(LAST_CHANCE_SECONDS if self._in_flight.unfinished() else 0)
            self._monitor.poll()
            if self._peer_failure():
                raise Failure(cause)
        oldest = self._in_flight.unfinished()
        # Without the lock, a caller is inside NCCL and sees its errors for itself.
        if (oldest or self._in_flight.capturers) and backend.lock.acquire(False):
            try:
                result = 0 if self._in_flight.proxy else backend.handle.state()
            finally:
                backend.lock.release()
            if result not in (0, IN_PROGRESS):
                raise Failure(backend.explain("enqueued work", result))
        now, seconds, current = monotonic(), backend.seconds, self._in_flight.current
        for work in oldest:
            if now - work.since >= seconds:
                raise Failure(call_counts.overdue(work.call, seconds, work.peers, work.collectives))
        self._handover.spare_leavers()
        self._report([work for work in oldest if now - work.since >= REPORT_AFTER_SECONDS])
        if current is not self._seen:
            self._seen, self._seen_since = current, now
        elif current and now - self._seen_since >= seconds:
            raise Failure(call_counts.overdue(current[0], seconds, current[1]))
        return oldest

    def _report(self, slow: list[Unfinished]) -> None:
        """For `status`."""
        if slow and not self._reported:
            call, peers, _, since = slow[0]
            ranks = sorted(peer for peer in peers if peer >= 0)
            self._monitor.waiting(self._backend.doing or call, monotonic() - since, ranks)
        elif self._reported and not slow:
            self._monitor.waited()
        self._reported = bool(slow)

    def _peer_failure(self) -> Cause | None:
        monitor = self._monitor
        if not (monitor.cause or monitor.departures or self._counts.leavers()):
            return None
        cause = self._counts.peer_failure(self._in_flight.needed_peers())
        return None if cause and cause.kind == "closed" else cause

    def _drain(self) -> None:
        backend = self._backend
        deadline = Deadline(min(backend.seconds, DRAIN_SECONDS))
        while oldest := self._inspect():
            if deadline.passed():
                first, peers, number, _ = oldest[0]
                call = f"destroy(), waiting for {first}"
                raise Failure(self._counts.overdue(call, deadline.seconds, peers, number))
            time.sleep(_NAP_SECONDS)
        if self._log and not (self._monitor.cause and self._monitor.cause.kind == "closed"):
            self._log.confirm(self._log.counts(), "destroy()", deadline, lambda: backend.failure)

    def _end(self) -> None:
        backend, handle = self._backend, self._backend.handle
        if backend.checks:
            backend.checks.close(backend.failure)
        clean = not backend.failure
        together = handle.binding.version >= _FIRST_VERSION_THAT_ENDS_TOGETHER
        if backend.failure and self.connected.is_set():
            self._handover.after_failure(backend.failure)
        elif clean and together and self._log:
            # An abort waits for nobody, and is harmless once no peer needs this rank.
            self._handover.after_success(DRAIN_SECONDS)
            clean = False
        else:
            self._handover.after_success(None)
        if not self._vacated(2 * SLICE):
            # A thread is blocked inside NCCL. Revoking frees the thread but not yet the memory that
            # it uses. Before NCCL 2.28 there is only the abort below, which does both at once.
            clean = False
            if self._blocking and self.connected.is_set():
                handle.revoke()
            self._vacated(PATIENCE if handle.revoked or not self._blocking else 0)
        if clean:
            clean = not self.poll_until_done(
                handle.finalize(), Deadline(RELEASE_SECONDS / 2).passed
            )
        handle.release(clean)
        self._in_flight.close()
        backend.forget()

    def _vacated(self, seconds: float) -> bool:
        """Wait for all threads to leave NCCL. `failure` or `closed` keeps others out."""
        backend, deadline = self._backend, Deadline(seconds)
        if not deadline.acquire(backend.lock):
            return False
        proxy = self._in_flight.proxy
        backend.lock.release()
        if proxy and proxy.is_alive():
            proxy.join(deadline.remaining())
        return not (proxy and proxy.is_alive())
