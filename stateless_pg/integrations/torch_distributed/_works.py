"""torch's `Work` and `Future` for our calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work as TorchWork
from torch.futures import Future

from stateless_pg._comm import PyNcclCommunicator, internals_of
from stateless_pg._core import tensors
from stateless_pg._core.deadline import SLICE, Deadline
from stateless_pg._os.threads import Event
from stateless_pg._work import Work, task_of
from stateless_pg.integrations.torch_distributed._completions import Completions, in_callback
from stateless_pg.integrations.torch_distributed._untraced import untraced


@untraced
class Done(TorchWork):
    """What a call with `async_op=False` returns. One serves for all, as making one is slow."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future[Any]:
        raise ValueError("a call has a future only if it was made with async_op=True")


DONE = Done()


@untraced
class _Calls(TorchWork):
    """Some asynchronous calls of ours."""

    def __init__(
        self, works: Sequence[Work], outputs: Sequence[Tensor], source: int | None
    ) -> None:
        super().__init__()
        self._works, self._outputs, self._source = works, list(outputs), source

    def wait(self, timeout: timedelta | None = None) -> bool:
        """torch gives a timeout of zero for none."""
        deadline = Deadline(timeout.total_seconds()) if timeout else None
        for work in self._works:
            work.wait(deadline.remaining() if deadline else None)
        return True

    def is_completed(self) -> bool:
        """Once it is, the outputs are there. If the call failed, this raises, as they are not."""
        return all(work.is_completed() for work in self._works) and self.wait()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        return next(filter(None, map(_error_of, self._works)), None)

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        source = self._works[0].wait() if self._source is None and self._works else self._source
        if not isinstance(source, int):
            raise ValueError("only a receive has a source rank")
        return source

    source_rank = _source_rank


@untraced
class Enqueued(_Calls):
    """On `comm`'s GPU. With no `works`, it stands for all that is on the current stream now."""

    def __init__(
        self,
        comm: PyNcclCommunicator,
        works: Sequence[Work],
        outputs: Sequence[Tensor],
        source: int | None = None,
    ) -> None:
        super().__init__(works, outputs, source)
        gpu = internals_of(comm).gpu
        assert gpu
        self._gpu, self._device = gpu, comm.device
        self._end = None if works else gpu.current_stream().record_event()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._end:
            self._gpu.current_stream().wait_event(self._end)
        return super().wait(timeout)

    def is_completed(self) -> bool:
        return self._end.query() if self._end else super().is_completed()

    def get_future(self) -> Future[Any]:
        """It ends at once, on a stream that follows the call. Its users wait for that stream."""
        future: Future[Any] = Future(devices=[self._device])
        with self._gpu.using(self._gpu.new_stream()):
            future.set_result(self.result())
        return future


@untraced
class Pending(_Calls):
    """On the CPU, with the copies that follow the calls."""

    def __init__(
        self,
        completions: Completions,
        works: Sequence[Work],
        outputs: Sequence[Tensor],
        after: Sequence[Callable[[], None]] = (),
        source: int | None = None,
        among: dict[Pending, None] | None = None,
        start_clock: Callable[[], None] | None = None,
    ) -> None:
        """It stays `among` a group's collectives for as long as a later one may have to wait.

        `start_clock` is called before a wait that has no timeout of its own, as a future's has not.
        """
        super().__init__(works, outputs, source)
        self._completions, self._after, self._among = completions, list(after), among
        self._start_clock = start_clock
        self._copying = threading.Lock()
        self._future: Future[Any] | None = None
        #: Inside `backward`, set once its future's callbacks have run.
        self.called_back: Event | None = None
        if among is not None:
            among[self] = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._start_clock and not timeout:
            self._start_clock()
        super().wait(timeout)
        if self._after:
            with self._copying:
                for copy in self._after:
                    copy()
                self._after = []
        self._leave()
        return True

    def leave_if_over(self) -> bool:
        return all(task_of(work).poll() for work in self._works) and self.wait()

    def owes_copies(self) -> bool:
        return bool(self._after)

    def writes_any(self, others: Sequence[Tensor]) -> bool:
        """It may say so of views that only interleave."""
        spans = [_span(other) for other in others]
        return any(
            start < other_end and other_start < end
            for start, end in map(_span, self._outputs)
            for other_start, other_end in spans
        )

    def get_future(self) -> Future[Any]:
        if self._future is None:
            if self._start_clock:
                self._start_clock()
            self._future = self._new_future()
        return self._future

    def await_callbacks(self) -> None:
        while self.called_back and not self.called_back.wait(SLICE):
            pass

    def _leave(self) -> None:
        if self._among and (not self.called_back or self.called_back.is_set()):
            self._among.pop(self, None)

    def _new_future(self) -> Future[Any]:
        inner: Future[Any] = Future()
        # C++ takes a future's `set_exception` for its value, and crashes. It understands a
        # callback that raises.
        future = inner.then(Future.value)
        called_back = Event()

        def end() -> None:
            try:
                outputs = self.result()
            except BaseException as error:
                stop = RuntimeError("this process is exiting")
                inner.set_exception(error if isinstance(error, Exception) else stop)
            else:
                inner.set_result(outputs)
            finally:
                called_back.set()
                self._leave()

        # A callback may wait for this future, and nobody else would end it.
        if in_callback() or not self._works:
            end()
            return future
        if self._among is not None and torch._C._current_graph_task_id() != -1:
            self.called_back = called_back
            self._among[self] = None
            # Through the future, `backward` would raise a plain RuntimeError. This comes first.
            torch.autograd.Variable._execution_engine.queue_callback(self.synchronize)
        self._completions.prepare()
        task_of(self._works[-1]).when_done(lambda: self._completions.put(end))
        return future


@untraced
class Together(TorchWork):
    """The calls of one `_coalescing_manager`."""

    def __init__(self, works: Sequence[TorchWork]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout or timedelta()) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)


def _span(tensor: Tensor) -> tuple[int, int]:
    if tensor.layout is not torch.strided:
        return 0, 0
    return tensor.data_ptr(), tensor.data_ptr() + tensors.span(tensor)


def _error_of(work: Work) -> Exception | None:
    try:
        if work.is_completed():
            work.wait()
    except Exception as error:
        return error
    return None
