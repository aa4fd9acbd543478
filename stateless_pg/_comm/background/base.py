"""What asynchronous calls share on every device: who waits for them, and who has stopped."""

from __future__ import annotations

import abc
import sys
from collections.abc import Sequence
from time import monotonic
from typing import Any

from stateless_pg._comm.backends.base import Backend
from stateless_pg._comm.plan.footprint import Footprint
from stateless_pg._comm.plan.steps import Plan
from stateless_pg._core.deadline import SLICE
from stateless_pg._core.failure import EXITING, Cause, Failure, abort_reason
from stateless_pg._core.text import describe_exception
from stateless_pg._work import Task


class Job(Task):
    """One call, or one group of calls, from when it is made until it has ended."""

    def __init__(self, call: str, label: str, plans: Sequence[Plan], owner: object) -> None:
        super().__init__(call, label)
        for plan in plans:
            plan.pin()
        self.plans = plans
        self.footprint = Footprint(plans)
        #: The communicator, which would close if it were collected.
        self.owner = owner
        self.made = monotonic()
        #: Whether its caller has gone on, rather than waiting in the call.
        self.asynchronous = False
        self.grouped = False
        #: On a GPU, how it was enqueued.
        self.launch: object = None

    def release(self) -> None:
        self.plans, self.footprint, self.owner = (), Footprint(()), None

    def _end(self) -> None:
        self.release()
        super()._end()


class Ticket(Task):
    """What one `Work` stands for: some or all of a job's plans."""

    def __init__(self, call: str, plans: Sequence[Plan], background: Background) -> None:
        super().__init__(call, background.backend.monitor.label)
        self.plans = plans
        self.poll_seconds = background.poll_seconds
        self.job: Job | None = None
        self._background = background

    def follow(self, job: Job) -> None:
        self.job = job
        self.result = self.plans[0].result
        job.when_done(self._job_ended)

    def poll(self, seconds: float = 0.0) -> bool:
        if not self.job:
            return super().poll()
        self._background.poll(self.job, seconds)
        return self.job.poll()

    def needs_waiting(self) -> bool:
        return self._background.backend.gpu is None or self.call == "barrier"

    def outcome(self) -> Any:
        self.plans = ()
        if self.job and not self.error:
            try:
                self._background.hand_over(self.job)
                self.error = self.job.error
            except Failure as failure:
                self.error = failure
        if isinstance(self.error, Failure):
            self._background.backend.monitor.told.note()
        return super().outcome()

    def attended(self) -> None:
        super().attended()
        if not (self.job or self.poll()):
            raise ValueError(f"this {self.call} is held until group_end(); wait for it after that")
        self._background.take_back(self)

    def left(self) -> None:
        if self.plans:
            self._background.note_left(self)

    def interrupted(self, error: BaseException) -> None:
        self._background.backend.abort(describe_exception(error))

    def dropped(self) -> None:
        """Nobody can learn now when its output is written, or that it took a message."""
        if self._background.take_back(self) and any(plan.written for plan in self.plans):
            self._background.backend.abort(
                f"a wait for {self.call} timed out or was cancelled, and its Work was dropped; "
                "the call goes on after such a wait, so keep the Work and wait for it again"
            )

    def _job_ended(self) -> None:
        assert self.job
        self.error = self.job.error
        self._end()


class Background(abc.ABC):
    """While it has anything `pending`, plain calls come here too, so that all keep their order."""

    poll_seconds: float | None = None

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        #: The unfinished jobs, oldest first, and the tickets whose last wait was given up. One
        #: table, as the fast path looks at it for every call.
        self.pending: dict[Job | Ticket, None] = {}
        #: Those tickets alone, as every call looks through them.
        self._left: dict[Ticket, None] = {}
        #: The first job that failed: why, and when it was made.
        self._failed: tuple[Cause, float] | None = None

    @abc.abstractmethod
    def start(self, job: Job) -> None:
        """Take the job on, and return without waiting for peers."""

    @abc.abstractmethod
    def see_through(self, job: Job) -> None:
        """Do for a job that has been started what a plain call does before it returns."""

    @abc.abstractmethod
    def settle(self) -> None:
        """Return once the backend has been given every job, or they have failed."""

    @abc.abstractmethod
    def wind_up(self) -> list[Job]:
        """Before an orderly close, limit the jobs' time, and return those to wait for."""

    def poll(self, job: Job, seconds: float) -> None:
        job.poll(seconds)

    def hand_over(self, job: Job) -> None:
        """The calling thread is about to use the job's results."""
        return

    def stop(self, block: bool) -> None:
        """After the backend has closed."""
        return

    def jobs(self) -> list[Job]:
        return [each for each in list(self.pending) if isinstance(each, Job)]

    def left(self) -> list[Ticket]:
        return list(self._left)

    def note_left(self, ticket: Ticket) -> None:
        self._left[ticket] = self.pending[ticket] = None

    def take_back(self, ticket: Ticket) -> bool:
        """Returns whether it had been left."""
        self.pending.pop(ticket, None)
        return self._left.pop(ticket, True) is None

    def refuse_retry(self, plan: Plan) -> None:
        """A call made again after a timeout would take the next message, or reduce twice."""
        for ticket in self.left():
            earlier = ticket.plans
            receives = plan.call == "recv" and any(each.lane == plan.lane for each in earlier)
            if receives or Footprint(earlier).meets(Footprint((plan,))):
                shared = "receives from the same rank" if receives else "uses the same memory"
                raise ValueError(
                    f"{plan.call} cannot be made yet: a wait for an earlier {ticket.call}, which "
                    f"{shared}, timed out or was cancelled; that call goes on, so wait for its "
                    "Work again"
                )

    def await_rivals(self, plan: Plan) -> None:
        """On the CPU, wait for the jobs that would hold `plan` up because of its memory."""
        footprint = Footprint((plan,))
        for job in self.jobs():
            if job.footprint.meets(footprint):
                self._wait(job)

    def before_close(self, cause: Cause) -> None:
        dying = cause is EXITING and abort_reason(
            sys.exc_info()[1] or getattr(sys, "last_value", None)
        )
        if self.pending and not (dying or self.backend.failure):
            for job in self.wind_up():
                self._wait(job)

    def check_heard(self) -> None:
        """Raise a job's failure, unless a caller has been told of one since it was made."""
        told = self.backend.monitor.told
        if self._failed and not any(when > self._failed[1] for when in list(told.values())):
            told.note()
            raise Failure(self._failed[0])

    def disown(self) -> None:
        self._failed = None

    def _refuse_if_broken(self) -> None:
        if cause := self.backend.known_failure():
            self.backend.monitor.told.note()
            raise Failure(cause)

    def _wait(self, job: Job) -> None:
        """It needs no deadline, as every job has one."""
        try:
            while not job.poll():
                self.poll(job, SLICE)
        except BaseException as error:
            self.backend.abort(describe_exception(error))
            raise

    def _finish(self, job: Job) -> None:
        self.pending.pop(job, None)
        job.finish(None)

    def _fail(self, job: Job, cause: Cause) -> None:
        if job.asynchronous and cause.kind != "closed":
            self._failed = self._failed or (cause, job.made)
        self.pending.pop(job, None)
        job.fail(Failure(cause))
