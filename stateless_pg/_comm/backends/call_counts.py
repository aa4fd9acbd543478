"""Counts calls, for backends whose library cannot say who is dead or late.

A rank that destroys its communicator announces its counts. From them each peer can tell whether it
still needs that rank, so a normal exit fails only the calls that the leaver never made.
"""

from __future__ import annotations

from collections.abc import Set

from stateless_pg._comm.backends.base import PATIENCE
from stateless_pg._comm.link import Link
from stateless_pg._core.failure import Cause, timed_out

#: Among the peers of some work: it is a collective, and needs them all.
EVERYONE = -1


class CallCounts:
    def __init__(self, link: Link, comm_id: int) -> None:
        self._link = link
        self._line = link.line
        self._comm_id = comm_id
        self.collectives = 0
        self._published = 0
        self._sent = [0] * link.world_size
        self._received = [0] * link.world_size
        self._line.retired[comm_id] = {}
        # The coordinator passes any channel's counts on to the peers. A twin of the channel carries
        # the count of a rank that is about to lead a collective.
        self._twin = ~comm_id
        self._line.retired[self._twin] = {}

    def count(self, step: str, peer: int) -> int:
        """Note a step, and return the peer that it needs."""
        if step in ("send", "recv"):
            (self._sent if step == "send" else self._received)[peer] += 1
            return peer
        self.collectives += 1
        return EVERYONE

    def publish(self) -> None:
        if self._published != self.collectives:
            self._published = self.collectives
            self._line.send(["mark", self._comm_id, self._published])

    def retire(self) -> None:
        self._line.send(["retire", self._comm_id, self.collectives, self._sent, self._received])

    def announce_root(self) -> None:
        self._line.send(["retire", self._twin, self.collectives + 1, self._sent, self._received])

    def root_is_ready(self, root: int) -> bool:
        """Whether `root` makes the next collective, or `peer_failure` will say why it cannot."""
        line = self._line
        led = line.retired.get(self._twin, {}).get(root, [0])[0]
        return bool(
            led > self.collectives or line.cause or line.left or line.retired.get(self._comm_id)
        )

    def forget(self) -> None:
        self._line.retired.pop(self._comm_id, None)
        self._line.retired.pop(self._twin, None)
        self._line.heard.pop(self._comm_id, None)

    def leavers(self) -> set[int]:
        """The ranks that have destroyed the communicator."""
        return set(self._line.retired.get(self._comm_id, ()))

    def peer_failure(self, peers: Set[int]) -> Cause | None:
        """Why the calls counted so far cannot all finish, given pending work that needs `peers`."""
        line = self._line
        retired = line.retired.get(self._comm_id)
        if not (line.cause or line.left or retired):
            return None
        retired = retired or {}
        # A host that made all its calls before it ended the server is just one more leaver.
        orderly = line.cause is line.lost and line.hosts and retired.keys() >= set(line.hosts)
        if line.cause and not orderly:
            return line.cause
        for rank, (collectives, sent, received) in retired.items():
            if (
                self.collectives > collectives
                or self._received[rank] > sent
                or self._sent[rank] > received
            ):
                text = f"rank {rank} destroyed its communicator without making this call"
                return line.left.get(rank) or Cause("lost", text, (rank,))
        for rank, cause in line.left.items():
            if rank not in retired and (EVERYONE in peers or rank in peers):
                return cause
        return None

    def overdue(self, call: str, seconds: float, peers: Set[int], collectives: int) -> Cause:
        """For a collective the coordinator names the missing, from the published counts."""
        if EVERYONE in peers:
            self.publish()
            self._line.send(["stalled", self._comm_id, collectives, call, seconds])
            if cause := self._line.await_cause(PATIENCE / 2):
                return cause
        missing = self._line.hosts if EVERYONE in peers else sorted(peers)
        return timed_out(self._link.rank, call, seconds, missing)
