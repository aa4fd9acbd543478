"""A member's asynchronous collectives and sends, which wait in lanes for their turn.

The collectives have one lane, and the sends one for each destination. A lane has a thread only
while it has calls.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

from stateless_pg._core import callers
from stateless_pg._core.call import Breakable, Call
from stateless_pg._core.deadline import GRACE, SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import describe_exception
from stateless_pg._group.client.monitor import PeerMonitor
from stateless_pg._group.protocol.messages import COLLECTIVES, STILL_USABLE
from stateless_pg._os.threads import Thread
from stateless_pg._work import Task


class MemberTask(Task):
    """A call of a group's. It keeps `owner`, and so the group, open for as long as it needs to."""

    def __init__(self, call: str, label: str, member: Breakable, owner: object) -> None:
        super().__init__(call, label)
        self.member, self.owner = member, owner

    def outcome(self) -> Any:
        if self.error and self.member.cause:
            self.member.told.note()
        return super().outcome()

    def interrupted(self, error: BaseException) -> None:
        self.member.abort(describe_exception(error))


class Job(MemberTask):
    """A collective or a send. Its `action` must not refer to `owner`, as its error would too."""

    def __init__(
        self, frame: Call, member: Breakable, owner: object, lane: int, action: Callable[[], Any]
    ) -> None:
        super().__init__(frame.name, frame.label, member, owner)
        self.lane = lane
        self.made_at = monotonic()
        self.action: Callable[[], Any] | None = action
        #: Runs when a caller is first given its error.
        self.on_heard: list[Callable[[], object]] = []
        self.is_dropped = False
        #: The last wait for it timed out or was cancelled.
        self._is_given_up = False

    def is_wanted(self) -> bool:
        """A collective that the caller has stopped waiting for may never have its peers."""
        return not (self._is_given_up and self.lane == COLLECTIVES)

    def outcome(self) -> Any:
        self.note_heard()
        return super().outcome()

    def attended(self) -> None:
        super().attended()
        self._is_given_up = False

    def left(self) -> None:
        self._is_given_up = True

    def dropped(self) -> None:
        self.is_dropped = True

    def note_heard(self) -> None:
        self.heard = True
        hooks, self.on_heard = self.on_heard, []
        for hook in hooks:
            hook()

    def error_for_later_call(self, rank: int) -> BaseException:
        assert self.error
        if not isinstance(self.error, Failure):
            return self.error
        cause = self.error.cause
        text = f"rank {rank}'s earlier {self.call} failed: {cause.text.removesuffix(STILL_USABLE)}"
        return Failure(cause._replace(text=text))


class Lanes:
    def __init__(self, monitor: PeerMonitor) -> None:
        self._monitor = monitor
        #: By lane, which is `COLLECTIVES` or a destination. The first of each is running.
        self.queues: dict[int, deque[Job]] = {}
        #: The calls that failed, and whose error no caller has been given.
        self.unheard: dict[Job, None] = {}
        self._threads: set[Thread] = set()
        self._lock = threading.RLock()

    def submit(self, job: Job) -> None:
        with self._lock:
            # With the lock, so that no send can slip in behind one that has just failed.
            if job.lane != COLLECTIVES:
                self.report(job.lane)
            if queue := self.queues.get(job.lane):
                queue.append(job)
            else:
                self._open_lane(job)

    def ahead_of(self, lane: int) -> list[Job]:
        """What a call that is made now must wait for: its lane, and for a collective, all."""
        with self._lock:
            queues = self.queues.copy().items()
            return [queue[-1] for each, queue in queues if queue and lane in (each, COLLECTIVES)]

    def pending(self) -> list[Job]:
        with self._lock:
            return [job for queue in self.queues.copy().values() for job in queue.copy()]

    def report(self, lane: int | None) -> None:
        """Raise an unheard error, if nobody can wait for it, or a call in `lane` relies on it."""
        for job in list(self.unheard):
            if job.is_dropped or (job.lane != COLLECTIVES and lane in (job.lane, COLLECTIVES)):
                job.note_heard()
                raise job.error_for_later_call(self._monitor.rank)

    def last_report(self) -> BaseException | None:
        """At the end, the first error that came unheard since this thread last knew of one."""
        jobs, self.unheard = list(self.unheard), {}
        told = self._monitor.told.get(callers.current(), -math.inf)
        errors = (
            job.error_for_later_call(self._monitor.rank) for job in jobs if job.made_at > told
        )
        return next(errors, None)

    def drain(self) -> None:
        """Before closing. Each call has a timeout, and one that fails ends all those behind it."""
        if threading.current_thread() in self._threads or self._is_in_the_middle():
            return
        patience = Deadline(math.inf)
        for job in sorted(self.pending(), key=Job.is_wanted, reverse=True):
            while not (job.poll() or patience.passed()):
                if self._monitor.cause or not job.is_wanted():
                    patience.at = min(patience.at, monotonic() + GRACE)
                job.poll(SLICE)

    def start_thread(self, name: str, target: Callable[[], None]) -> None:
        thread = Thread(target=target, name=f"stateless-pg-{name}", daemon=True)
        thread.start()
        with self._lock:
            self._threads = {each for each in self._threads if each.is_alive()} | {thread}

    def join(self) -> None:
        """Once the member has left, which ends every call."""
        patience = Deadline(GRACE)
        for thread in self._threads - {threading.current_thread()}:
            thread.join(patience.remaining())

    def _is_in_the_middle(self) -> bool:
        """Whether this is a signal's handler whose thread has the lock, which every lane needs."""
        try:
            threading.Condition(self._lock).notify()
        except RuntimeError:
            return False
        return True

    def _open_lane(self, job: Job) -> None:
        queue, runner = deque([job]), threading.Lock()
        try:
            self.queues[job.lane] = queue
            self.start_thread("lane", lambda: self._run(queue, runner))
        except BaseException:
            if runner.acquire(False):  # no thread will run it, and nobody has its `Work`
                self.queues.pop(job.lane, None)
            raise

    def _run(self, queue: deque[Job], runner: threading.Lock) -> None:
        more = runner.acquire(False)
        while more:
            more = self._run_first(queue)

    def _run_first(self, queue: deque[Job]) -> bool:
        job = queue[0]
        result, error = _attempt(job)
        with self._lock:
            ended = [queue.popleft()]
            # The sends behind a failed one would leave a gap in what their receiver gets.
            if error and job.lane != COLLECTIVES:
                ended += queue
                queue.clear()
            # Noted before the lane goes, as a plain call looks at both without the lock.
            if error and not (isinstance(error, Failure) and error.cause.kind == "closed"):
                self._keep_unheard(ended, error)
            if not (more := bool(queue)):
                del self.queues[job.lane]
        for each in ended:
            each.action = each.owner = None
            if error:
                each.fail(error)
            else:
                each.finish(result)
        return more

    def _keep_unheard(self, jobs: list[Job], error: BaseException) -> None:
        """They share one error, so hearing it from any of them will do."""
        first = jobs[0]
        for job in jobs:
            job.error = error
            job.on_heard.append(lambda: self.unheard.pop(first, None))
        self.unheard[first] = None


def _attempt(job: Job) -> tuple[Any, BaseException | None]:
    assert job.action
    try:
        return job.action(), None
    except Failure as failure:
        return None, Failure(failure.cause)  # a traceback would hold the message
    except BaseException as error:
        Call(job.call, job.label, job.member).failed(error)
        return None, error


def held_up(rank: int, job: Job, seconds: float) -> Cause:
    """For a call that ran out of time behind `job`, a send that waits for room."""
    text = (
        f"rank {rank} timed out after {seconds:g} s behind its earlier {job.call}, as rank "
        f"{job.lane} has yet to receive what was sent before that"
    )
    return Cause("timeout", text, (job.lane,))
