"""What every backend shares: one call at a time, waiting, failing and closing."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from stateless_pg._comm.cuda import Gpu
from stateless_pg._comm.options import Options
from stateless_pg._comm.plan import dtypes
from stateless_pg._comm.plan.steps import COLLECTIVES, Plan, Step, phases_of
from stateless_pg._core.deadline import GRACE, LEAST_GRACE, PATIENCE, SLICE, Deadline
from stateless_pg._core.failure import FORKED, Cause, Failure, aborted, overlapped
from stateless_pg._core.text import describe_exception
from stateless_pg._group import Bootstrap, PeerMonitor
from stateless_pg._nccl.library import NCCLLibrary
from stateless_pg._os import lifetime
from stateless_pg._os.threads import is_only_caller
from stateless_pg._work import Task

DESTROYED = Cause("closed", "the communicator was destroyed in this process; make a new one")

REPORT_AFTER_SECONDS = 1.0
#: `destroy` lets unfinished work run this long, or the timeout if that is less, and then aborts it.
DRAIN_SECONDS = 10.0
#: In `Backend.fast_lane`, when no call is on the fast path.
_NO_LANE = -2

_T = TypeVar("_T")
_log = logging.getLogger("stateless_pg")


class FastCalls(NamedTuple):
    """What fast_path.py needs of a backend, in order to call its library directly."""

    cell: ctypes.c_void_p
    functions: Mapping[str, Any]
    wait_result: Callable[[str, int, Callable[[], Cause | None]], None]
    #: On a GPU, where csrc/python/ledger.h notes each call.
    ledger: object = None
    #: Objects and their attributes. While any of those is true, every call goes by the planner.
    news: Sequence[tuple[object, str]] = ()


class Overlapping(Protocol):
    """A CPU backend, as background/on_thread.py drives it. All but `wake` need `guard`."""

    def begin(self, call: str, steps: Sequence[Step]) -> Callable[[], bool]:
        """Start steps beside those on other lanes. Returns what tells whether they have ended."""

    def advance(self, call: str) -> None:
        """Carry on with all, until some have ended, or for a slice. Raise if any has failed."""

    def wake(self) -> None:
        """From any thread: have the current or the next `advance` return soon."""

    def peer_failure(self) -> Cause | None: ...


class Unfinished(Protocol):
    """A communicator's asynchronous calls, which end with its backend. See background/base.py."""

    def wind_up(self) -> Sequence[Task]: ...

    def before_close(self, cause: Cause) -> None: ...

    def stop(self, block: bool) -> None: ...

    def check_heard(self) -> None: ...

    def disown(self) -> None: ...


class Backend(abc.ABC):
    """Its methods raise `Failure`. A failure breaks the group and frees what the backend holds."""

    name: str
    natives = dtypes.ALL
    gpu: Gpu | None = None
    #: The address by which the peers reach this rank, if the backend chose one.
    host: str | None = None
    background: Unfinished | None = None

    def __init__(
        self, monitor: PeerMonitor, options: Options, library: NCCLLibrary, comm_id: int | None
    ) -> None:
        """`comm_id` is the same on every rank, or None if some ranks may not be ours."""
        self.monitor = monitor
        self.library = library
        self.seconds = options.seconds
        #: Set once this process has closed it.
        self.closed: Cause | None = None
        #: Set once a call, or work that a call enqueued, has failed.
        self.failure: Cause | None = None
        self.lock = threading.Lock()
        #: The lanes on which some thread is making a call, or waiting its turn to.
        self.claims: dict[int, int] = {}
        #: The same for the fast path, which takes `_NO_LANE` in it as word of an overlap.
        self.fast_lane = ctypes.c_long(_NO_LANE)
        #: How many calls have been begun, either way, and the id of the last one's thread.
        self.calls = ctypes.c_long(0)
        self.last_thread = ctypes.c_ulong(0)
        #: Set once two threads have been on one lane.
        self.overlap: Cause | None = None
        #: The user's call, where the communicator's own are only its steps.
        self.doing: str | None = None
        #: While this rank has not arrived, the pending call's clock stands still.
        self.awaited_root: int | None = None
        self._comm_id = comm_id or 0
        self._heard = monitor.news_of(self._comm_id)
        #: How many collectives have had a root that announces itself.
        self._announced = 0
        #: Once a call has run out of time, until when the coordinator may still say why.
        self._grace_ends = math.inf
        monitor.dependents.add(self)
        lifetime.track(self, lifetime.MEMBERS)
        monitor.watch()

    @abc.abstractmethod
    def connect(self, bootstrap: Bootstrap, deadline: Deadline) -> None:
        """Return once every rank is connected."""

    @abc.abstractmethod
    def execute(self, call: str, steps: Sequence[Step]) -> None:
        """Do or enqueue the steps, which progress together. Called through `guard`."""

    @abc.abstractmethod
    def release(self, clean: bool) -> None:
        """Free everything, with the lock held. It may be called again."""

    @property
    def comm_pointer(self) -> int | None:
        return None

    def fast_calls(self) -> FastCalls | None:
        return None

    def run(self, plans: Sequence[Plan], make: Callable[..., None], *arguments: Any) -> None:
        """Have `make` make the call, while this thread has the plans' lanes."""
        with self.claiming({plan.lane for plan in plans}):
            self.calls.value += 1
            self.last_thread.value = threading.get_ident()
            make(*arguments)
            if self.overlap:
                raise Failure(self.overlap)

    def perform(self, call: str, plans: Sequence[Plan]) -> None:
        self.guard(self._stage_and_carry_out, call, plans)
        if staged := [plan for plan in plans if plan.after]:
            for plan in staged:
                plan.unstage()
            self.follow_copies()

    def _stage_and_carry_out(self, call: str, plans: Sequence[Plan]) -> None:
        for plan in plans:
            plan.stage()
        self.carry_out(call, plans)

    @contextlib.contextmanager
    def claiming(self, lanes: Iterable[int]) -> Iterator[None]:
        """Fail the group if another thread is on one of `lanes`, or comes to one meanwhile."""
        claims, own = self.claims, threading.get_ident()
        new = [lane for lane in lanes if claims.get(lane) != own]
        try:
            for lane in new:
                if claims.setdefault(lane, own) != own or lane == self.fast_lane.value:
                    raise self._overlap_on(lane)
            yield
        finally:
            for lane in new:
                if claims.get(lane) == own:
                    del claims[lane]

    def _overlap_on(self, lane: int) -> Failure:
        if self.closed:
            return Failure(self.closed)
        calls = ("sends to one rank", "receives from one rank")[lane % 2]
        cause = overlapped(self.monitor.rank, "collective calls" if lane == COLLECTIVES else calls)
        self.overlap = self.failure or self.monitor.cause or cause
        self.fast_lane.value = _NO_LANE
        self.give_up(cause)
        return Failure(self.overlap)

    def carry_out(self, call: str, plans: Sequence[Plan]) -> None:
        for steps in phases_of(plans):
            self.execute(call, steps)

    def follow_copies(self) -> None:
        """Results have just been copied into place. On the CPU that means that they are there."""
        return

    def synchronize(self) -> None:
        self.in_turn(_nothing)
        try:
            cause = self.closed or self.failure or self.monitor.poll()
        except BaseException as error:
            self.abort(describe_exception(error))
            raise
        # A host that left once the work was done has spoilt nothing.
        if cause and (
            cause is self.failure or cause is self.closed or cause is not self.monitor.lost
        ):
            self.monitor.told.note()
            raise Failure(cause)

    def suspend(self) -> None:
        self.guard(_nothing)

    def resume(self) -> None:
        self.guard(_nothing)

    def check_window(self, tensor: Tensor) -> None:
        """Raise ValueError for memory that the library cannot register."""
        return

    def register_window(self, tensor: Tensor) -> int | None:
        self.guard(_nothing)
        return None

    def deregister_window(self, window: int | None) -> None:
        self.guard(_nothing)

    def announce_root(self) -> None:
        """Before the collective that the other ranks make under `awaiting_root`."""
        self._announced += 1
        self.monitor.announce_root(self._comm_id, self._announced)

    def root_comes(self, deadline: Deadline) -> bool:
        """Wait on the lifeline, with no call begun, until such a collective would end or fail."""

        def ready() -> bool:
            over = self.closed or self.failure or self.monitor.failure_or_departure()
            latest = max(self._heard.roots.copy().values(), default=0)
            return bool(over or self._heard.retired) or latest > self.roots_so_far()

        while not self.monitor.wait(ready, min(deadline.at, monotonic() + SLICE)):
            if deadline.passed():
                return False
        return True

    def roots_so_far(self) -> int:
        return self._announced

    @contextlib.contextmanager
    def awaiting_root(self, root: int) -> Iterator[None]:
        """Around a collective that `root` may make at any time. The timeout starts then."""
        self._announced += 1
        self.awaited_root = root
        try:
            yield
        finally:
            self.awaited_root = None

    def known_failure(self) -> Cause | None:
        """Why no call can be made. It takes in any news, so that the answer is not down to luck."""
        return self.closed or self.failure or self.monitor.poll()

    def in_turn(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Run `work` under the lock, which no interrupt leaves held."""
        if self.closed:  # before the lock: see _os/threads.py
            raise Failure(self.closed)
        held: list[bool] = []
        try:
            # Through `map`, so that nothing can run between the call and its assignment.
            held += map(self.lock.acquire, (False,))
            if not held[-1]:
                seconds = min(self.seconds, threading.TIMEOUT_MAX)
                held += itertools.starmap(self.lock.acquire, [(True, seconds)])
            if not held[-1]:
                text = f"timed out after {self.seconds:g} s behind another thread's call"
                raise Failure(Cause("timeout", text, (self.monitor.rank,)))
            return work(*arguments)
        finally:
            if True in held:
                self.lock.release()

    def guard(self, work: Callable[..., _T], *arguments: Any) -> _T:
        """Run `work` as one call: alone, and so that its failure reaches every rank."""
        result: _T = self.in_turn(self._as_one_call, work, arguments)
        return result

    def _as_one_call(self, work: Callable[..., _T], arguments: Sequence[Any]) -> _T:
        try:
            if cause := self.known_failure():
                raise Failure(cause)
            return work(*arguments)
        except BaseException as error:
            raise self.fail(error) from None
        finally:
            if self.closed:
                self.release(clean=True)

    def fail(self, error: BaseException) -> BaseException:
        """The peers hear the cause first, and only then see the communicator go."""
        if not isinstance(error, Failure):
            self.failure = self.monitor.fail(
                aborted(self.monitor.rank, describe_exception(error)), 0
            )
        elif error.cause.kind == "closed":
            return error
        else:
            patience = min(PATIENCE, max(LEAST_GRACE, self._grace_ends - monotonic()))
            self.failure = self.failure or self.monitor.fail(error.cause, patience)
            error = Failure(self.failure)
        self.monitor.told.note()
        self.release(clean=False)
        return error

    def wait(
        self,
        call: str,
        finished: Callable[[], bool],
        peer_failure: Callable[[], Cause | None],
        deadline: Deadline,
        overdue: Callable[[str, float], Cause] | None = None,
    ) -> None:
        """Until `finished`, which may block for a slice. `peer_failure` says why it never will."""
        started = checked = monotonic()
        reported = False
        try:
            while not finished():
                now = monotonic()
                if now - checked < SLICE / 2:
                    continue
                checked = now
                self.monitor.poll()
                cause = self.closed or peer_failure()
                if self.awaited_root is not None and self.awaited_root in self.awaited():
                    deadline = Deadline(deadline.seconds)
                # One more look: a call that has returned on some rank can always finish here.
                if cause or deadline.passed():
                    if finished():
                        return
                    self._grace_ends = deadline.at + GRACE
                    raise Failure(cause or (overdue or self.overdue)(call, deadline.seconds))
                # Word of a stuck rank must be older than the look that finds it still missing.
                if (stuck := self.monitor.stuck_without_us()) and is_only_caller():
                    if finished():
                        return
                    self._refuse_deadlock(call, stuck)
                if not reported and now - started >= REPORT_AFTER_SECONDS:
                    reported = True
                    self.monitor.waiting(self.doing or call, now - started, self.awaited())
        finally:
            if reported:
                self.monitor.waited()

    def _refuse_deadlock(self, call: str, stuck: dict[int, str]) -> None:
        own = self.monitor.rank
        if others := stuck.keys() & self.awaited():
            other = min(others)
            text = (
                f"rank {own} called {self.doing or call} on a communicator but rank {other} called "
                f"{stuck[other]} on the group, so each waits for the other; every rank must make "
                "the same collective calls in the same order"
            )
            raise Failure(Cause("mismatch", text, sorted((own, other))))

    def awaited(self) -> list[int]:
        """The ranks that hold up the pending call, where this rank can tell."""
        return []

    @abc.abstractmethod
    def overdue(self, call: str, seconds: float) -> Cause:
        """The cause to give when the pending call has run out of time."""

    def abort(self, reason: str) -> None:
        if not self.closed:
            self.give_up(aborted(self.monitor.rank, reason))

    def give_up(self, cause: Cause) -> None:
        self.failure = self.failure or self.monitor.fail(cause, 0)
        self.monitor.told.note()
        self._release_when_free(clean=False)

    def wind_up(self) -> Sequence[Task]:
        """At an exit: the calls that `close` would wait for. Their time starts now."""
        over = self.closed or self.failure
        return self.background.wind_up() if self.background and not over else ()

    def close(self, cause: Cause, block: bool) -> None:
        background = self.background
        try:
            if background and block and not self.closed:
                background.before_close(cause)
        finally:
            self.shut(cause, block)
            if background and self.closed is not FORKED:
                background.stop(block)

    def shut(self, cause: Cause, block: bool) -> None:
        if not self.closed:
            self.closed = cause
            lifetime.finish_closing(self._let_go, block)

    def check_outputs(self) -> None:
        if self.background:
            self.background.check_heard()

    def close_at_exit(self) -> None:
        self.close(DESTROYED, block=True)
        try:
            self.check_outputs()
        except Failure as failure:
            call = "an enqueued call" if self.gpu else "an asynchronous call"
            _log.error("%s", failure.cause.error(call, self.monitor.label))

    def disown(self) -> None:
        self.closed = FORKED
        if self.background:
            self.background.disown()

    def _let_go(self, block: bool) -> None:
        self._release_when_free(clean=True)
        self.forget()

    def forget(self) -> None:
        if self in self.monitor.dependents:
            self.monitor.dependents.discard(self)
            self.monitor.unwatch()
        lifetime.forget(self)

    def _release_when_free(self, clean: bool) -> None:
        # A pending call sees the change within two slices, and then releases on its way out. That
        # also covers a signal handler that closes beneath its own thread's call.
        if self.lock.acquire(timeout=4 * SLICE):
            try:
                self.release(clean)
            finally:
                self.lock.release()


def _nothing() -> None:
    """On host memory there is nothing to suspend or register, but a broken group still says so."""
