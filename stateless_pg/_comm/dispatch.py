"""Hands plans to a backend: at once, as a group or in the background, and on the right stream."""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from torch import Tensor

from stateless_pg._comm.backends.base import Backend, Overlapping
from stateless_pg._comm.background.base import Background, Job, Ticket
from stateless_pg._comm.background.on_stream import OnStream
from stateless_pg._comm.background.on_thread import OnThread
from stateless_pg._comm.cuda import Stream
from stateless_pg._comm.plan import grouped_calls
from stateless_pg._comm.plan.refusal_counts import Refusals
from stateless_pg._comm.plan.steps import COLLECTIVES, Plan, lane_of
from stateless_pg._core.call import public_error
from stateless_pg._core.failure import Failure
from stateless_pg._core.text import describe_exception
from stateless_pg._work import Work
from stateless_pg.errors import StatelessError

_log = logging.getLogger("stateless_pg")
_TRANSFERS = ("send", "recv")


@dataclass
class _Batch:
    depth: int = 1
    plans: list[Plan] = field(default_factory=list)
    tickets: list[Ticket] = field(default_factory=list)
    stream: Stream | None = None
    #: How many of its levels are blocks, which end whatever happens.
    blocks: int = 0
    #: Set once a call has raised in a level that is no block. The caller may have skipped the end.
    left_open: bool = False


class Dispatcher:
    """Grouped calls are only noted until the outermost end, so NCCL never has half a group."""

    def __init__(self, backend: Backend, owner: object) -> None:
        self._backend = backend
        self._gpu = gpu = backend.gpu
        self._owner = weakref.ref(owner)
        self.background: Background = (
            OnStream(backend, gpu) if gpu else OnThread(backend, cast(Overlapping, backend))
        )
        backend.background = self.background
        #: The open group of each thread that has one. Not by its id, which a later thread may get.
        self.batches: dict[threading.Thread, _Batch] = {}  # noqa: TID251
        self.refusals = Refusals(backend.monitor.world_size)
        self.suspended = False

    def submit(
        self, call: str, stream: object, async_op: bool, plan_it: Callable[..., Plan], *given: Any
    ) -> Work | None:
        try:
            if self._backend.closed:
                raise Failure(self._backend.closed)
            if stream is None:
                return self._take(call, async_op, plan_it, given)[1]
            with self.refusing(call in _TRANSFERS):
                if self._gpu is None:
                    raise ValueError(f"a CPU communicator has no streams, but stream is {stream!r}")
                chosen = self._gpu.check_stream(stream)
            with self._gpu.using(chosen):
                plan, work = self._take(call, async_op, plan_it, given)
                self._gpu.keep_until_done([*plan.read, *plan.written], chosen)
            return work
        except BaseException as error:
            if batch := self.batches.get(threading.current_thread()):
                batch.left_open = batch.depth > batch.blocks
            raise self.public(call, error) from None

    @contextlib.contextmanager
    def refusing(self, transfer: bool = False) -> Iterator[None]:
        """Around the checks of a call that peers make too."""
        try:
            yield
        except Exception:
            self.refusals.note(transfer)
            raise

    def begin(self) -> None:
        if batch := self.batches.get(threading.current_thread()):
            batch.depth += 1
        else:
            self.batches[threading.current_thread()] = _Batch()

    @contextlib.contextmanager
    def block(self, kinds: Sequence[bool]) -> Iterator[None]:
        """A group that runs nothing if it raises. `kinds` is each `transfer` that it may hold.

        Ranks may get unequally far through it, so it then counts as one refusal of each kind.
        """
        refusals = self.refusals
        self.begin()
        batch = self.batches[threading.current_thread()]
        batch.blocks += 1
        held, counts = len(batch.plans), (refusals.collectives, refusals.transfers)
        issued = len(batch.tickets)
        try:
            yield
        except BaseException as error:
            _void(batch.tickets[issued:], error)
            del batch.plans[held:], batch.tickets[issued:]
            refusals.collectives, refusals.transfers = counts
            for transfer in kinds:
                refusals.note(transfer)
            raise
        finally:
            batch.blocks -= 1
            self.end()

    def as_one(self, call: str, async_op: bool, make_calls: Callable[[], None]) -> Work | None:
        """A group of transfers, with one `Work` for them all."""
        with self.block(kinds=(True,)):
            batch = self.batches[threading.current_thread()]
            held = len(batch.plans)
            make_calls()
            if not async_op:
                return None
            ticket = Ticket(call, batch.plans[held:], self.background)
            if ticket.plans:
                batch.tickets.append(ticket)
            else:
                ticket.finish(None)
        return Work(ticket)

    def end(self) -> None:
        """Close a level of this thread's group."""
        batch = self.batches.get(threading.current_thread())
        if batch is None:
            raise ValueError("group_end() has no group_start() before it on this thread")
        batch.depth -= 1
        batch.left_open &= batch.depth > batch.blocks
        if batch.depth:
            return
        del self.batches[threading.current_thread()]
        try:
            if batch.plans:
                self._run_batch(batch)
        except BaseException as error:
            _void(batch.tickets, error)
            raise

    def _run_batch(self, batch: _Batch) -> None:
        try:
            grouped_calls.check_messages_to_self(batch.plans, self._backend.monitor.rank)
            grouped_calls.check_memory(batch.plans)
        except Exception:
            for transfer in {plan.lane != COLLECTIVES for plan in batch.plans}:
                self.refusals.note(transfer)
            raise
        call = "a group of " + ", ".join(dict.fromkeys(plan.call for plan in batch.plans))
        # Some collectives are made of sends and receives, and so share their queues. The caller's
        # own go last on every rank, so that the two kinds cannot cross.
        plans = sorted(batch.plans, key=lambda plan: plan.call in _TRANSFERS)
        try:
            if self._gpu and batch.stream is not None:
                with self._gpu.using(batch.stream):
                    self._run(call, plans, batch.tickets, grouped=True)
            else:
                self._run(call, plans, batch.tickets, grouped=True)
        except BaseException as error:
            raise self.public(call, error) from None

    def await_writable(self, call: str, tensor: Tensor) -> None:
        """For a collective whose result its caller will copy into `tensor`."""
        if self.background.pending and not self._backend.closed:
            plan = Plan(call)
            plan.written.append(tensor)
            with self.refusing():
                self.background.refuse_retry(plan)
            self.background.await_rivals(plan)

    def abandon(self) -> None:
        if held := sum(len(batch.plans) for batch in list(self.batches.values())):
            _log.warning("%d calls never ran, as no group_end() followed their group_start()", held)

    def refuse_in_group(self, call: str) -> None:
        if threading.current_thread() in self.batches:
            raise ValueError(f"{call} cannot be called between group_start() and group_end()")

    def refuse_if_suspended(self, call: str) -> None:
        if self.suspended:
            raise ValueError(f"{call} cannot run on a suspended communicator; resume() it first")

    def public(self, call: str, error: BaseException) -> BaseException:
        if isinstance(error, Failure):
            return public_error(error.cause, call, self._backend.monitor.label)
        if not isinstance(error, Exception):
            self._backend.abort(describe_exception(error))
        return error

    def _take(
        self, call: str, async_op: bool, plan_it: Callable[..., Plan], given: Sequence[Any]
    ) -> tuple[Plan, Work | None]:
        if self.batches and (batch := self.batches.get(threading.current_thread())):
            batch.plans.append(plan := self._plan(call, plan_it, given, batch))
            if not async_op:
                return plan, None
            batch.tickets.append(Ticket(call, (plan,), self.background))
            return plan, Work(batch.tickets[-1])
        # From before any planning, which can take longer than another thread's whole call.
        peer = given[-1] if call in _TRANSFERS else 0
        with self._backend.claiming(
            [lane_of(call, peer)] if type(peer) is int and peer >= 0 else []
        ):
            plan = self._plan(call, plan_it, given, None)
            tickets = [Ticket(call, (plan,), self.background)] if async_op else []
            self._run(call, (plan,), tickets)
        return plan, Work(tickets[0]) if tickets else None

    def _plan(
        self, call: str, plan_it: Callable[..., Plan], given: Sequence[Any], batch: _Batch | None
    ) -> Plan:
        try:
            self.refuse_if_suspended(call)
            if batch and batch.left_open:
                raise ValueError(
                    f"{call} would only be held, as a call has raised since group_start() and "
                    "group_end() has not been called; call it, or use `with comm.grouped():`"
                )
            plan = plan_it(*given)
            if self.background.pending:
                self.background.refuse_retry(plan)
            if batch is None:
                grouped_calls.check_messages_to_self((plan,), self._backend.monitor.rank)
            elif self._gpu:
                stream = self._gpu.current_stream()
                if batch.plans and stream != batch.stream:
                    raise ValueError("all the calls of a group must be on one stream")
                batch.stream = stream
        except Exception:
            self.refusals.note(call in _TRANSFERS)
            raise
        if self.refusals.untold:
            self.refusals.stamp(plan)
        return plan

    def _run(
        self, call: str, plans: Sequence[Plan], tickets: Sequence[Ticket], grouped: bool = False
    ) -> None:
        backend = self._backend
        if not (tickets or self.background.pending):
            backend.run(plans, backend.perform, call, plans)
            return
        job = Job(call, backend.monitor.label, plans, self._owner())
        # One plain call in a group is enough for its end to wait.
        job.asynchronous = sum(len(ticket.plans) for ticket in tickets) == len(plans)
        job.grouped = grouped
        backend.run(plans, self._start, job, tickets)

    def _start(self, job: Job, tickets: Sequence[Ticket]) -> None:
        self.background.start(job)
        for ticket in tickets:
            ticket.follow(job)
        if not job.asynchronous:
            self.background.see_through(job)


def _void(tickets: Sequence[Ticket], error: BaseException) -> None:
    """For those that never got a job."""
    for ticket in tickets:
        if not ticket.job:
            reason = f"this {ticket.call} never ran, as its group raised "
            ticket.fail(
                error
                if isinstance(error, StatelessError)
                else ValueError(reason + describe_exception(error))
            )
