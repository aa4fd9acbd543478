"""The thread that starts a CUDA communicator, watches its work, and ends it.

NCCL keeps state in the thread that starts a communicator, and may block the one that ends it. So
callers do neither: they wait for this thread, under a deadline.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from stateless_pg._comm.backends.base import PATIENCE
from stateless_pg._comm.backends.library import IN_PROGRESS
from stateless_pg._comm.backends.nccl import handover
from stateless_pg._comm.backends.nccl.in_flight import Unfinished
from stateless_pg._core.deadline import SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import describe_exception
from stateless_pg._nccl.abi import UniqueId
from stateless_pg._os import threads
from stateless_pg._os.threads import Event

if TYPE_CHECKING:
    from stateless_pg._comm.backends.nccl.backend import NcclBackend

#: `destroy` lets enqueued work run this long, or the timeout if that is less, and then aborts it.
DRAIN_SECONDS = 10.0
#: How long anyone waits for NCCL to free a communicator. It may go on in the background.
RELEASE_SECONDS = 3.0
#: Work that has finished on the rank that then broke the group is about to finish here.
LAST_CHANCE_SECONDS = 0.2

#: From this version, ncclCommFinalize waits for every rank on the host.
_FIRST_VERSION_THAT_ENDS_TOGETHER = 23100

#: While a peer's `synchronize` waits to hear of this rank's calls, they are reported this often.
_PROMPT_SECONDS = 0.001
_REPORT_AFTER_SECONDS = 1.0
_SPIN_SECONDS = 0.002
_NAP_SECONDS = 0.0005


def pause(began: float) -> None:
    """Between two polls of something that usually takes microseconds."""
    if monotonic() - began < _SPIN_SECONDS:
        os.sched_yield()
    else:
        time.sleep(_NAP_SECONDS)


class Watchdog:
    def __init__(self, backend: NcclBackend) -> None:
        self.connected = Event()
        self.ending = Event()
        self._reported = False
        self._backend = backend
        self._thread: threads.Thread | None = None
        self._seen: object = None
        self._seen_since = 0.0

    def start(self, unique_id: UniqueId) -> None:
        self._thread = threads.Thread(
            target=self._live, args=(unique_id,), name="stateless-pg-watchdog", daemon=True
        )
        self._thread.start()

    def stop(self, block: bool) -> bool:
        """Returns whether nothing more is to be waited for."""
        self.ending.set()
        if self._thread and block:
            draining = 0 if self._backend.failure else min(self._backend.seconds, DRAIN_SECONDS)
            if self.connected.is_set():  # the handover needs the lifeline, which may be closed next
                self._backend.handover.done.wait(draining + handover.LONGEST_SECONDS)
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
            backend.gpu.adopt_thread()
            self._connect(unique_id)
            self._watch()
            if not backend.failure:
                self._drain()
        except Exception as error:
            text = f"CUDA failed on rank {backend.link.rank}: {describe_exception(error)}"
            cause = error.cause if isinstance(error, Failure) else Cause("nccl", text)
            if cause.kind != "closed":
                cause = backend.line.fail(cause, PATIENCE)
            backend.failure = backend.failure or cause
        finally:
            self._end()

    def _watch(self) -> None:
        log, inspection = self._backend.log, Deadline(SLICE)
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
        backend, handle = self._backend, self._backend.handle
        self._require("ncclCommInitRankConfig", handle.init(unique_id, backend.link.rank))
        if backend.blocking:
            self._require("ncclCommSplit", handle.split_blocking(backend.link.rank) or IN_PROGRESS)
            handle.become_child()
        self.connected.set()

    def _require(self, name: str, result: int) -> None:
        backend = self._backend
        if result := self.poll_until_done(result):
            raise Failure(backend.failure or backend.closed or backend.explain(name, result))

    def _inspect(self) -> list[Unfinished]:
        """Raise if the work in hand cannot finish, or return what has not finished yet."""
        backend, call_counts = self._backend, self._backend.call_counts
        backend.line.poll()
        call_counts.publish()
        if cause := self._peer_failure():
            time.sleep(LAST_CHANCE_SECONDS if backend.in_flight.unfinished() else 0)
            backend.line.poll()
            if self._peer_failure():
                raise Failure(cause)
        oldest = backend.in_flight.unfinished()
        # Without the lock, a caller is inside NCCL and sees its errors for itself.
        if (oldest or backend.capturers) and backend.lock.acquire(False):
            try:
                result = 0 if backend.proxy else backend.handle.state()
            finally:
                backend.lock.release()
            if result not in (0, IN_PROGRESS):
                raise Failure(backend.explain("enqueued work", result))
        now, seconds, current = monotonic(), backend.seconds, backend.current
        for work in oldest:
            if now - work.since >= seconds:
                raise Failure(call_counts.overdue(work.call, seconds, work.peers, work.collectives))
        backend.handover.spare_leavers()
        self._report([work for work in oldest if now - work.since >= _REPORT_AFTER_SECONDS])
        if current is not self._seen:
            self._seen, self._seen_since = current, now
        elif current and now - self._seen_since >= seconds:
            raise Failure(
                call_counts.overdue(current[0], seconds, current[1], call_counts.collectives)
            )
        return oldest

    def _report(self, slow: list[Unfinished]) -> None:
        """For `status`."""
        backend = self._backend
        if slow and not self._reported:
            call, peers, _, since = slow[0]
            ranks = sorted(peer for peer in peers if peer >= 0)
            backend.line.send(["waiting", backend.doing or call, monotonic() - since, ranks])
        elif self._reported and not slow:
            backend.line.send(["waited"])
        self._reported = bool(slow)

    def _peer_failure(self) -> Cause | None:
        backend, line = self._backend, self._backend.line
        if not (line.cause or line.left or backend.call_counts.leavers()):
            return None
        cause = backend.call_counts.peer_failure(backend.needed_peers())
        return None if cause and cause.kind == "closed" else cause

    def _drain(self) -> None:
        backend = self._backend
        deadline = Deadline(min(backend.seconds, DRAIN_SECONDS))
        while oldest := self._inspect():
            if deadline.passed():
                first = oldest[0]
                call = f"destroy(), waiting for {first.call}"
                raise Failure(
                    backend.call_counts.overdue(
                        call, deadline.seconds, first.peers, first.collectives
                    )
                )
            time.sleep(_NAP_SECONDS)
        if backend.log and not (backend.line.cause and backend.line.cause.kind == "closed"):
            backend.confirm(backend.log.counts(), "destroy()", deadline)

    def _end(self) -> None:
        backend, handle = self._backend, self._backend.handle
        if backend.checks:
            backend.checks.close(backend.failure)
        clean = not backend.failure
        together = handle.library.ncclGetRawVersion() >= _FIRST_VERSION_THAT_ENDS_TOGETHER
        if backend.failure and self.connected.is_set():
            backend.handover.after_failure(backend.failure)
        elif clean and together and backend.log:
            # An abort waits for nobody, and is harmless once no peer needs this rank.
            backend.handover.after_success(DRAIN_SECONDS)
            clean = False
        else:
            backend.handover.after_success(None)
        if not self._vacated(2 * SLICE):
            # A thread is blocked inside NCCL. Revoking frees the thread but not yet the memory that
            # it uses. Before NCCL 2.28 there is only the abort below, which does both at once.
            clean = False
            if backend.blocking and self.connected.is_set():
                handle.revoke()
            self._vacated(PATIENCE if handle.revoked or not backend.blocking else 0)
        if clean:
            clean = not self.poll_until_done(
                handle.finalize(), Deadline(RELEASE_SECONDS / 2).passed
            )
        handle.release(clean)
        backend.in_flight.close()
        backend.forget()

    def _vacated(self, seconds: float) -> bool:
        """Wait for all threads to leave NCCL. `failure` or `closed` keeps others out."""
        backend, deadline = self._backend, Deadline(seconds)
        if not deadline.acquire(backend.lock):
            return False
        proxy = backend.proxy
        backend.lock.release()
        if proxy and proxy.is_alive():
            proxy.join(deadline.remaining())
        return not (proxy and proxy.is_alive())
