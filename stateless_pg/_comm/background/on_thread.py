"""On the CPU: one thread holds the backend while there are jobs, and runs them side by side."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from stateless_pg._comm.backends.base import DRAIN_SECONDS, Backend, Overlapping
from stateless_pg._comm.background.base import Background, Job
from stateless_pg._comm.background.schedule import Entry, Schedule
from stateless_pg._comm.plan.steps import COLLECTIVES
from stateless_pg._core import callers
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure, aborted, timed_out
from stateless_pg._core.text import describe_exception
from stateless_pg._os.threads import Event, Thread

#: An idle thread stays this long for the next job.
_LINGER_SECONDS = 1.0
_STOP_SECONDS = 3.0


class _Phase(NamedTuple):
    ended: Callable[[], bool]
    deadline: Deadline


class OnThread(Background):
    def __init__(self, backend: Backend, driver: Overlapping) -> None:
        super().__init__(backend)
        self._driver = driver
        self._inbox: deque[Job] = deque()
        self._news = Event()
        #: Held for as long as a thread is bound to look at the inbox. Nobody waits for it.
        self._staffed = threading.Lock()
        self._thread: Thread | None = None
        #: Set once the communicator is closing: until when the jobs may run.
        self._last_call: Deadline | None = None
        # The rest is the thread's own.
        self._schedule = Schedule()
        self._running: dict[Entry, _Phase] = {}
        self._owner: object = None

    def start(self, job: Job) -> None:
        self._refuse_if_broken()
        try:
            self.pending[job] = None
            self._inbox.append(job)
            if self._staffed.acquire(False):
                self._thread = Thread(target=self._live, name="stateless-pg-async", daemon=True)
                self._thread.start()
            else:
                self._news.set()
                self._driver.wake()
        except BaseException as error:
            self.backend.abort(describe_exception(error))
            self._fail(job, self._cause_of(error))
            raise

    def see_through(self, job: Job) -> None:
        self._wait(job)
        if isinstance(job.error, Failure):
            self.backend.monitor.told.note()
            raise Failure(job.error.cause)

    def settle(self) -> None:
        for job in self.jobs():
            self._wait(job)
        for ticket in self.left():
            self.take_back(ticket)

    def wind_up(self) -> list[Job]:
        if threading.current_thread() is self._thread:  # in a finaliser
            return []
        self._last_call = self._last_call or Deadline(min(self.backend.seconds, DRAIN_SECONDS))
        given_up = {ticket.job for ticket in self.left()}
        return [job for job in self.jobs() if job.asynchronous and job not in given_up]

    def before_close(self, cause: Cause) -> None:
        super().before_close(cause)
        if not self.jobs():  # it may hold the backend a moment longer, as if in a call
            self.stop(block=True)

    def stop(self, block: bool) -> None:
        self._last_call = self._last_call or Deadline(DRAIN_SECONDS)
        self._news.set()
        thread = self._thread
        if block and thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join(_STOP_SECONDS)

    def _live(self) -> None:
        while True:
            self._news.clear()
            if self._inbox:
                self._take_a_turn()
            elif self._last_call or not self._news.wait(_LINGER_SECONDS):
                self._staffed.release()
                if not (self._inbox and self._staffed.acquire(False)):
                    return

    def _take_a_turn(self) -> None:
        """A job fails only once the backend has let go of its memory."""
        backend = self.backend
        try:
            backend.guard(self._serve)
        except BaseException as error:
            cause = self._cause_of(error)
            if not (backend.failure or backend.closed):  # it timed out behind another thread
                backend.give_up(cause)
            backend.monitor.told.pop(callers.current(), None)  # this thread is nobody's caller
            self._inbox.clear()
            self._schedule, self._running = Schedule(), {}
            for job in self.jobs():
                self._fail(job, cause)
        self._owner = None  # outside the backend's lock, as this may close it

    def _cause_of(self, error: BaseException) -> Cause:
        if isinstance(error, Failure):
            return error.cause
        return self.backend.failure or aborted(self.backend.monitor.rank, describe_exception(error))

    def _serve(self) -> None:
        self._begin_ready()
        while self._running:
            entry, phase = next(iter(self._running.items()))  # its deadline is the nearest
            self.backend.wait(
                entry.job.call,
                partial(self._advance, entry, phase),
                partial(self._obstacle, entry),
                phase.deadline,
                partial(self._overdue, entry),
            )

    def _advance(self, entry: Entry, phase: _Phase) -> bool:
        try:
            self._driver.advance(entry.job.call)
        finally:
            ended = self._collect()
        if ended or self._inbox:
            self._begin_ready()
        return self._running.get(entry) is not phase

    def _begin_ready(self) -> None:
        while self._inbox:
            job = self._inbox.popleft()
            self._owner = job.owner
            self._schedule.add(job)
        for entry in self._schedule.ready():
            if not entry.begun:
                entry.begun = True
                if cause := self.backend.known_failure():
                    raise Failure(cause)
                for plan in entry.job.plans:
                    plan.check_storage()
                    plan.stage()
            ended = self._driver.begin(entry.job.call, entry.phases[0])
            self._running[entry] = _Phase(ended, Deadline(self.backend.seconds))

    def _collect(self) -> bool:
        ended = [entry for entry, phase in self._running.items() if phase.ended()]
        for entry in ended:
            del self._running[entry]
            if self._schedule.end_phase(entry):
                for plan in entry.job.plans:
                    plan.unstage()
                self._finish(entry.job)
        return bool(ended)

    def _obstacle(self, entry: Entry) -> Cause | None:
        cause, last_call = self._driver.peer_failure(), self._last_call
        if cause is None and last_call and last_call.passed():
            call = f"destroy(), waiting for {entry.job.call}"
            return self._overdue(entry, call, last_call.seconds)
        return cause

    def _overdue(self, entry: Entry, call: str, seconds: float) -> Cause:
        """The backend would name the ranks that other jobs wait for, too."""
        if COLLECTIVES in entry.lanes:
            return self.backend.overdue(call, seconds)
        late = [peer for peer in self.backend.awaited() if {2 * peer, 2 * peer + 1} & entry.lanes]
        return timed_out(self.backend.monitor.rank, call, seconds, late)
