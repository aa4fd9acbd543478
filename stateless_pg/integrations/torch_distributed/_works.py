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

from stateless_pg._comm import cuda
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
class Pending(TorchWork):
    """Some calls of ours, and the copies that follow them."""

    def __init__(
        self,
        completions: Completions,
        works: Sequence[Work],
        outputs: Sequence[Tensor],
        after: Sequence[Callable[[], None]] = (),
        source: int | None = None,
        among: dict[Pending, None] | None = None,
    ) -> None:
        """It stays `among` a group's collectives for as long as a later one may have to wait."""
        super().__init__()
        self._completions, self._works, self._after = completions, works, list(after)
        self._source, self._among = source, among
        self._copying = threading.Lock()
        self._future: Future[Any] | None = None
        self.outputs = list(outputs)
        #: Inside `backward`, set once its future's callbacks have run.
        self.called_back: Event | None = None
        #: The end of calls that were made on a GPU's current stream. Its waiter's may be another.
        self.fence: tuple[cuda.Gpu, cuda.Event] | None = None
        if among is not None:
            among[self] = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """torch gives a timeout of zero for none."""
        deadline = Deadline(timeout.total_seconds()) if timeout else None
        for work in self._works:
            work.wait(deadline and deadline.remaining())
        if self._after:
            with self._copying:
                for copy in self._after:
                    copy()
                self._after = []
        if self.fence:
            self.fence[0].current_stream().wait_event(self.fence[1])
        self._leave()
        return True

    def is_completed(self) -> bool:
        """Once it is, the outputs are there. If the call failed, this raises, as they are not."""
        ended = all(work.is_completed() for work in self._works)
        return ended and (not self.fence or self.fence[1].query()) and self.wait()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        return next(filter(None, map(_error_of, self._works)), None)

    def leave_if_over(self) -> None:
        if all(task_of(work).poll() for work in self._works):
            self.wait()

    def owes_copies(self) -> bool:
        return bool(self._after)

    def writes_any(self, others: Sequence[Tensor]) -> bool:
        """It may say so of views that only interleave."""
        spans = [_span(other) for other in others]
        return any(
            start < other_end and other_start < end
            for start, end in map(_span, self.outputs)
            for other_start, other_end in spans
        )

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def _source_rank(self) -> int:
        source = self._works[0].wait() if self._source is None and self._works else self._source
        if not isinstance(source, int):
            raise ValueError("only a receive has a source rank")
        return source

    source_rank = _source_rank

    def get_future(self) -> Future[Any]:
        if self._future is None:
            on_host = any(task_of(work).needs_waiting() for work in self._works)
            on_gpu = self.outputs and self.outputs[0].is_cuda and not on_host
            self._future = self._gpu_future() if on_gpu else self._cpu_future()
        return self._future

    def await_callbacks(self) -> None:
        while self.called_back and not self.called_back.wait(SLICE):
            pass

    def _leave(self) -> None:
        if self._among and (not self.called_back or self.called_back.is_set()):
            self._among.pop(self, None)

    def _gpu_future(self) -> Future[Any]:
        """It ends at once, on a stream that follows the call. Its users wait for that stream."""
        device = self.outputs[0].device
        future: Future[Any] = Future(devices=[device])
        gpu = cuda.Gpu(device.index)
        with gpu.using(gpu.new_stream()):
            future.set_result(self.result())
        return future

    def _cpu_future(self) -> Future[Any]:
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
        if self._among is not None and torch._C._current_graph_task_id() != -1:  # noqa: SLF001
            self.called_back = called_back
            self._among[self] = None
            # Through the future, `backward` would raise a plain RuntimeError. This comes first.
            torch.autograd.Variable._execution_engine.queue_callback(self.wait)  # noqa: SLF001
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
