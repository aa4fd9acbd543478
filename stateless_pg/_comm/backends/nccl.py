"""CUDA tensors, through libnccl.

A call returns once its work is enqueued. From then on a thread, the watchdog, looks after it. That
thread also starts and ends the communicator, since NCCL keeps state in the thread that starts one
and may block the one that ends it. Callers only ever wait for the watchdog, under a deadline.
"""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections.abc import Callable, Sequence
from time import monotonic

from torch import Tensor

from stateless_pg._comm.backends.base import PATIENCE
from stateless_pg._comm.backends.checks import Checks
from stateless_pg._comm.backends.ledger import EVERYONE, Ledger
from stateless_pg._comm.backends.native import IN_PROGRESS, NativeBackend
from stateless_pg._comm.backends.pending import Batch, Pending
from stateless_pg._comm.cuda import Gpu
from stateless_pg._comm.link import Link
from stateless_pg._comm.plan import Plan, Step
from stateless_pg._group import process
from stateless_pg._group.cause import Cause, Failure, describe_exception, timed_out
from stateless_pg._group.deadline import SLICE, Deadline
from stateless_pg._nccl import abi
from stateless_pg._nccl.library import NCCLLibrary

#: `destroy` lets enqueued work run this long, or the timeout if that is less, and then aborts it.
DRAIN_SECONDS = 10.0
#: How long anyone waits for NCCL to free a communicator. It may go on in the background.
RELEASE_SECONDS = 3.0
#: Work that has finished on the rank that then broke the group is about to finish here.
_LAST_CHANCE_SECONDS = 0.2
_SPIN_SECONDS = 0.002
_NAP_SECONDS = 0.0005


class NcclBackend(NativeBackend):
    name = "nccl"

    def __init__(
        self, link: Link, seconds: float, library: NCCLLibrary, gpu: Gpu, channel: int
    ) -> None:
        self.gpu = gpu
        self.checks: Checks | None = None
        self._ledger = Ledger(link, channel)
        self._pending = Pending(gpu)
        self._peers: set[int] = set()
        self._began = 0.0
        #: Whether a graph may replay its work, which no event of ours follows.
        self._captured = False
        self._connected = threading.Event()
        self._ending = threading.Event()
        self._watchdog: threading.Thread | None = None
        super().__init__(link, seconds, library)

    def connect(self, unique_id: abi.UniqueId, deadline: Deadline) -> None:
        def init() -> None:
            self._watchdog = threading.Thread(
                target=self._live, args=(unique_id,), name="stateless-pg-watchdog", daemon=True
            )
            self._watchdog.start()
            self.wait(
                "PyNcclCommunicator()",
                lambda: self._connected.wait(SLICE),
                lambda: self.failure or self.departure(),
                deadline,
            )

        self.guard(init)

    def carry_out(self, call: str, plans: Sequence[Plan]) -> None:
        if self.checks:
            self.checks.compare(plans, Deadline(self.seconds))
        self.execute(call, [step for plan in plans for step in plan.steps])

    def execute(self, call: str, steps: Sequence[Step]) -> None:
        gpu = self.gpu
        if not gpu.is_current():
            with gpu.guard():
                return self.execute(call, steps)
        stream, capturing = gpu.current_stream(), gpu.is_capturing()
        self._peers = self._ledger.count(steps)
        if cause := self._ledger.trouble(self._peers):
            raise Failure(cause)
        self._finish(call, self.launch(steps, stream.cuda_stream))
        if capturing:
            self._captured = True
        else:
            self._pending.add(stream, call, self._peers, self._ledger.collectives)
        return None

    def synchronize(self) -> None:
        def drain() -> None:
            if self._captured:
                self._pending.add(self.gpu.current_stream(), "a graph replay", {EVERYONE}, 0)
            began = monotonic()
            # The watchdog holds each batch to its deadline, and says so before it aborts.
            while self._pending.unfinished() and not (self.failure or self.closed):
                _pause(began)

        if not (self.closed or self.failure):
            if self.gpu.is_capturing():
                raise ValueError("synchronize() cannot be called while a graph is being captured")
            try:
                drain()
            except BaseException as error:
                raise self.fail(error) from None
        super().synchronize()

    def suspend(self) -> None:
        self._control("ncclCommSuspend", abi.SUSPEND_MEM)

    def resume(self) -> None:
        self._control("ncclCommResume")

    def register_window(self, tensor: Tensor) -> int | None:
        window = ctypes.c_void_p()
        arguments = tensor.data_ptr(), tensor.nbytes, window, abi.WIN_COLL_SYMMETRIC
        self._control("ncclCommWindowRegister", *arguments)
        return window.value

    def deregister_window(self, window: int | None) -> None:
        self._control("ncclCommWindowDeregister", window)

    def obstacle(self) -> Cause | None:
        return self.closed or self.failure or self._ledger.trouble(())

    def poll(self) -> int:
        result = self.handle.state()
        if result == IN_PROGRESS:
            _pause(self._began)
        return result

    def overdue(self, call: str, seconds: float) -> Cause:
        if not self._connected.is_set():
            cause = timed_out(self.link.rank, call, seconds, [])
            return cause._replace(text=f"{cause.text}; NCCL_DEBUG=INFO shows how far NCCL got")
        return self._ledger.overdue(call, seconds, self._peers, self._ledger.collectives)

    def explain(self, call: str, result: int) -> Cause:
        # NCCL's "remote error" is mostly a death, of which the lifeline can name the rank.
        own, line = super().explain(call, result), self.line
        line.wait(lambda: self._ledger.trouble({EVERYONE}), monotonic() + _LAST_CHANCE_SECONDS)
        return self._ledger.trouble({EVERYONE}) or own

    def release(self, clean: bool) -> None:
        self._ending.set()

    def close(self, cause: Cause, block: bool) -> None:
        if not self.closed:
            self.closed = cause
            if not self.failure:
                self._ledger.retire()
            self._ending.set()
        if self._watchdog is None:
            self._forget()
        elif block:
            self._watchdog.join(
                min(self.seconds, DRAIN_SECONDS) * (not self.failure) + RELEASE_SECONDS
            )
            self._forget()

    def _finish(self, call: str, result: int) -> None:
        if result:
            self._began = monotonic()
            self.settle(call, result, lambda: self.failure or self._ledger.trouble(self._peers))

    def _control(self, name: str, *arguments: object) -> None:
        function = self.bind(name)  # if NCCL is too old, this fails alone and breaks nothing
        self.synchronize()

        def control() -> None:
            self._peers = {EVERYONE}
            with self.gpu.guard():
                self._finish(name, function(self.handle.pointer, *arguments))

        self.guard(control)

    def _live(self, unique_id: abi.UniqueId) -> None:
        try:
            self.gpu.adopt_thread()
            self._init(unique_id)
            while not self._ending.wait(SLICE):
                self._inspect()
            if not self.failure:
                self._drain()
        except Exception as error:
            text = f"CUDA failed on rank {self.link.rank}: {describe_exception(error)}"
            cause = error.cause if isinstance(error, Failure) else Cause("nccl", text)
            self.failure = self.failure or self.line.fail(cause, PATIENCE)
        finally:
            self._end()

    def _init(self, unique_id: abi.UniqueId) -> None:
        result = self._until(self.handle.init(unique_id, self.link.rank), self._ending.is_set)
        if result == IN_PROGRESS:
            raise Failure(self.failure or self.closed or self.explain("init", result))
        if result:
            raise Failure(self.explain("ncclCommInitRankConfig", result))
        self._connected.set()

    def _until(self, result: int, give_up: Callable[[], bool]) -> int:
        while result == IN_PROGRESS and not give_up():
            time.sleep(_NAP_SECONDS)
            result = self.handle.state()
        return result

    def _inspect(self) -> list[Batch]:
        """Raise if enqueued work cannot finish, or return what has not finished yet."""
        self.line.poll()
        self._ledger.publish()
        batches = self._pending.unfinished()
        peers = {peer for batch in batches for peer in batch.peers}
        cause = self._ledger.trouble({EVERYONE} if self._captured else peers)
        if cause and cause.kind != "closed":
            if batches:
                time.sleep(_LAST_CHANCE_SECONDS)
            # With nothing to cut short, a lost server fails the next call, but not `synchronize`.
            idle = not self._captured and not self._pending.unfinished()
            if not (idle and cause is self.line.cause and cause.kind == "lost"):
                raise Failure(cause)
        if self.lock.acquire(False):  # otherwise the caller is polling for itself
            try:
                result = self.handle.state()
            finally:
                self.lock.release()
            if result not in (0, IN_PROGRESS) and (batches or self._captured):
                raise Failure(self.explain("enqueued work", result))
        for batch in batches:
            if monotonic() - batch.since >= self.seconds:
                overdue = self._ledger.overdue
                raise Failure(overdue(batch.call, self.seconds, batch.peers, batch.collectives))
        return batches

    def _drain(self) -> None:
        deadline = Deadline(min(self.seconds, DRAIN_SECONDS))
        while batches := self._inspect():
            if deadline.passed():
                call = f"destroy(), waiting for {batches[0].call}"
                peers, collectives = batches[0].peers, batches[0].collectives
                raise Failure(self._ledger.overdue(call, deadline.seconds, peers, collectives))
            time.sleep(_NAP_SECONDS)

    def _end(self) -> None:
        if self.checks:
            self.checks.close(self.failure)
        # A caller leaves within two slices, unless NCCL_COMM_BLOCKING has it stuck inside NCCL.
        # Then aborting beneath it is the only way to free it.
        locked = self.lock.acquire(timeout=PATIENCE + 4 * SLICE)
        try:
            clean = locked and not self.failure and self.handle.pointer is not None
            if clean:
                clean = not self._until(
                    self.handle.finalize(), Deadline(RELEASE_SECONDS / 2).passed
                )
        finally:
            if locked:
                self.lock.release()  # `failure` or `closed` now keeps every call from the handle
        self.handle.release(clean)
        self._forget()

    def _forget(self) -> None:
        self._ledger.forget()
        self.link.dependents.discard(self)
        process.forget(self)


def _pause(began: float) -> None:
    if monotonic() - began < _SPIN_SECONDS:
        os.sched_yield()
    else:
        time.sleep(_NAP_SECONDS)
