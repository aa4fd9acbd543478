"""CUDA tensors, through libnccl: the caller's side. watchdog.py looks after what it enqueues."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from time import monotonic
from typing import Any

from torch import Tensor

from stateless_pg._comm.backends.call_counts import EVERYONE, CallCounts
from stateless_pg._comm.backends.library import IN_PROGRESS, LibraryBackend
from stateless_pg._comm.backends.nccl.call_checks import CallChecks
from stateless_pg._comm.backends.nccl.call_log import CallLog
from stateless_pg._comm.backends.nccl.handover import Handover
from stateless_pg._comm.backends.nccl.in_flight import InFlight
from stateless_pg._comm.backends.nccl.watchdog import LAST_CHANCE_SECONDS, Watchdog, pause
from stateless_pg._comm.cuda import Gpu
from stateless_pg._comm.link import Link, NoLifeline
from stateless_pg._comm.plan.steps import COLLECTIVES, Facts, Plan, Step
from stateless_pg._core import callers
from stateless_pg._core.callers import Caller
from stateless_pg._core.deadline import SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure, timed_out
from stateless_pg._nccl import abi
from stateless_pg._nccl.library import NCCLLibrary
from stateless_pg._os import threads
from stateless_pg._os.threads import Event

_ALL = frozenset([EVERYONE])
_ASK_EVERY_SECONDS = 0.25
#: Peers that synchronize too have reported their calls within this time.
_ASK_AFTER_SECONDS = 0.003
_WINDOW_ALIGNMENT = 4096

_log = logging.getLogger("stateless_pg")


class NcclBackend(LibraryBackend):
    """With `blocking`, every rank must be one of ours. See `Watchdog._connect`."""

    name = "nccl"
    #: Past this many unfinished calls on a stream, the caller waits here, where Ctrl-C can reach
    #: it, rather than inside CUDA once the launch queue is full.
    most_ahead = 256

    def __init__(
        self,
        link: Link,
        seconds: float,
        library: NCCLLibrary,
        gpu: Gpu,
        comm_id: int,
        blocking: bool,
    ) -> None:
        self.gpu = gpu
        self.blocking = blocking
        self.checks: CallChecks | None = None
        self.call_counts = CallCounts(link, comm_id)
        self.in_flight = InFlight(gpu)
        #: The call that is being made, the peers that it needs and its thread. Each is a new tuple.
        self.current: tuple[str, frozenset[int], Caller] | None = None
        #: The thread that is making it in the caller's place, if any.
        self.proxy: threads.Thread | None = None
        #: The threads whose graphs may replay its work, unseen by `in_flight`, each with when.
        self.capturers: dict[Caller, float] = {}
        #: The thread that waits for it to close, which `check_outputs` then tells of any failure.
        self.closer: Caller | None = None
        compared = link.world_size > 1 and not isinstance(link.line, NoLifeline)
        self.log = CallLog(link, comm_id) if compared else None
        self._tried: set[Hashable] = set()
        self._began = 0.0
        self._last_collective: Caller | None = None
        self._watchdog = Watchdog(self)
        self.handover = Handover(self, link.line, comm_id)
        super().__init__(link, seconds, library)

    def connect(self, unique_id: abi.UniqueId, deadline: Deadline) -> None:
        def init() -> None:
            self._watchdog.start(unique_id)
            self.wait(
                "PyNcclCommunicator()",
                lambda: self._watchdog.connected.wait(SLICE),
                lambda: self.failure or self.link.departure(),
                deadline,
            )

        self.guard(init)

    def carry_out(self, call: str, plans: Sequence[Plan]) -> None:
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
        self._enqueue(call, peers, novel, self.launch, steps)

    def enqueue_one(self, facts: Facts, launch: Callable[..., int], packed: bytes) -> None:
        """`carry_out` for a step that fast_path.py has checked and packed."""
        call, count, _, _, peer, _ = facts
        if self.log:
            self.log.add(facts)
        needed = self.call_counts.count(call, peer)
        kind = call, count.bit_length(), peer
        if novel := kind not in self._tried:
            self._tried.add(kind)
        self._enqueue(
            call, _ALL if needed == EVERYONE else frozenset([needed]), novel, launch, packed
        )

    def follow_copies(self) -> None:
        self.guard(self._mark, "copying a result into place", frozenset())

    def synchronize(self) -> None:
        self.in_turn(lambda: None)  # another thread's call may not be enqueued yet
        with self.gpu.guard():
            if self.gpu.is_capturing():
                raise ValueError("synchronize() cannot be called while a graph is captured")
            if self.capturers:
                self.guard(self._mark, "a graph's replay", _ALL)
            try:
                counts = self.log.counts() if self.log else {}
                # With this wait, the thread's last collective is a blocking one, as on the CPU.
                blocking = (
                    self._last_collective == callers.current() and self.in_flight.unfinished()
                )
                with self.claiming([COLLECTIVES] if blocking and not self.claims else []):
                    self._catch_up(self.in_flight.unfinished, locked=False)
                self.confirm(counts, "synchronize", Deadline(self.seconds))
                # Work that finished proves nothing if a peer has aborted meanwhile.
                self.line.poll()
                if cause := self.call_counts.peer_failure(frozenset()):
                    raise Failure(cause)
            except BaseException as error:
                raise self.fail(error) from None

    def confirm(self, counts: dict[int, int], call: str, deadline: Deadline) -> None:
        """Wait until every rank is known to have made the same calls as those counted."""
        line, log = self.line, self.log

        def settled() -> bool:
            return not (log and log.unconfirmed(counts)) or bool(line.cause)

        while log and log.unconfirmed(counts):
            if not line.wait(settled, monotonic() + _ASK_AFTER_SECONDS):
                log.ask()
                line.wait(settled, monotonic() + SLICE)
            if peers := log.unconfirmed(counts):
                if cause := self.failure or self.call_counts.peer_failure(peers) or line.cause:
                    raise Failure(cause)
                if deadline.passed():
                    made = self.call_counts.collectives
                    raise Failure(self.call_counts.overdue(call, deadline.seconds, peers, made))

    def needed_peers(self) -> set[int]:
        current = self.current  # first, as a call is added to `in_flight` before this is cleared
        return self.in_flight.peers().union(
            current[1] if current else (), _ALL if self.capturers else ()
        )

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

    @contextlib.contextmanager
    def awaiting_root(self, root: int) -> Iterator[None]:
        """Waits on the lifeline first, so that no kernel spins on the GPU meanwhile.

        Without one, a death would go unseen, so the call keeps its timeout.
        """

        def ready() -> bool:
            return bool(self.known_failure()) or self.call_counts.root_is_ready(root)

        def finished() -> bool:
            return self.line.wait(ready, monotonic() + SLICE)

        if not (isinstance(self.line, NoLifeline) or ready()):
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
        if self.current is None:
            cause = timed_out(self.link.rank, call, seconds, [])
            return cause._replace(text=f"{cause.text}; NCCL_DEBUG=INFO shows how far NCCL got")
        return self.call_counts.overdue(
            call, seconds, self.current[1], self.call_counts.collectives
        )

    def explain(self, call: str, result: int) -> Cause:
        # NCCL's "remote error" is mostly a death, of which the lifeline can name the rank.
        def known() -> Cause | None:
            return self.failure or self.call_counts.peer_failure(_ALL)

        own = super().explain(call, result)
        self.line.wait(known, monotonic() + LAST_CHANCE_SECONDS)
        return known() or own

    def release(self, clean: bool) -> None:
        self._watchdog.ending.set()

    def close(self, cause: Cause, block: bool) -> None:
        if block and self.capturers and not (self.closed or self.lock.locked()):
            with contextlib.suppress(Exception):  # it has failed, and so will be aborted anyway
                self.guard(self._mark, "a graph's replay", _ALL)
        if block:
            self.closer = callers.current()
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
        if self.failure and self.closer == caller:
            readers.add(self.log.doubtful_threads() if self.log else ())
            if readers.first and not readers.knows(caller):
                self.line.told.note()
                raise Failure(self.failure)

    def close_at_exit(self) -> None:
        super().close_at_exit()
        try:
            self.check_outputs()
        except Failure as failure:
            _log.error("%s", failure.cause.error("an enqueued call", self.link.label))

    def forget(self) -> None:
        self.call_counts.forget()
        super().forget()

    def _enqueue(
        self, call: str, peers: frozenset[int], novel: bool, launch: Callable[..., int], *given: Any
    ) -> None:
        gpu = self.gpu
        if not gpu.is_current():
            with gpu.guard():
                self._enqueue(call, peers, novel, launch, *given)
            return
        stream = gpu.current_stream_handle()
        self.current = call, peers, (caller := callers.current())
        if EVERYONE in peers:
            self._last_collective = caller
        backlog = 0
        try:
            self._make(call, peers, novel, launch, (*given, stream))
            if gpu.is_capturing():
                self.capturers[caller] = monotonic()
            else:
                backlog = self.in_flight.add(stream, call, peers, self.call_counts.collectives)
        finally:
            self.current = None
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
            self.current = name, peers, callers.current()
            self.call_counts.collectives += collective
            if collective and self.log:
                self.log.add(("compare", 0, 0, 0, 0, name.encode()))
            try:
                with self.gpu.guard():
                    self._make(name, peers, True, launch, ())
            finally:
                self.current = None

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
        if (
            cause := self.closed
            or self.call_counts.peer_failure(peers)
            or (peers and self.line.cause)
        ):
            raise Failure(cause)
        result = self._by_proxy(call, launch, given) if novel and self.blocking else launch(*given)
        if result:
            self._began = monotonic()
            self.wait_result(
                call, result, lambda: self.failure or self.call_counts.peer_failure(peers)
            )
        if self.failure:  # the watchdog cut it short
            raise Failure(self.failure)

    def _by_proxy(self, call: str, launch: Callable[..., int], given: tuple[Any, ...]) -> int:
        """A new kind of call may block while NCCL connects to peers, where Ctrl-C cannot reach."""
        results, done = [abi.Result.InternalError.value], Event()

        def make() -> None:
            try:
                self.gpu.adopt_thread()
                results.append(self._watchdog.poll_until_done(launch(*given)))
            finally:
                done.set()

        self.proxy = threads.Thread(target=make, name="stateless-pg-connect", daemon=True)
        self.proxy.start()
        self.wait(call, lambda: done.wait(SLICE), lambda: self.failure, Deadline(self.seconds))
        self.proxy = None
        return results[-1]
