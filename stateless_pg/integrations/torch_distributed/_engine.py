"""What one torch group runs on: its communicators, and the order of its calls."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work as TorchWork

from stateless_pg._comm import PyNcclCommunicator, internals_of, parse_device
from stateless_pg._core.failure import Cause
from stateless_pg._group import StatelessProcessGroup
from stateless_pg.integrations.torch_distributed._plans import Plan
from stateless_pg.integrations.torch_distributed._works import (
    DONE,
    Completions,
    Pending,
    in_callback,
)

_SHUT_DOWN = Cause("closed", "the torch group was destroyed in this process; make a new one")


class _Pair(NamedTuple):
    """Apart, as a pending receive would hold up the collectives, or be mistaken for their own."""

    collectives: PyNcclCommunicator
    transfers: PyNcclCommunicator


class Engine:
    """All ranks of `group` make it together. It ends with `group`, if not before."""

    def __init__(
        self,
        group: StatelessProcessGroup,
        seconds: float,
        cpu_backend: str | None,
        owns_group: bool,
    ) -> None:
        self.group, self.cpu_backend = group, cpu_backend
        #: The GPU that `device_id` named, which the groups made from this one connect at once.
        self.bound_device: torch.device | None = None
        #: The asynchronous collectives that a later one may have to wait for.
        self.pending: list[Pending] = []
        self._seconds, self._owns_group = seconds, owns_group
        self._gpu: _Pair | None = None
        self._lock = threading.RLock()
        self._completions = Completions()
        self._closed: Cause | None = None
        try:
            self.cpu = self._connect(torch.device("cpu"), cpu_backend)
        except BaseException:
            if owns_group:
                group.close()
            raise
        self.monitor = internals_of(self.cpu.collectives).monitor

    def bind(self, device: torch.device) -> None:
        self._on(parse_device(device))
        self.bound_device = device

    def run(
        self, async_op: bool, touched: Sequence[Tensor], plan_it: Callable[..., Plan], *given: Any
    ) -> TorchWork:
        """A collective on the tensors `touched`."""
        on_gpu = bool(touched) and touched[0].is_cuda
        comm = (self._on(touched[0].device) if on_gpu else self.cpu).collectives
        if self.pending:
            self._follow_pending(touched)
        try:
            calls, outputs, after = plan_it(comm, *given)
        except Exception:
            internals_of(comm).note_refusal(transfer=False)
            raise
        # On a GPU the copies must follow on the caller's stream, and a plain call does not block.
        overlapped = async_op and not (on_gpu and after) and ASYNC
        keywords = {"async_op": True} if overlapped else {}
        if len(calls) == 1:
            works = [calls[0](**keywords)]
        else:
            with comm.grouped():
                works = [call(**keywords) for call in calls]
        if not overlapped:
            for copy in after:
                copy()
            return Pending(self._completions, [], outputs) if async_op else DONE
        work = Pending(self._completions, works, outputs, after, collective=True)
        with self._lock:
            self.pending = [*self.pending, work]
        return work

    def synchronize_gpu(self) -> None:
        if self._gpu:
            self._gpu.collectives.synchronize()

    def abort(self, reason: str) -> None:
        self.group.abort(reason)

    def shut_down(self) -> None:
        """Every step is taken, whichever of them raises."""
        if self._closed:
            return
        self._closed = _SHUT_DOWN
        with contextlib.ExitStack() as last_first:
            if self._owns_group:
                last_first.callback(self.group.close)
            last_first.callback(self._completions.close, True)
            for comm in (*self.cpu, *(self._gpu or ())):
                last_first.callback(comm.destroy)
        self.pending = []

    def _connect(self, device: torch.device, backend: str | None) -> _Pair:
        first = PyNcclCommunicator(self.group, device, timeout=self._seconds, backend=backend)
        try:
            second = PyNcclCommunicator(self.group, device, timeout=self._seconds, backend=backend)
        except BaseException:
            first.destroy()
            raise
        return _Pair(first, second)

    def _on(self, device: torch.device) -> _Pair:
        """The first GPU that it is given is the group's. A communicator refuses any other."""
        if self._gpu is None:
            with self._lock:
                if self._closed:
                    raise self._closed.error("a call on a GPU", self.monitor.label)
                self._gpu = self._gpu or self._connect(device, None)
        return self._gpu

    def _follow_pending(self, touched: Sequence[Tensor]) -> None:
        """The communicator orders its own calls, but sees neither a plan's copies nor callbacks."""
        with self._lock:
            pending = self.pending = [work for work in self.pending if not work.is_over()]
        for work in pending:
            if any(_overlap(output, tensor) for output in work.outputs for tensor in touched):
                work.wait()
            # A DDP hook's callback may make a collective, which must be next on every rank.
            if not in_callback():
                work.await_callbacks()


def _overlap(one: Tensor, other: Tensor) -> bool:
    return False


ASYNC = hasattr(PyNcclCommunicator, "barrier")
