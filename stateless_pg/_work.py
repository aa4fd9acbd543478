"""`Work`, which a call with `async_op=True` returns, and the state behind it."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine, Generator
from typing import Any, NoReturn

from stateless_pg._core.call import public_error
from stateless_pg._core.deadline import SLICE, Deadline, Timeout, to_seconds
from stateless_pg._core.failure import FORKED, Cause, Failure
from stateless_pg._os import lifetime
from stateless_pg._os.threads import Event


class Task:
    """One asynchronous call. Its runner calls `finish` or `fail`, and its `Work` the rest."""

    #: How often an event loop must ask `poll`, for a task whose end calls nobody back.
    poll_seconds: float | None = None

    def __init__(self, call: str, label: str) -> None:
        self.call, self.label = call, label
        self.result: Any = None
        #: A `Failure` is worded for each thread that hears it.
        self.error: BaseException | None = None
        #: Whether a caller has been given the result or the error.
        self.heard = False
        self._process = lifetime.identity()
        self._done = Event()
        self._callbacks: list[Callable[[], object]] = []

    def finish(self, result: Any) -> None:
        self.result = result
        self._end()

    def fail(self, error: BaseException) -> None:
        self.error = error
        self._end()

    def when_done(self, callback: Callable[[], object]) -> None:
        """It runs once, here or on the runner's thread, and must neither wait nor raise."""
        self._callbacks.append(callback)
        if self._done.is_set():
            self._call_back()

    def forget(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(ValueError):  # it has run
            self._callbacks.remove(callback)

    def poll(self, seconds: float = 0.0) -> bool:
        """Whether it has ended, after waiting up to `seconds` for that."""
        return self._done.wait(seconds) if seconds else self._done.is_set()

    def needs_waiting(self) -> bool:
        """Whether a `wait` with no timeout must wait for the end, before it takes the outcome."""
        return True

    def outcome(self) -> Any:
        self.heard = True
        if isinstance(self.error, Failure):
            raise public_error(self.error.cause, self.call, self.label)
        if self.error:
            raise self.error
        return self.result

    def attended(self) -> None:
        """A caller is about to wait for it, or to ask if it has ended."""
        if self.is_inherited():
            raise FORKED.error(self.call, self.label)

    def left(self) -> None:
        """A wait for it timed out or was cancelled. The caller may or may not come back."""

    def interrupted(self, error: BaseException) -> None:
        """A signal's handler raised in a wait for it."""

    def dropped(self) -> None:
        """Its `Work` was collected unheard. This runs in a finaliser, on any thread."""

    def is_inherited(self) -> bool:
        return self._process != lifetime.identity()

    def _end(self) -> None:
        self._done.set()
        self._call_back()

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:  # another thread has taken the last
                return
            callback()


class Work:
    """A call that goes on while the caller does something else. `await` it, or call `wait`.

    Leave the call's tensors alone until then.
    """

    def __init__(self, task: Task) -> None:
        self._task = task
        #: One item for each wait in progress. A list changes in one step.
        self._waits: list[None] = []
        self._is_given_up = False
        #: The waits of the asyncio tasks that run it as their coroutine.
        self._runs: dict[object, Coroutine[Any, Any, Any]] = {}

    def wait(self, timeout: Timeout | None = None) -> Any:
        """Return what the plain call would have, or raise its error. It may be called again.

        If `timeout` runs out, this raises `GroupTimeoutError` and the call goes on. On a GPU and
        with no `timeout`, it makes the current stream wait, and not the host.
        """
        task = self._task
        deadline = Deadline(math.inf if timeout is None else to_seconds(timeout))
        self._begin_wait()
        try:
            ended = task.poll() or (timeout is None and not task.needs_waiting())
            while not (ended or deadline.passed()):
                ended = task.poll(min(SLICE, deadline.remaining()))
        except BaseException as error:
            task.interrupted(error)
            raise
        finally:
            self._waits.pop()
        if not ended:
            self._give_up()
            text = f"it has not ended after {deadline.seconds:g} s, and goes on; wait for it again"
            raise Cause("timeout", text).error(f"waiting for {task.call}", task.label)
        return task.outcome()

    def is_completed(self) -> bool:
        """Whether `wait` would return or raise at once."""
        was_given_up = self._is_given_up
        self._attend()
        ended = self._task.poll()
        if was_given_up and not ended:  # asking is no promise to come back
            self._give_up()
        return ended

    def __await__(self) -> Generator[Any, None, Any]:
        return self._awaited().__await__()

    # With these three, asyncio runs it as a coroutine. It would otherwise put it in a wrapper that
    # can be cancelled unseen before it has started, as `wait_for` does when it has no time left.

    def send(self, value: None) -> Any:
        """For asyncio."""
        return self._step(lambda run: run.send(value))

    def throw(self, *error: Any) -> Any:
        """For asyncio."""
        if asyncio.current_task() not in self._runs:
            self._give_up()
        return self._step(lambda run: run.throw(*error))

    def close(self) -> None:
        """For asyncio. The call goes on."""
        self._give_up()

    def __del__(self) -> None:
        if not (self._task.heard or self._task.is_inherited()):
            self._task.dropped()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Work cannot be pickled or copied; wait for it where it was made")

    def __repr__(self) -> str:
        return f"<Work for {self._task.call} on {self._task.label}>"

    def _attend(self) -> None:
        self._task.attended()
        self._is_given_up = False

    def _begin_wait(self) -> None:
        self._waits.append(None)  # first, for `_give_up` on another thread
        try:
            self._attend()
        except BaseException:
            self._waits.pop()
            raise

    def _give_up(self) -> None:
        """Unless another thread or asyncio task is still waiting."""
        if not self._waits:
            self._is_given_up = True
            self._task.left()
            if self._waits:  # one began meanwhile
                self._attend()

    def _step(self, resume: Callable[[Coroutine[Any, Any, Any]], Any]) -> Any:
        runner = asyncio.current_task()
        run = self._runs.pop(runner, None) or self._awaited()
        waited_for = resume(run)
        self._runs[runner] = run
        return waited_for

    async def _awaited(self) -> Any:
        task, loop, news = self._task, asyncio.get_running_loop(), asyncio.Event()

        def tell() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.set)

        self._begin_wait()
        ended = False
        try:
            if task.poll_seconds is None:
                task.when_done(tell)
                await news.wait()
            while not task.poll():
                await asyncio.sleep(task.poll_seconds or SLICE)
            ended = True
        finally:
            self._waits.pop()
            task.forget(tell)
            if not ended:
                self._give_up()
        return task.outcome()


def task_of(work: Work) -> Task:
    return work._task  # noqa: SLF001
