"""Counts calls, for backends whose library cannot say who is dead or late.

A rank that destroys its communicator announces its counts. From them each peer can tell whether it
still needs that rank, so a normal exit fails only the calls that the leaver never made.
"""

from __future__ import annotations

from collections.abc import Set

from stateless_pg._core.deadline import PATIENCE
from stateless_pg._core.failure import Cause, timed_out
from stateless_pg._group import PeerMonitor

#: Among the peers of some work: it is a collective, and needs them all.
EVERYONE = -1


class CallCounts:
    def __init__(self, monitor: PeerMonitor, comm_id: int) -> None:
        self._monitor = monitor
        self._comm_id = comm_id
        self.collectives = 0
        self._published = 0
        self.sent = [0] * monitor.world_size
        self.received = [0] * monitor.world_size
        self._news = monitor.news_of(comm_id)

    def count(self, step: str, peer: int) -> int:
        """Note a step, and return the peer that it needs."""
        if step in ("send", "recv"):
            (self.sent if step == "send" else self.received)[peer] += 1
            return peer
        self.collectives += 1
        return EVERYONE

    def publish(self) -> None:
        if self._published != self.collectives:
            self._published = self.collectives
            self._monitor.mark(self._comm_id, self._published)

    def retire(self) -> None:
        self._monitor.retire(self._comm_id, self.collectives, self.sent, self.received)

    def announce_root(self) -> None:
        self._monitor.announce_root(self._comm_id, self.collectives + 1)

    def root_is_ready(self, root: int) -> bool:
        """Whether `root` makes the next collective, or `peer_failure` will say why it cannot."""
        announced = self._news.roots.get(root, 0) > self.collectives
        return bool(announced or self._monitor.failure_or_departure() or self._news.retired)

    def forget(self) -> None:
        self._monitor.forget(self._comm_id)

    def leavers(self) -> set[int]:
        """The ranks that have destroyed the communicator."""
        return set(self._news.retired)

    def peer_failure(self, peers: Set[int]) -> Cause | None:
        """Why the calls counted so far cannot all finish, given pending work that needs `peers`."""
        monitor, retired = self._monitor, self._news.retired
        if not (monitor.cause or monitor.departures or retired):
            return None
        # A host that made all its calls before it ended the server is just one more leaver.
        orderly = (
            monitor.cause is monitor.lost and monitor.hosts and retired.keys() >= set(monitor.hosts)
        )
        if monitor.cause and not orderly:
            return monitor.cause
        for rank, (collectives, sent, received) in retired.items():
            if (
                self.collectives > collectives
                or self.received[rank] > sent
                or self.sent[rank] > received
            ):
                text = f"rank {rank} destroyed its communicator without making this call"
                return monitor.departures.get(rank) or Cause("lost", text, (rank,))
        for rank, cause in monitor.departures.items():
            if rank not in retired and (EVERYONE in peers or rank in peers):
                return cause
        return None

    def overdue(
        self, call: str, seconds: float, peers: Set[int], number: int | None = None
    ) -> Cause:
        """For a collective the coordinator names the missing, from the published counts.

        `number` is how many collectives had been made by then, if more have been since.
        """
        if EVERYONE in peers:
            self.publish()
            number = self.collectives if number is None else number
            self._monitor.stalled(self._comm_id, number, call, seconds)
            if cause := self._monitor.await_cause(PATIENCE / 2):
                return cause
        missing = self._monitor.hosts if EVERYONE in peers else sorted(peers)
        return timed_out(self._monitor.rank, call, seconds, missing)
