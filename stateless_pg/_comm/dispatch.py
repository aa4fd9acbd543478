"""Hands plans to a backend: at once or as a group, and on the right stream."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stateless_pg._comm.backends.base import Backend
from stateless_pg._comm.cuda import Gpu, Stream
from stateless_pg._comm.plan import Plan
from stateless_pg._group.call import public_error
from stateless_pg._group.cause import Failure, describe_exception

_log = logging.getLogger("stateless_pg")


@dataclass
class _Batch:
    depth: int = 1
    plans: list[Plan] = field(default_factory=list)
    stream: Stream | None = None


class Dispatcher:
    """Grouped calls are only noted until the outermost end, so NCCL never has half a group."""

    def __init__(self, backend: Backend, gpu: Gpu | None) -> None:
        self._backend = backend
        self._gpu = gpu
        #: The open group of each thread that has one. Not by its id, which a later thread may get.
        self.batches: dict[threading.Thread, _Batch] = {}  # noqa: TID251
        self.suspended = False

    def submit(self, call: str, stream: object, plan_it: Callable[..., Plan], *given: Any) -> None:
        try:
            if self._backend.closed:
                raise Failure(self._backend.closed)
            if self.suspended:
                raise ValueError(
                    f"{call} cannot run on a suspended communicator; resume() it first"
                )
            if stream is None:
                self._take(plan_it(*given))
            elif self._gpu is None:
                raise ValueError(f"a CPU communicator has no streams, but stream is {stream!r}")
            else:
                chosen = self._gpu.check_stream(stream)
                with self._gpu.using(chosen):
                    plan = plan_it(*given)
                    self._take(plan)
                    self._gpu.keep_until_done(plan.tensors, chosen)
        except BaseException as error:
            raise self.public(call, error) from None

    def begin(self) -> None:
        if batch := self.batches.get(threading.current_thread()):
            batch.depth += 1
        else:
            self.batches[threading.current_thread()] = _Batch()

    def noted(self) -> int:
        """How many calls this thread's open group holds."""
        return len(self.batches[threading.current_thread()].plans)

    def end(self, keep: int | None = None) -> None:
        """Close a level of this thread's group, dropping any calls past the first `keep`."""
        batch = self.batches.get(threading.current_thread())
        if batch is None:
            raise ValueError("group_end() has no group_start() before it on this thread")
        batch.plans = batch.plans[:keep]
        batch.depth -= 1
        if batch.depth:
            return
        del self.batches[threading.current_thread()]
        if not batch.plans:
            return
        call = "a group of " + ", ".join(dict.fromkeys(plan.call for plan in batch.plans))
        try:
            if self._gpu and batch.stream is not None:
                with self._gpu.using(batch.stream):
                    self._run(call, batch.plans)
            else:
                self._run(call, batch.plans)
        except BaseException as error:
            raise self.public(call, error) from None

    def abandon(self) -> None:
        if held := sum(len(batch.plans) for batch in list(self.batches.values())):
            _log.warning("%d calls never ran, as no group_end() followed their group_start()", held)

    def refuse_in_group(self, call: str) -> None:
        if threading.current_thread() in self.batches:
            raise ValueError(f"{call} cannot be called between group_start() and group_end()")

    def _take(self, plan: Plan) -> None:
        batch = self.batches.get(threading.current_thread()) if self.batches else None
        if batch is None:
            self._run(plan.call, (plan,))
            return
        if self._gpu:
            stream = self._gpu.current_stream()
            if batch.plans and stream != batch.stream:
                raise ValueError("all the calls of a group must be on one stream")
            batch.stream = stream
        batch.plans.append(plan)

    def _run(self, call: str, plans: Sequence[Plan]) -> None:
        _check_messages_to_self(plans, self._backend.link.rank)
        if len(plans) > 1:
            # Some collectives are made of sends and receives, and so share their queues. The
            # caller's own go last on every rank, so that the two kinds cannot cross.
            plans = sorted(plans, key=lambda plan: plan.call in ("send", "recv"))
        self._backend.run(call, plans)
        if copies := [finish for plan in plans for finish in plan.after]:
            for finish in copies:
                finish()
            self._backend.follow_copies()

    def public(self, call: str, error: BaseException) -> BaseException:
        if isinstance(error, Failure):
            return public_error(error.cause, call, self._backend.link.label)
        if not isinstance(error, Exception):  # Ctrl-C, while staging
            self._backend.abort(describe_exception(error))
        return error


def _check_messages_to_self(plans: Sequence[Plan], rank: int) -> None:
    own = [p.steps[0] for p in plans if p.call in ("send", "recv") and p.steps[0].peer == rank]
    if own:
        sent = [(step.numel, step.element) for step in own if step.name == "send"]
        if sent != [(step.numel, step.element) for step in own if step.name == "recv"]:
            raise ValueError(
                "a send to this rank itself needs a recv of the same size and dtype in its group"
            )
