"""What one torch group runs on: its communicators, and the order of its calls."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._distributed_c10d import Work as TorchWork

from stateless_pg._comm import PyNcclCommunicator, internals_of, parse_device
from stateless_pg._core import tensors
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause
from stateless_pg._group import GroupBootstrap, StatelessProcessGroup
from stateless_pg.integrations.torch_distributed._barriers import Barriers
from stateless_pg.integrations.torch_distributed._completions import Completions, in_callback
from stateless_pg.integrations.torch_distributed._mailbox import Mailbox
from stateless_pg.integrations.torch_distributed._plans import Plan, copies_at_once, refuse
from stateless_pg.integrations.torch_distributed._works import DONE, Enqueued, Pending

_SHUT_DOWN = Cause("closed", "the torch group was destroyed in this process; make a new one")
_CALL = "making a torch group"


class _Pair(NamedTuple):
    """Apart, as some collectives are made of sends and receives, which must not meet a caller's."""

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
        self.group, self.cpu_backend, self._seconds = group, cpu_backend, seconds
        #: The GPU that `device_id` named, which the groups made from this one connect at once.
        self.bound_device: torch.device | None = None
        #: The CPU's asynchronous collectives that a later one may have to wait for, oldest first.
        self.pending: dict[Pending, None] = {}
        self._gpu: _Pair | None = None
        self._lock = threading.RLock()
        self._closed = False
        with contextlib.ExitStack() as held:
            if owns_group:
                held.callback(group.close)
            bootstrap = GroupBootstrap(group, _CALL)
            self.monitor = bootstrap.monitor
            self._completions = Completions(self.monitor, seconds)
            held.callback(self._completions.close, _SHUT_DOWN, True)
            self.cpu = self._connect(held, torch.device("cpu"), cpu_backend)
            with bootstrap.frame(_CALL):
                envelopes = bootstrap.private_subgroup(Deadline(seconds))
            self._mailbox = Mailbox(self.cpu.transfers, envelopes, seconds)
            held.callback(self._mailbox.close, _SHUT_DOWN, True)
            self.barriers = Barriers(envelopes.monitor, seconds)
            self._held = held.pop_all()
        for part in (self._mailbox, self._completions):
            weakref.finalize(self, part.close, _SHUT_DOWN, False).atexit = False

    def bind(self, device: torch.device) -> None:
        self._on(parse_device(device))
        self.bound_device = device

    def run(
        self, async_op: bool, touched: Sequence[Tensor], plan_it: Callable[..., Plan], *given: Any
    ) -> TorchWork:
        """A collective on the tensors `touched`."""
        on_gpu = bool(touched) and touched[0].is_cuda
        comm = (self._on(touched[0].device) if on_gpu else self.cpu).collectives
        if self.pending and not on_gpu:
            self._follow_pending(async_op, touched, copies_at_once(plan_it, touched))
        elif on_gpu and copies_at_once(plan_it, touched):
            internals_of(comm).order_current_stream()
        try:
            calls, outputs, after, blocking = plan_it(comm, *given)
        except Exception:
            internals_of(comm).note_refusal(transfer=False)
            raise
        # On a GPU the copies must follow on the caller's stream, and a plain call does not block.
        if async_op and not (blocking or (on_gpu and after)):
            works = [call(async_op=True) for call in calls]
            if on_gpu:
                return Enqueued(comm, works, outputs)
            return Pending(self._completions, works, outputs, after, among=self.pending)
        if on_gpu and len(calls) > 1 and not blocking:  # as one kernel
            with comm.grouped():
                for call in calls:
                    call()
        else:
            for call in calls:
                call()
        for copy in after:
            copy()
        if not async_op:
            return DONE
        return Enqueued(comm, [], outputs) if on_gpu else Pending(self._completions, [], outputs)

    def send(self, tensor: Tensor, dst: int, tag: int) -> TorchWork:
        """NCCL has no tags, so a GPU's tensor that has one goes by way of the CPU."""
        if tensor.is_cuda and not tag:
            comm = self._on(tensor.device).transfers
            return Enqueued(comm, [comm.send(tensor, dst, async_op=True)], [tensor])
        works = self._mailbox.send(tensor.cpu() if tensor.is_cuda else tensor, dst, tag)
        return Pending(self._completions, works, [tensor])

    def receive(self, tensor: Tensor, src: int | None, tag: int) -> TorchWork:
        after = []
        if not tensor.is_cuda:
            work = self._mailbox.receive(tensor, src, tag)
        elif src is None:
            refuse("receive from any rank into a GPU's tensor; give src, or receive on the CPU")
        elif tag:
            landing = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            work = self._mailbox.receive(landing, src, tag)
            after.append(functools.partial(tensors.copy, tensor, landing))
        else:
            comm = self._on(tensor.device).transfers
            return Enqueued(comm, [comm.recv(tensor, src, async_op=True)], [tensor], src)
        start_clock = functools.partial(self._mailbox.start_clock, work)
        return Pending(self._completions, [work], [tensor], after, src, start_clock=start_clock)

    def synchronize_gpu(self) -> None:
        if self._gpu:
            self._gpu.collectives.synchronize()

    def abort(self, reason: str) -> None:
        self.group.abort(reason)

    def shut_down(self) -> None:
        """Every step is taken, whichever of them raises."""
        self._closed = True
        self.pending.clear()
        self._held.close()

    def _connect(
        self, held: contextlib.ExitStack, device: torch.device, backend: str | None
    ) -> _Pair:
        made = []
        for _ in _Pair._fields:
            comm = PyNcclCommunicator(self.group, device, timeout=self._seconds, backend=backend)
            held.callback(comm.destroy)
            made.append(comm)
        return _Pair(*made)

    def _on(self, device: torch.device) -> _Pair:
        """The first GPU that it is given is the group's. A communicator refuses any other."""
        if self._gpu is None:
            with self._lock:
                if self._closed:
                    raise _SHUT_DOWN.error("a call on a GPU", self.monitor.label)
                self._gpu = self._gpu or self._connect(self._held, device, None)
        return self._gpu

    def _follow_pending(self, async_op: bool, touched: Sequence[Tensor], reads_now: bool) -> None:
        """The communicator orders its own calls, but sees neither a plan's copies nor callbacks."""
        may_be_over = True  # they end in order
        for work in list(self.pending):
            # A DDP hook's callback may make a collective, which must be next on every rank.
            if work.called_back and not in_callback():
                work.await_callbacks()
            if not async_op or ((reads_now or work.owes_copies()) and work.writes_any(touched)):
                work.wait()
            elif may_be_over:
                may_be_over = work.leave_if_over()
