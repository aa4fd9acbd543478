"""Sends and receives of CPU tensors, with tags and from any rank. A communicator has neither.

A send puts its tensor on the communicator, and an *envelope* on a private group. While a receive is
pending, a thread reads the envelopes, and then takes each tensor off the communicator: into its
receive's, or into a spare one if it has none yet. So no call is ever made on the communicator in
the hope that a rank will send, and a group that receives nothing does nothing.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, sleep
from typing import Any, cast

import torch
from torch import Tensor

from stateless_pg import _codec as codec
from stateless_pg._comm import PyNcclCommunicator, internals_of
from stateless_pg._core import arguments, tensors
from stateless_pg._core.call import public_error
from stateless_pg._core.deadline import PATIENCE, SLICE, Deadline
from stateless_pg._core.failure import FORKED, Cause, Failure, aborted, timed_out
from stateless_pg._core.text import describe_exception, dtype_name
from stateless_pg._group import GroupBootstrap
from stateless_pg._os.threads import Event, Thread
from stateless_pg._work import Task, Work, task_of
from stateless_pg.integrations.torch_distributed._matching import Matcher

#: How long the thread waits for an envelope before it looks at the group and the deadlines.
_LOOK_SECONDS = 0.25
_REPORT_AFTER_SECONDS = 1.0
_JOIN_SECONDS = 10.0


class _Receive(Task):
    """Its result is the rank that sent."""

    def __init__(self, mailbox: Mailbox, tensor: Tensor, src: int | None, tag: int) -> None:
        super().__init__(f"recv(src={src}, tag={tag})", mailbox.label)
        self.tensor, self.src = tensor, src
        #: The deadline is set by `Mailbox.start_clock`.
        self.began, self.deadline = monotonic(), Deadline(math.inf)
        self._mailbox = mailbox

    def interrupted(self, error: BaseException) -> None:
        self._mailbox.abort(describe_exception(error))


class Mailbox:
    """It ends with `comm`'s group, if not before. `envelopes` is over a group that it then owns."""

    def __init__(self, comm: PyNcclCommunicator, envelopes: GroupBootstrap, seconds: float) -> None:
        self._comm, self._envelopes, self._post = comm, envelopes, envelopes.member
        self._monitor = internals_of(comm).monitor
        self.label, self.seconds = self._monitor.label, seconds
        self._matcher: Matcher[_Receive, Tensor] = Matcher()
        #: The unfinished receives that have a deadline, soonest first.
        self._timed: dict[_Receive, None] = {}
        self._to_self: deque[Tensor] = deque()
        #: Guards the matcher. A receive that has been taken out of it is its taker's to end.
        self._lock = threading.RLock()
        #: Keeps the envelopes in the order of their tensors.
        self._sending = threading.Lock()
        self._wanted = Event()
        self._thread: Thread | None = None
        self._closed: Cause | None = None
        self._reported: _Receive | None = None
        self._monitor.dependents.add(self)

    def send(self, tensor: Tensor, dst: int, tag: int) -> list[Work]:
        """What the caller must still wait for."""
        dst = self._check(tensor, dst, "dst")
        call, works = f"send(dst={dst}, tag={tag})", []
        self._ensure_usable(call)
        envelope = codec.encode([tag, tensor.dtype, tensor.numel()])
        with self._sending, self._breaking(call):
            if dst == self._comm.rank:
                self._to_self.append(tensors.blank_like(tensor, tensor.dtype))
                tensors.copy(self._to_self[-1], tensor)
            else:
                works.append(self._comm.send(tensor, dst, async_op=True))
            self._post.send(envelope, dst, Deadline(self.seconds))
        return works

    def receive(self, tensor: Tensor, src: int | None, tag: int) -> Work:
        receive = _Receive(self, tensor, self._check(tensor, src, "src"), tag)
        self._ensure_usable(receive.call)
        with self._breaking(receive.call):
            with self._lock:
                if self._closed:
                    raise Failure(self._closed)
                early = self._matcher.post(receive, tag, receive.src)
                if not (early or self._thread):
                    self._thread = Thread(target=self._serve, name="stateless-pg-recv", daemon=True)
                    self._thread.start()
            if early:
                self._fill(receive, *early)
            else:
                self._wanted.set()
        return Work(receive)

    def start_clock(self, work: Work) -> None:
        """As on Gloo, a receive that nobody waits for may stand for as long as the job runs."""
        receive = cast(_Receive, task_of(work))
        if receive.poll() or receive.is_inherited():  # before any lock: see _os/threads.py
            return
        with self._lock:
            if receive not in self._timed:
                receive.deadline = Deadline(self.seconds)
                self._timed[receive] = None
        receive.when_done(lambda: self._timed.pop(receive, None))

    def abort(self, reason: str) -> None:
        self._fail_receives(self._monitor.fail(aborted(self._comm.rank, reason), 0))

    def close(self, cause: Cause, block: bool) -> None:
        if self._closed or self._post.cause is FORKED:
            return
        self._closed = cause
        self._monitor.dependents.discard(self)
        self._wanted.set()
        self._fail_receives(cause)
        self._post.close(block)
        # A thread that is inside torch when Python shuts down aborts the process.
        if block and self._thread and self._thread is not threading.current_thread():
            self._comm.destroy()
            self._thread.join(_JOIN_SECONDS)

    def check_outputs(self) -> None:
        """Each receive's own error has said all."""

    def _check(self, tensor: Tensor, peer: Any, name: str) -> Any:
        try:
            tensors.check(tensor, "tensor", self._comm.device)
            if name == "src":
                tensors.check_writable(tensor, "tensor")
                if peer is None:
                    return None
            return arguments.rank(peer, self._comm.world_size, name)
        except Exception:
            internals_of(self._comm).note_refusal(transfer=True)
            raise

    def _ensure_usable(self, call: str) -> None:
        if cause := self._closed or self._monitor.cause:  # before any lock: see _os/threads.py
            raise public_error(cause, call, self.label)

    @contextmanager
    def _breaking(self, call: str) -> Iterator[None]:
        """A call that is half made leaves the ranks out of step."""
        try:
            yield
        except BaseException as error:
            cause = self._break(error)
            if isinstance(error, Failure):
                raise public_error(cause, call, self.label) from None
            raise

    def _break(self, error: BaseException) -> Cause:
        if isinstance(error, Failure):
            cause = self._closed or self._monitor.fail(error.cause, PATIENCE)
        else:  # if it is the communicator's error, its cause stands already
            own = aborted(self._comm.rank, describe_exception(error))
            cause = self._closed or self._monitor.fail(own, 0)
        self._fail_receives(cause)
        return cause

    def _fail_receives(self, cause: Cause) -> None:
        with self._lock:
            receives = self._matcher.clear()
        for receive in receives:
            receive.fail(Failure(cause))

    def _serve(self) -> None:
        while not self._closed:
            self._wanted.clear()
            with self._lock:
                oldest = next(iter(self._timed.copy() or self._matcher.receives), None)
            if oldest:
                try:
                    self._listen(oldest)
                except BaseException as error:
                    self._break(error)
            elif not self._closed:
                self._wanted.wait(None)

    def _listen(self, oldest: _Receive) -> None:
        """Deliver one message, or find why none has come."""
        if cause := self._monitor.poll():
            raise Failure(cause)
        # Only those who left before the look: what they sent is then ahead of its answer.
        gone = self._monitor.departures
        look = Deadline(min(_LOOK_SECONDS, oldest.deadline.remaining()))
        try:
            self._post.receive_any(oldest.call, look, self._deliver)
        except Failure as failure:
            if self._post.cause or failure.cause.kind not in ("lost", "timeout"):
                raise
            if failure.cause.kind == "lost":
                self._miss(failure.cause)
            elif failure.cause != self._post.lifeline.silence(look):
                for rank in gone.keys() & self._awaited():
                    raise Failure(gone[rank]) from None
            elif oldest.deadline.passed():
                raise Failure(self._post.lifeline.silence(oldest.deadline)) from None
        self._keep_time(oldest)

    def _awaited(self) -> set[int | None]:
        with self._lock:
            return {receive.src for receive in self._matcher.receives}

    def _miss(self, loss: Cause) -> None:
        """Some ranks have died, or all others have left."""
        if self._awaited() & {None, *loss.ranks}:
            raise Failure(loss)
        sleep(SLICE)  # if this rank is alone and waits for itself, no look takes any time

    def _keep_time(self, oldest: _Receive) -> None:
        """Tell `status` of a long wait, and end it at its deadline."""
        deadline, own = oldest.deadline, self._comm.rank
        if self._reported and (self._reported.poll() or self._reported is not oldest):
            self._reported = None
            self._monitor.waited()
        if oldest.poll():
            return
        others = (r for r in range(self._comm.world_size) if r != own)
        missing = [r for r in others if oldest.src in (None, r)]
        if deadline.passed():
            raise Failure(timed_out(own, oldest.call, deadline.seconds, missing))
        waited = monotonic() - oldest.began
        if waited >= _REPORT_AFTER_SECONDS and not self._reported:
            self._reported = oldest
            self._monitor.waiting(oldest.call, waited, missing)

    def _deliver(self, src: int, envelope: Any) -> None:
        tag, dtype, count = codec.decode(envelope)
        with self._lock:
            receive = self._matcher.claim(tag, src)
        try:
            if receive and src != self._comm.rank:
                _compare(receive, self._comm.rank, src, dtype, count)
                self._take(receive.tensor, src)
                receive.finish(src)
                return
            if src == self._comm.rank:
                message = self._to_self.popleft()
            else:
                message = torch.empty(count, dtype=dtype, device="cpu")
                self._take(message, src)
            with self._lock:  # its receive may have been made meanwhile
                receive = receive or self._matcher.claim(tag, src)
                if not receive:
                    self._matcher.keep(message, tag, src)
            if receive:
                self._fill(receive, src, message)
        except BaseException as error:
            cause = self._break(error)
            if receive:
                receive.fail(Failure(cause))

    def _take(self, tensor: Tensor, src: int) -> None:
        """A plain call could get stuck behind a send that the caller's thread makes just then."""
        self._comm.recv(tensor, src, async_op=True).wait()

    def _fill(self, receive: _Receive, src: int, message: Tensor) -> None:
        _compare(receive, self._comm.rank, src, message.dtype, message.numel())
        tensors.copy(receive.tensor, message)
        receive.finish(src)


def _compare(receive: _Receive, own: int, src: int, dtype: torch.dtype, count: int) -> None:
    wanted = receive.tensor
    if (wanted.dtype, wanted.numel()) != (dtype, count):
        text = (
            f"rank {src} sent {count} elements of {dtype_name(dtype)}, but rank {own}'s "
            f"{receive.call} is for {wanted.numel()} of {dtype_name(wanted.dtype)}; "
            "the ranks' calls must agree"
        )
        raise Failure(Cause("mismatch", text, sorted({src, own})))
