"""CUDA tensors, through libnccl: the caller's side. watchdog.py looks after what it enqueues."""

from __future__ import annotations

import contextlib
import ctypes
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from time import monotonic
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from stateless_pg._comm.backends.base import FastCalls
from stateless_pg._comm.backends.call_counts import EVERYONE, CallCounts
from stateless_pg._comm.backends.library import FUNCTIONS, IN_PROGRESS, LibraryBackend
from stateless_pg._comm.backends.nccl.call_checks import CallChecks
from stateless_pg._comm.backends.nccl.call_log import CallLog
from stateless_pg._comm.backends.nccl.handover import Handover
from stateless_pg._comm.backends.nccl.in_flight import InFlight
from stateless_pg._comm.backends.nccl.watchdog import LAST_CHANCE_SECONDS, Watchdog, pause
from stateless_pg._comm.cuda import Gpu
from stateless_pg._comm.options import Options
from stateless_pg._comm.plan.steps import COLLECTIVES, Plan, Step
from stateless_pg._core import callers
from stateless_pg._core.callers import Caller
from stateless_pg._core.deadline import SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure, timed_out
from stateless_pg._group import Bootstrap, PeerMonitor
from stateless_pg._nccl import abi
from stateless_pg._nccl.library import NCCLLibrary
from stateless_pg._os.threads import Event, Thread

_ALL = frozenset([EVERYONE])
_ASK_EVERY_SECONDS = 0.25
_WINDOW_ALIGNMENT = 4096


class _Known(threading.local):
    #: Set once this thread has made a call by the planner.
    caller: Caller | None = None


class NcclBackend(LibraryBackend):
    name = "nccl"
    #: Past this many unfinished calls on a stream, the caller waits here. Inside CUDA, behind a
    #: full launch queue, it could not be interrupted.
    most_ahead = 256

    def __init__(
        self, monitor: PeerMonitor, options: Options, library: NCCLLibrary, comm_id: int | None
    ) -> None:
        self.gpu: Gpu = Gpu(options.device.index)
        self.checks: CallChecks | None = None
        self._wants_checks = options.check
        self._blocking, number = comm_id is not None, comm_id or 0
        counts = self.call_counts = CallCounts(monitor, number)
        self.in_flight = InFlight(self.gpu)
        compared = monitor.world_size > 1 and monitor.has_coordinator
        self.log = CallLog(monitor, number, counts) if compared else None
        self._tried: set[Hashable] = set()
        self._known = _Known()
        self._began = 0.0
        self.last_collective: Caller | None = None
        parts = monitor, self.in_flight, counts, self.log
        self.handover = Handover(self, *parts, number)
        self._watchdog = Watchdog(self, *parts, self.handover, self._blocking)
        super().__init__(monitor, options, library, comm_id)

    def connect_by_id(self, unique_id: abi.UniqueId, deadline: Deadline) -> None:
        def init() -> None:
            self._watchdog.start(unique_id)
            self.wait(
                "PyNcclCommunicator()",
                lambda: self._watchdog.connected.wait(SLICE),
                lambda: self.failure or self.monitor.failure_or_departure(),
                deadline,
            )

        self.guard(init)

    def finish_connecting(self, bootstrap: Bootstrap, deadline: Deadline) -> None:
        if self._wants_checks and (own := bootstrap.private_subgroup(deadline)):
            self.checks = CallChecks(own)
        super().finish_connecting(bootstrap, deadline)

    def fast_calls(self) -> FastCalls | None:
        if self.checks or self.monitor.world_size == 1:
            return None
        ledger = SimpleNamespace(
            shortcuts=self.gpu.shortcuts(),
            names=tuple(FUNCTIONS),
            backend=self,
            known=self._known,
            tried=self._tried,
            needs=(_ALL, *(frozenset([peer]) for peer in range(self.monitor.world_size))),
            counts=self.call_counts,
            log=self.log,
            add_to_log=self.log and self.log.unsent.append,
            in_flight=self.in_flight,
            queues=self.in_flight.queues,
            see_through=self._see_through,
            conclude=self._conclude,
        )
        news = (self.monitor, "departures"), (self._heard, "retired")
        return FastCalls(self.handle.cell, self.functions, self.wait_result, ledger, news)

    def carry_out(self, call: str, plans: Sequence[Plan]) -> None:
        """csrc/python/ledger.h does the same for the usual call, and must change with it."""
        if self.checks:
            self.checks.compare(plans, Deadline(self.seconds))
        if self.log:
            for plan in plans:
                self.log.add_plan(plan)
        self.execute(call, [step for plan in plans for step in plan.steps])

    def execute(self, call: str, steps: Sequence[Step]) -> None:
        peers = frozenset([self.call_counts.count(step.name, step.peer) for step in steps])
        kinds = {(s.name, (s.numel * s.wire_type.scale).bit_length(), s.peer) for s in steps}
        novel = not kinds <= self._tried
        self._tried |= kinds
        self._enqueue(call, peers, novel, steps)

    def follow_copies(self) -> None:
        self.guard(self._mark, "copying a result into place", frozenset())

    def synchronize(self) -> None:
        self.in_turn(lambda: None)  # another thread's call may not be enqueued yet
        with self.gpu.guard():
            if self.gpu.is_capturing():
                raise ValueError("synchronize() cannot be called while a graph is captured")
            if self.in_flight.capturers:
                self.guard(self._mark, "a graph's replay", _ALL)
            try:
                counts = self.log.counts() if self.log else {}
                # With this wait, the thread's last collective is a blocking one, as on the CPU.
                blocking = self.last_collective == callers.current() and self.in_flight.unfinished()
                with self.claiming([COLLECTIVES] if blocking and not self.claims else []):
                    self._catch_up(self.in_flight.unfinished, locked=False)
                if self.log:
                    self.log.confirm(
                        counts, "synchronize", Deadline(self.seconds), lambda: self.failure
                    )
                # Work that finished proves nothing if a peer has aborted meanwhile.
                self.monitor.poll()
                if cause := self.call_counts.peer_failure(frozenset()):
                    raise Failure(cause)
            except BaseException as error:
                raise self.fail(error) from None

    def suspend(self) -> None:
        if self.handle.shares_resources:
            raise ValueError(
                "suspend() cannot be used under NCCL_COMM_SPLIT_SHARE_RESOURCES, as NCCL refuses "
                "to suspend a communicator that shares its resources; unset it on every rank"
            )
        self._control("ncclCommSuspend", abi.SUSPEND_MEM)

    def resume(self) -> None:
        self._control("ncclCommResume")

    def check_window(self, tensor: Tensor) -> None:
        """To NCCL either is fatal."""
        if not self.gpu.can_map(tensor):
            raise ValueError(
                "a window's memory must come from ncclMemAlloc, such as through a "
                "torch.cuda.MemPool, not from cudaMalloc"
            )
        if offset := tensor.data_ptr() % _WINDOW_ALIGNMENT:
            raise ValueError(
                f"a window must start at a multiple of {_WINDOW_ALIGNMENT} bytes, and "
                f"this tensor starts {offset} past one; register the tensor that it is a view of"
            )

    def register_window(self, tensor: Tensor) -> int | None:
        window = ctypes.c_void_p()
        arguments = tensor.data_ptr(), tensor.nbytes, window, abi.WIN_COLL_SYMMETRIC
        self._control("ncclCommWindowRegister", *arguments)
        return window.value

    def deregister_window(self, window: int | None) -> None:
        self._control("ncclCommWindowDeregister", window, collective=False)

    def announce_root(self) -> None:
        self.call_counts.announce_root()

    def roots_so_far(self) -> int:
        return self.call_counts.collectives

    @contextlib.contextmanager
    def awaiting_root(self, root: int) -> Iterator[None]:
        """Waits on the lifeline first, so that no kernel spins on the GPU meanwhile.

        Without one, a death would go unseen, so the call keeps its timeout.
        """

        def ready() -> bool:
            return bool(self.known_failure()) or self.call_counts.root_is_ready(root)

        def finished() -> bool:
            return self.monitor.wait(ready, monotonic() + SLICE)

        if self.monitor.has_coordinator and not ready():
            self.wait(f"a wait for rank {root}", finished, self.known_failure, Deadline(math.inf))
        yield

    def known_failure(self) -> Cause | None:
        return self.closed or self.failure  # `_make` asks `call_counts`, once the call is counted

    def poll(self) -> int:
        result = self.handle.state()
        if result == IN_PROGRESS:
            pause(self._began)
        return result

    def overdue(self, call: str, seconds: float) -> Cause:
        if self.in_flight.current is None:
            cause = timed_out(self.monitor.rank, call, seconds, [])
            return cause._replace(text=f"{cause.text}; NCCL_DEBUG=INFO shows how far NCCL got")
        return self.call_counts.overdue(call, seconds, self.in_flight.current[1])

    def explain(self, call: str, result: int) -> Cause:
        # NCCL's "remote error" is mostly a death, of which the lifeline can name the rank.
        def known() -> Cause | None:
            return self.failure or self.call_counts.peer_failure(_ALL)

        own = super().explain(call, result)
        self.monitor.wait(known, monotonic() + LAST_CHANCE_SECONDS)
        return known() or own

    def release(self, clean: bool) -> None:
        self._watchdog.ending.set()

    def shut(self, cause: Cause, block: bool) -> None:
        if block and self.in_flight.capturers and not (self.closed or self.lock.locked()):
            with contextlib.suppress(Exception):  # it has failed, and so will be aborted anyway
                self.guard(self._mark, "a graph's replay", _ALL)
        if block:
            self.in_flight.closer = callers.current()
        if not self.closed:
            self.closed = cause
            if not self.failure:
                if self.log:
                    self.log.publish()
                self.call_counts.retire()
        if self.failure and not block:  # its group may be closed next, and then cannot wait
            self.handover.hurry()
        # One that was dropped stays tracked until its watchdog ends, so that an exit waits for it.
        if self._watchdog.stop(block):
            self.forget()

    def check_outputs(self) -> None:
        readers, caller = self.handover.readers, callers.current()
        if self.failure and self.in_flight.closer == caller:
            readers.add(self.log.doubtful_threads() if self.log else ())
            if readers.first and not readers.knows(caller):
                self.monitor.told.note()
                raise Failure(self.failure)
        super().check_outputs()

    def forget(self) -> None:
        self.call_counts.forget()
        super().forget()

    def _enqueue(
        self, call: str, peers: frozenset[int], novel: bool, steps: Sequence[Step]
    ) -> None:
        gpu = self.gpu
        if not gpu.is_current():
            with gpu.guard():
                self._enqueue(call, peers, novel, steps)
            return
        stream = gpu.current_stream_handle()
        self._known.caller = caller = callers.current()
        self.in_flight.current = call, peers, caller
        if EVERYONE in peers:
            self.last_collective = caller
        backlog = 0
        try:
            self._make(call, peers, novel, self.launch, (steps, stream))
            if gpu.is_capturing():
                self.in_flight.capturers[caller] = monotonic()
            else:
                backlog = self.in_flight.add(stream, call, peers, self.call_counts.collectives)
        finally:
            self.in_flight.current = None
        self._conclude(stream, backlog)

    def _conclude(self, stream: int, backlog: int) -> None:
        if self.failure:  # the handover counts on this, for a thread that it finds in a call
            raise Failure(self.failure)
        if backlog > self.most_ahead:
            self._catch_up(
                lambda: self.in_flight.backlog(stream) > self.most_ahead // 2, locked=True
            )

    def _mark(self, what: str, peers: frozenset[int]) -> None:
        """Have the watchdog follow all that is on the current stream."""
        with self.gpu.guard():
            if not self.gpu.is_capturing():
                self.in_flight.add(self.gpu.current_stream_handle(), what, peers, 0)
        if self.failure:
            raise Failure(self.failure)

    def _catch_up(self, behind: Callable[[], object], locked: bool) -> None:
        """It needs no deadline: the watchdog holds each call to one, and fails it."""
        began = asked = monotonic()
        while behind() and not (self.failure or self.closed):
            pause(began)
            if monotonic() - asked >= _ASK_EVERY_SECONDS:
                asked = monotonic()
                self.gpu.raise_any_fault()  # after one, no stream writes its counter again
                # The watchdog cannot ask NCCL while this thread holds the lock.
                if locked and (result := self.handle.state()) not in (0, IN_PROGRESS):
                    raise Failure(self.explain("enqueued work", result))
        if cause := self.failure or self.closed:
            raise Failure(cause)

    def _control(self, name: str, *arguments: object, collective: bool = True) -> None:
        function = self.bind(name)  # if NCCL is too old, this fails alone and breaks nothing
        self.synchronize()

        def launch() -> int:
            # Some of these report success while they are still in progress.
            return int(function(self.handle.pointer, *arguments) or self.handle.state())

        def control() -> None:
            peers = _ALL if collective else frozenset()
            self.in_flight.current = name, peers, callers.current()
            self.call_counts.collectives += collective
            if collective and self.log:
                self.log.add(("compare", 0, 0, 0, 0, name.encode()))
            try:
                with self.gpu.guard():
                    self._make(name, peers, True, launch, ())
            finally:
                self.in_flight.current = None

        self.guard(control)

    def _make(
        self,
        call: str,
        peers: frozenset[int],
        novel: bool,
        launch: Callable[..., int],
        given: tuple[Any, ...],
    ) -> None:
        # Once the server has ended, nothing would compare a new call or warn of its abort.
        counts = self.call_counts
        if cause := self.closed or counts.peer_failure(peers) or (peers and self.monitor.cause):
            raise Failure(cause)
        result = self._by_proxy(call, launch, given) if novel and self._blocking else launch(*given)
        if result:
            self._see_through(call, peers, result)
        if self.failure:  # the watchdog cut it short
            raise Failure(self.failure)

    def _see_through(self, call: str, peers: frozenset[int], result: int) -> None:
        self._began = monotonic()
        self.wait_result(call, result, lambda: self.failure or self.call_counts.peer_failure(peers))

    def _by_proxy(self, call: str, launch: Callable[..., int], given: tuple[Any, ...]) -> int:
        """A new kind of call may block while NCCL connects to peers."""
        results, done = [abi.Result.InternalError.value], Event()

        def make() -> None:
            try:
                self.gpu.adopt_thread()
                results.append(self._watchdog.poll_until_done(launch(*given)))
            finally:
                done.set()

        self.in_flight.proxy = Thread(target=make, name="stateless-pg-connect", daemon=True)
        self.in_flight.proxy.start()
        self.wait(call, lambda: done.wait(SLICE), lambda: self.failure, Deadline(self.seconds))
        self.in_flight.proxy = None
        return results[-1]
