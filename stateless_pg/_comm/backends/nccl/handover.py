"""What must happen before a communicator on a GPU is aborted.

An aborted kernel ends as if it had succeeded, and can let its neighbours' kernels do the same. So
no rank aborts until, on every rank, each thread that could read such an output has the error: from
a call of ours, or else as an asynchronous exception. Until the abort, it cannot get at the output.
"""

from __future__ import annotations

import time

from stateless_pg._comm.backends.base import Backend
from stateless_pg._comm.backends.call_counts import EVERYONE, CallCounts
from stateless_pg._comm.backends.nccl.call_log import CallLog
from stateless_pg._comm.backends.nccl.in_flight import InFlight
from stateless_pg._comm.backends.nccl.readers import Readers
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, aborted
from stateless_pg._group import PeerMonitor
from stateless_pg._os import lifetime
from stateless_pg._os.threads import Event

#: How long a thread that is not seen to wait for the GPU has to make a call of ours.
HOLD_SECONDS = 5.0
#: How long it has where holding back protects nothing, or cannot be agreed with the other ranks.
_GRACE_SECONDS = 0.3
#: A rank whose watchdog has said nothing for this long is frozen, and is not waited for.
_SILENCE_SECONDS = 0.6
#: How long the peers of a spoilt communicator get to tell their threads. Their word may never come,
#: as in a mesh each rank can be waiting for the next.
_SPOILT_SECONDS = 1.0
#: No handover takes longer, unless a rank is frozen in the middle of it.
LONGEST_SECONDS = HOLD_SECONDS + _SPOILT_SECONDS + 2 * _SILENCE_SECONDS
#: A thread may have learnt of a failure this long before the watchdog acts on it.
_NOTICE_SECONDS = 1.0
_NAP_SECONDS = 0.01


class Handover:
    def __init__(
        self,
        backend: Backend,
        monitor: PeerMonitor,
        in_flight: InFlight,
        call_counts: CallCounts,
        log: CallLog | None,
        comm_id: int,
    ) -> None:
        self.backend, self.monitor, self.in_flight = backend, monitor, in_flight
        self._call_counts, self._log = call_counts, log
        self.readers = Readers(monitor.told)
        #: Set once an abort here can harm no rank.
        self.done = Event()
        self._comm_id = comm_id
        self._heard = monitor.news_of(comm_id).words
        self._hurried = False
        self._spared: set[int] = set()
        #: Other communicators, whose calls are queued behind those that failed.
        self._spoilt: set[Handover] = set()
        #: In one of those, the first failure and its group's label.
        self.origin: tuple[Cause, str] | None = None

    def after_failure(self, cause: Cause) -> None:
        try:
            self._say("leaving")
            self._say("holding")
            self._tell_readers(cause)
            self._await_spoilt()
            self._say("safe")
            self._await_peers(HOLD_SECONDS + _SPOILT_SECONDS, cause)
        finally:
            self.done.set()

    def hurry(self) -> None:
        """Have every rank tell its threads now."""
        self._hurried = True
        self._say("hurry")

    def after_success(self, seconds: float | None) -> None:
        """Given `seconds`, wait that long for the peers to finish the calls that need this rank."""
        if seconds is not None:
            self._say("leaving")
        self._say("safe")
        if seconds is not None:
            self._await_peers(seconds, None)
        self.done.set()

    def spare_leavers(self) -> None:
        """Let ranks that have destroyed the communicator go, once no call here needs them."""
        if leavers := self._call_counts.leavers() - self._spared:
            needed = self.in_flight.peers()
            if free := set() if EVERYONE in needed else leavers - needed:
                self._spared |= free
                self._say(sorted(free))
            if free != leavers:
                self._say("holding")

    def _tell_readers(self, cause: Cause) -> None:
        work, readers = self.in_flight, self.readers
        grace, hold = Deadline(_GRACE_SECONDS), Deadline(HOLD_SECONDS)
        if cause.kind == "mismatch" and self._log:  # such calls finish, with the wrong data
            readers.add(self._log.doubtful_threads())
        for thread, when in work.capturers.copy().items():  # it may have replayed until now
            readers.add([(thread, when), (thread, time.monotonic() - _NOTICE_SECONDS)])
        while True:
            current = work.current  # first, as its thread looks for a failure after clearing it
            readers.add(work.makers())
            threads = readers.untold() - {work.closer, current and current[2]}
            self._spoil_later_calls(cause)
            if not threads:
                return
            self.monitor.poll()
            unheld = cause.kind == "mismatch" or self._is_unguided(cause)
            if readers.wait_in_cuda(threads) or hold.passed():
                self.hurry()
            elif not ("hurry" in self._heard or (unheld and grace.passed())):
                time.sleep(_NAP_SECONDS)
                continue
            first, label = self.origin or (cause, self.monitor.label)
            for thread in threads:
                readers.interrupt(thread, first.error("an enqueued call", label))

    def _spoil_later_calls(self, cause: Cause) -> None:
        """They would pass garbage on to ranks that know nothing of this failure."""
        label = self.monitor.label
        for other in [getattr(each, "handover", None) for each in lifetime.tracked()]:
            if other is self or other in self._spoilt or not isinstance(other, Handover):
                continue
            # A replay is not seen. It may share a graph with the failed call, or follow unawares.
            replayers = self.in_flight.capturers.keys() | self.readers.interrupted
            if not replayers.isdisjoint(other.in_flight.capturers) or any(
                self.readers.made_unawares(*maker) for maker in other.in_flight.makers()
            ):
                self._spoilt.add(other)
                if not other.backend.failure:
                    other.origin = self.origin or (cause, label)
                # One error tells a thread of both.
                self.readers.sources.append(other.monitor.told)
                other.readers.sources.append(self.monitor.told)
                reason = f"its calls came behind a failed one on {label}: {cause.text}"
                own = aborted(other.monitor.rank, reason)
                other.backend.failure = other.backend.failure or other.monitor.fail(own, 0)
                other.backend.release(clean=False)

    def _await_spoilt(self) -> None:
        """Any rank's abort of this communicator could set their kernels going."""
        patience = Deadline(_SPOILT_SECONDS)
        for other in self._spoilt:
            other.hurry()
        for other in self._spoilt:
            other.monitor.wait(other.is_clear, patience.at)

    def _await_peers(self, seconds: float, cause: Cause | None) -> None:
        monitor, silence = self.monitor, Deadline(_SILENCE_SECONDS)
        if not monitor.wait(self.is_clear, silence.at):
            self._say("impatient")
            if monitor.announced or not cause:  # or the server is frozen, and will not answer
                monitor.wait(self.is_clear, silence.at + seconds)
        if monitor.lost and not self.is_clear() and (not cause or self._is_unguided(cause)):
            # The others' grace runs out meanwhile. If this rank has merely left, they are holding.
            holding = cause and monitor.lost.kind == "closed" and not self._hurried
            time.sleep(silence.remaining() + seconds * bool(holding))

    def is_clear(self) -> bool:
        return "clear" in self._heard

    def _is_unguided(self, cause: Cause) -> bool:
        """Whether other ranks may abort with no coordinator to make them wait for this one."""
        monitor = self.monitor
        dead = set(cause.ranks) if cause.kind == "lost" else set()
        return monitor.world_size > len(dead | {monitor.rank}) and (
            not monitor.has_coordinator or monitor.lost is not None or not monitor.announced
        )

    def _say(self, word: str | list[int]) -> None:
        self.monitor.say(self._comm_id, word)
