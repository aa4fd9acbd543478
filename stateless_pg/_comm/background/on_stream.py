"""On a GPU: jobs are enqueued on the communicator's own stream, and a wait orders the caller's.

NCCL runs a communicator's calls one after another, so a send and a receive that cross finish only
in one group. Transfers are therefore held back, and enqueued together when anything needs them.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from stateless_pg._comm.backends.base import Backend
from stateless_pg._comm.background.base import Background, Job
from stateless_pg._comm.cuda import Event, Gpu, Stream
from stateless_pg._comm.plan.steps import COLLECTIVES
from stateless_pg._core import callers
from stateless_pg._core.callers import Caller
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure, aborted
from stateless_pg._core.text import describe_exception
from stateless_pg._os import threads

#: Transfers are enqueued once no other has joined them for this long.
HOLD_SECONDS = 0.25
_NAP_SECONDS = 0.0002


@dataclass
class _Launch:
    event: Event
    thread: Caller
    #: Then it runs at each replay, and CUDA cannot say whether it has.
    captured: bool


class OnStream(Background):
    poll_seconds = 0.001

    def __init__(self, backend: Backend, gpu: Gpu) -> None:
        super().__init__(backend)
        self._gpu = gpu
        self._stream: Stream | None = None
        self._lock = threading.RLock()
        self._held: list[Job] = []
        self._held_until: Deadline | None = None
        self._timer: threads.Thread | None = None
        self._stopped = threads.Event()

    def start(self, job: Job) -> None:
        gpu = self._gpu
        with self._lock, gpu.guard():
            self._refuse_if_broken()
            self._forget_finished()
            transfers = all(plan.lane != COLLECTIVES for plan in job.plans)
            if not transfers or any(job.footprint.meets(held.footprint) for held in self._held):
                self._launch_held()
            stream = self._stream = self._stream or gpu.new_stream()
            stream.wait_stream(gpu.current_stream())
            gpu.keep_until_done([each for plan in job.plans for each in plan.tensors()], stream)
            self.pending[job] = None
            self._held.append(job)
            if transfers and job.asynchronous and not job.grouped:
                self._hold(timed=not gpu.is_capturing())
            else:
                self._launch_held()

    def see_through(self, job: Job) -> None:
        self.hand_over(job)
        if job.error:
            raise job.error

    def settle(self) -> None:
        with self._lock:
            self._launch_held()
        for ticket in self.left():
            self.take_back(ticket)

    def wind_up(self) -> list[Job]:
        """The watchdog then sees them through."""
        with self._lock, contextlib.suppress(Failure):
            self._launch_held()
        return []

    def poll(self, job: Job, seconds: float) -> None:
        deadline = Deadline(seconds)
        while not job.poll():
            with self._lock, contextlib.suppress(Failure):  # the job has it
                if job in self._held:
                    self._launch_held()
                self._update(job)
            if job.poll() or deadline.passed():
                return
            time.sleep(_NAP_SECONDS)

    def hand_over(self, job: Job) -> None:
        if job.poll():
            return
        self._refuse_if_broken()
        launch = job.launch
        assert isinstance(launch, _Launch)
        self._gpu.current_stream().wait_event(launch.event)
        self.pending.pop(job, None)
        if launch.thread != callers.current():  # so that this thread is told if it fails
            self.backend.follow_copies()

    def stop(self, block: bool) -> None:
        self._stopped.set()
        timer = self._timer
        if block and timer and timer.is_alive() and timer is not threading.current_thread():
            timer.join(HOLD_SECONDS)

    def _hold(self, timed: bool) -> None:
        self._held_until = Deadline(HOLD_SECONDS) if timed else None
        if timed and not self._timer:
            timer = threads.Thread(target=self._keep_time, name="stateless-pg-async", daemon=True)
            timer.start()
            self._timer = timer

    def _keep_time(self) -> None:
        self._gpu.adopt_thread()
        while True:
            with self._lock:
                until = self._held_until
                if until is None or until.passed() or self._stopped.is_set():
                    if until:
                        with contextlib.suppress(Exception):  # the jobs have it
                            self._launch_held()
                        self.backend.monitor.told.pop(callers.current(), None)
                    self._timer = None
                    return
            self._stopped.wait(until.remaining())

    def _launch_held(self) -> None:
        jobs, self._held, self._held_until = self._held, [], None
        if not jobs:
            return
        try:
            launch = self._launch(jobs)
        except BaseException as error:
            if isinstance(error, Failure):
                cause = error.cause
            else:
                cause = aborted(self.backend.monitor.rank, describe_exception(error))
            self._give_up(jobs, cause)
            raise
        for job in jobs:
            job.launch = launch
            job.release()

    def _give_up(self, jobs: Sequence[Job], cause: Cause) -> None:
        if not (self.backend.failure or self.backend.closed):
            self.backend.give_up(cause)
        for job in jobs:
            self._fail(job, cause)

    def _launch(self, jobs: Sequence[Job]) -> _Launch:
        gpu, stream = self._gpu, self._stream
        assert stream
        if closed := self.backend.closed:
            raise Failure(closed)
        call = ", ".join(dict.fromkeys(job.call for job in jobs))
        with gpu.using(stream):
            self.backend.perform(call, [plan for job in jobs for plan in job.plans])
            return _Launch(stream.record_event(), callers.current(), gpu.is_capturing())

    def _update(self, job: Job) -> bool:
        """End the job if it is over. An abort ends kernels too, so the failure is read last."""
        launch = job.launch
        if job.poll() or not isinstance(launch, _Launch):
            return job.poll()
        with self._gpu.guard():
            over = not self._gpu.is_capturing() and (launch.captured or launch.event.query())
        if cause := self.backend.failure or (not over and self.backend.closed):
            self._fail(job, cause)
        elif over:
            self._finish(job)
        return job.poll()

    def _forget_finished(self) -> None:
        for job in self.jobs():
            if not self._update(job):
                return
