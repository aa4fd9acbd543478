"""The caller's side of the Gloo backend: it hands steps to workers, and waits where it can stop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from stateless_pg._comm.backends.base import Backend
from stateless_pg._comm.backends.call_counts import EVERYONE, CallCounts
from stateless_pg._comm.backends.gloo.algorithms import Algorithms
from stateless_pg._comm.backends.gloo.arithmetic import Arithmetic
from stateless_pg._comm.backends.gloo.buffers import as_bytes, copy
from stateless_pg._comm.backends.gloo.by_hosts import ByHosts
from stateless_pg._comm.backends.gloo.channel import Channel, sever
from stateless_pg._comm.backends.gloo.connect import Connector
from stateless_pg._comm.backends.gloo.hosts import Hosts
from stateless_pg._comm.backends.gloo.meeting import TRANSFERS, Meeting, MeetingOfHosts
from stateless_pg._comm.backends.gloo.neighbours import Neighbours
from stateless_pg._comm.backends.gloo.worker import Worker
from stateless_pg._comm.options import Options
from stateless_pg._comm.plan.steps import Step
from stateless_pg._core.deadline import PATIENCE, SLICE, Deadline, for_torch
from stateless_pg._core.failure import Cause, Failure, timed_out
from stateless_pg._group import Bootstrap, PeerMonitor
from stateless_pg._nccl.library import NCCLLibrary, binding_of
from stateless_pg._os import lifetime
from stateless_pg._os.sockets import close_inherited
from stateless_pg._os.threads import Event

#: A worker's job, and the peer that it needs.
_Key = tuple[str, int]

_COLLECTIVES: _Key = ("collective", EVERYONE)
#: Gloo's tags for what each kind of worker sends and receives.
_TAGS = {"collective": (1, 1), "send": (2, 3), "recv": (3, 2)}
#: Gloo's own timeouts come well after ours, which can say who was missing.
_MARGIN_SECONDS = 5.0
_STOP_SECONDS = 2.0


class GlooBackend(Backend):
    name = "gloo"

    def __init__(
        self, monitor: PeerMonitor, options: Options, library: NCCLLibrary, comm_id: int | None
    ) -> None:
        self._connector = Connector(
            monitor, options.seconds + _MARGIN_SECONDS, threads=1, polite=True
        )
        self._arithmetic = Arithmetic(binding_of(library))
        self._hosts: Hosts | None = None
        self._neighbours: Neighbours | None = None
        self._call_counts = CallCounts(monitor, comm_id or 0)
        self._gloo: Any = None
        self._workers: dict[_Key, Worker] = {}
        self._active: dict[_Key, Worker] = {}
        self._news = Event()
        super().__init__(monitor, options, library, comm_id)

    def share_memory(self, places: Sequence[str]) -> None:
        """Before `connect`: ranks whose places are equal need no Gloo for their collectives."""
        if (hosts := Hosts(self.monitor.rank, places)).are_mixed:
            self._hosts, self._neighbours = hosts, Neighbours(hosts, self.library)

    def connect(self, bootstrap: Bootstrap, deadline: Deadline) -> None:
        def obstacle() -> Cause | None:
            return self.closed or self.monitor.failure_or_departure()

        def init() -> None:
            if self._neighbours:  # first, as no rank leaves the other until all have done both
                try:
                    self._neighbours.connect(bootstrap, deadline, obstacle)
                except Failure as failure:
                    raise Failure(self._explain(failure.cause)) from None
            self._gloo = self._connector.connect(bootstrap, deadline, obstacle)
            self.host = self._connector.ip

        if self.monitor.world_size > 1:
            self.guard(init)

    def execute(self, call: str, steps: Sequence[Step]) -> None:
        ended = self.begin(call, steps)
        self.wait(call, self._finished, self.peer_failure, Deadline(self.seconds))
        ended()

    def begin(self, call: str, steps: Sequence[Step]) -> Callable[[], bool]:
        work: defaultdict[_Key, list[Step]] = defaultdict(list)
        for step in steps:
            peer = self._call_counts.count(step.name, step.peer)
            work[(step.name, peer) if step.name in TRANSFERS else _COLLECTIVES].append(step)
        rank = self.monitor.rank
        to_self = zip(work.pop(("send", rank), []), work.pop(("recv", rank), []), strict=True)
        own = {key: self._workers.get(key) or self._new_worker(key) for key in work}
        self._active |= own
        for key, worker in own.items():
            worker.start(work[key], self.awaited_root)
        if not own:
            self._news.set()

        def ended() -> bool:
            if not all(worker.idle and not worker.failure for worker in own.values()):
                return False
            for key in own:
                self._active.pop(key, None)
            for sent, received in to_self:  # last, so that a mismatch writes nothing
                copy(as_bytes(received.target), as_bytes(sent.source))
            return True

        return ended

    def advance(self, call: str) -> None:
        self._news.wait(SLICE)
        self._news.clear()
        self._idle_workers()

    def wake(self) -> None:
        self._news.set()

    def awaited(self) -> list[int]:
        peers = {worker.channel.awaited for worker in self._active.values() if not worker.idle}
        worker, root = self._active.get(_COLLECTIVES), self.awaited_root
        if self._neighbours and worker and not worker.idle:
            peers.update(self._neighbours.awaited)
            if root is not None and self.monitor.has_coordinator:  # only its leader hears from it
                peers.discard(root)
                if not worker.met and self._heard.roots.get(root, 0) < self.roots_so_far():
                    peers.add(root)
        return sorted(peer for peer in peers if peer is not None)

    def overdue(self, call: str, seconds: float) -> Cause:
        if not self.monitor.has_coordinator:
            return timed_out(self.monitor.rank, call, seconds, self.awaited())
        return self._call_counts.overdue(call, seconds, self._needed())

    def release(self, clean: bool) -> None:
        if neighbours := self._neighbours:
            neighbours.stop()
            if worker := self._workers.get(_COLLECTIVES):
                worker.on_leaving(lambda: neighbours.release(clean))
            else:
                neighbours.release(clean)
        if self._gloo is not None:
            sever(self._gloo)
        deadline = Deadline(_STOP_SECONDS)
        for worker in self._workers.values():
            worker.stop(deadline.remaining())
        self._gloo, self._neighbours, self._workers, self._active = None, None, {}, {}

    def shut(self, cause: Cause, block: bool) -> None:
        if not self.closed:
            # A call that another thread has pending is counted, but will never be finished.
            if not self.failure and not self.lock.locked():
                self._call_counts.retire()
            super().shut(cause, block)
            self._call_counts.forget()

    def disown(self) -> None:
        super().disown()
        # Gloo's destructors would join threads that a forked child does not have.
        lifetime.leak(self)
        if not self.failure:
            ends = self._connector.listeners()
            close_inherited(lambda s: s.getsockname()[:2] in ends or s.getpeername()[:2] in ends)

    def _new_worker(self, key: _Key) -> Worker:
        (job, peer), rank, size = key, self.monitor.rank, self.monitor.world_size
        channel = Channel(self._gloo, _TAGS[job], for_torch(self.seconds + _MARGIN_SECONDS))
        peers = [other for other in range(size) if other != rank] if peer == EVERYONE else [peer]
        hosts, neighbours = self._hosts, self._neighbours
        meeting = Meeting(channel, rank, peers)
        algorithms = Algorithms(channel, rank, size, self._arithmetic)
        if peer == EVERYONE and hosts and neighbours:
            algorithms = ByHosts(channel, hosts, neighbours, self._arithmetic)
            if self.monitor.has_coordinator:
                meeting = MeetingOfHosts(channel, hosts, neighbours)
        return self._workers.setdefault(key, Worker(channel, meeting, algorithms, rank, self._news))

    def _finished(self) -> bool:
        workers = self._active.values()
        self._news.clear()
        if not all(worker.idle for worker in workers):
            self._news.wait(SLICE)
        return self._idle_workers() == len(workers)

    def _idle_workers(self) -> int:
        # A worker sets its failure before it goes idle, so they are read the other way round.
        idle = [worker for worker in self._active.values() if worker.idle]
        for worker in idle:
            if worker.failure:
                raise Failure(self._explain(worker.failure))
        return len(idle)

    def _needed(self) -> set[int]:
        return {peer for (_, peer), worker in self._active.items() if not worker.idle}

    def peer_failure(self) -> Cause | None:
        self._call_counts.publish()
        workers = self._active.values()
        for worker in workers:
            # with a rank that is still late
            if worker.failure and worker.failure.kind == "mismatch":
                return worker.failure
        cause = self.failure or self._call_counts.peer_failure(self._needed())
        if cause and all(worker.nearly_done() for worker in workers):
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
            return self.closed or self.failure or self._call_counts.peer_failure(set(own.ranks))

        self.monitor.wait(known, Deadline(PATIENCE).at)
        return known() or own
