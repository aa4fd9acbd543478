"""The caller's side of the Gloo backend: it hands steps to lanes, and waits where it can stop."""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from stateless_pg._comm.backends.base import PATIENCE, Backend
from stateless_pg._comm.backends.call_counts import EVERYONE, Ledger
from stateless_pg._comm.backends.gloo import listeners
from stateless_pg._comm.backends.gloo.algorithms import Algorithms, as_bytes, copy
from stateless_pg._comm.backends.gloo.channel import Channel, sever
from stateless_pg._comm.backends.gloo.connect import Dialer
from stateless_pg._comm.backends.gloo.worker import TRANSFERS, Lane
from stateless_pg._comm.link import Exchange, Link, NoLifeline
from stateless_pg._comm.plan.steps import Step
from stateless_pg._core.deadline import SLICE, Deadline, for_torch
from stateless_pg._core.failure import Cause, Failure, timed_out
from stateless_pg._nccl.library import NCCLLibrary
from stateless_pg._os.threads import Event

#: A lane's job, and the peer that it needs.
_Key = tuple[str, int]

_COLLECTIVES: _Key = ("collective", EVERYONE)
#: Gloo's tags for what each kind of lane sends and receives.
_TAGS = {"collective": (1, 1), "send": (2, 3), "recv": (3, 2)}
#: Gloo's own timeouts come well after ours, which can say who was missing.
_MARGIN_SECONDS = 5.0
_STOP_SECONDS = 2.0


class GlooBackend(Backend):
    name = "gloo"

    def __init__(self, link: Link, seconds: float, library: NCCLLibrary, channel: int) -> None:
        self.dialer = Dialer(link, seconds + _MARGIN_SECONDS, threads=1)
        self._reduce = library._bind("statelessReduce")
        self._ledger = Ledger(link, channel)
        self._gloo: Any = None
        self._lanes: dict[_Key, Lane] = {}
        self._active: dict[_Key, Lane] = {}
        self._news = Event()
        super().__init__(link, seconds)

    def connect(self, landmark: str | None, exchange: Exchange, deadline: Deadline) -> None:
        def dial() -> None:
            self._gloo = self.dialer.dial(
                landmark, exchange, deadline, lambda: self.closed or self.link.departure()
            )

        if self.link.world_size > 1:
            self.guard(dial)

    def execute(self, call: str, steps: Sequence[Step]) -> None:
        work: defaultdict[_Key, list[Step]] = defaultdict(list)
        for step in steps:
            peer = self._ledger.count(step.name, step.peer)
            work[(step.name, peer) if step.name in TRANSFERS else _COLLECTIVES].append(step)
        rank = self.link.rank
        to_self = zip(work.pop(("send", rank), []), work.pop(("recv", rank), []), strict=True)
        self._active = {key: self._lanes.get(key) or self._new_lane(key) for key in work}
        for key, lane in self._active.items():
            lane.start(work[key], self.leader)
        self.wait(call, self._finished, self._trouble, Deadline(self.seconds))
        for sent, received in to_self:  # last, so that a mismatch writes nothing
            copy(as_bytes(received.target), as_bytes(sent.source))

    def awaited(self) -> list[int]:
        peers = {lane.channel.awaited for lane in self._active.values() if not lane.idle}
        return sorted(peer for peer in peers if peer is not None)

    def overdue(self, call: str, seconds: float) -> Cause:
        if isinstance(self.line, NoLifeline):
            return timed_out(self.link.rank, call, seconds, self.awaited())
        return self._ledger.overdue(call, seconds, self._needed(), self._ledger.collectives)

    def release(self, clean: bool) -> None:
        if self._gloo is not None:
            sever(self._gloo)
        deadline = Deadline(_STOP_SECONDS)
        for lane in self._lanes.values():
            lane.stop(deadline.remaining())
        self._gloo, self._lanes, self._active = None, {}, {}

    def close(self, cause: Cause, block: bool) -> None:
        if not self.closed:
            # A call that another thread has pending is counted, but will never be finished.
            if not self.failure and not self.lock.locked():
                self._ledger.retire()
            super().close(cause, block)
            self._ledger.forget()

    def disown(self) -> None:
        super().disown()
        # Gloo's destructors would join threads that a forked child does not have.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if not self.failure:
            listeners.blank(self.dialer.listeners())

    def _new_lane(self, key: _Key) -> Lane:
        (job, peer), rank, size = key, self.link.rank, self.link.world_size
        channel = Channel(self._gloo, _TAGS[job], for_torch(self.seconds + _MARGIN_SECONDS))
        peers = [other for other in range(size) if other != rank] if peer == EVERYONE else [peer]
        algorithms = Algorithms(channel, rank, size, self._reduce)
        return self._lanes.setdefault(key, Lane(channel, algorithms, rank, peers, self._news))

    def _finished(self) -> bool:
        lanes = self._active.values()
        self._news.clear()
        if not all(lane.idle for lane in lanes):
            self._news.wait(SLICE)
        # A lane sets its failure before it goes idle, so they are read the other way round.
        idle = [lane for lane in lanes if lane.idle]
        for lane in idle:
            if lane.failure:
                raise Failure(self._explain(lane.failure))
        return len(idle) == len(lanes)

    def _needed(self) -> set[int]:
        return {peer for (_, peer), lane in self._active.items() if not lane.idle}

    def _trouble(self) -> Cause | None:
        self._ledger.publish()
        lanes = self._active.values()
        for lane in lanes:
            if lane.failure and lane.failure.kind == "mismatch":  # with a rank that is still late
                return lane.failure
        cause = self.failure or self._ledger.trouble(self._needed())
        if cause and all(lane.nearly_done() for lane in lanes):
            # The call may have returned on another rank, and then the last words are on their way.
            patience = Deadline(PATIENCE)
            while not (patience.passed() or self._finished()):
                pass
        return cause

    def _explain(self, own: Cause) -> Cause:
        """A peer that closes its connections has first told the coordinator why, or has died."""
        if own.kind != "lost":
            return own

        def known() -> Cause | None:
            return self.closed or self.failure or self._ledger.trouble(set(own.ranks))

        self.line.wait(known, Deadline(PATIENCE).at)
        return known() or own
