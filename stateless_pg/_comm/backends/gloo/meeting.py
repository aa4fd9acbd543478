"""How ranks begin and end a step: they compare their calls, and part once all have their data.

No data moves until the calls are known to agree: Gloo aborts on an oversized message.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from stateless_pg._comm.backends.gloo.channel import Channel
from stateless_pg._comm.backends.gloo.hosts import Hosts
from stateless_pg._comm.backends.gloo.neighbours import Neighbours
from stateless_pg._comm.plan.steps import Step, describe
from stateless_pg._core.failure import Cause
from stateless_pg._core.text import printable

TRANSFERS = ("send", "recv")

#: A header is a call's description, and then whether another header will follow.
_TEXT_BYTES = 255


class Meeting:
    """This rank speaks to each of `peers` itself."""

    def __init__(self, channel: Channel, rank: int, peers: Sequence[int]) -> None:
        #: Set as soon as it is seen, though other peers may still be late.
        self.mismatch: Cause | None = None
        self._channel = channel
        self._rank = rank
        self._peers = peers
        self._heard = {peer: bytearray(_TEXT_BYTES + 1) for peer in peers}
        self._rooms = {peer: _as_tensor(raw) for peer, raw in self._heard.items()}

    def compare(self, step: Step, root: int | None) -> None:
        """`root` is a rank that may take for ever to come."""
        own = describe(step.facts)
        # An awaited root is heard first, so that its arrival or death is seen whoever is late.
        order = self._peers if root is None else sorted(self._peers, key=lambda peer: peer != root)
        self._post(own, False, order)
        expected = describe(_counterpart(step, self._rank).facts) if step.name in TRANSFERS else own
        for peer in order:
            self._hear(peer, own, expected, patient=peer == root)

    def part(self, large: bool) -> None:
        self._channel.part(self._peers, large)

    def _post(self, own: str, early: bool, senders: Sequence[int]) -> None:
        header = _header(own, early)
        rooms = [(peer, self._rooms[peer]) for peer in senders]
        self._channel.post([(peer, header) for peer in self._peers], rooms)

    def _hear(self, peer: int, own: str, expected: str, patient: bool) -> bool:
        """Returns whether another header will follow."""
        self._channel.take(peer, patient)
        theirs = self._heard[peer][:_TEXT_BYTES].rstrip(b"\0").decode(errors="replace")
        if theirs != expected and not self.mismatch:
            calls = sorted([(self._rank, own), (peer, printable(theirs))])
            text = " but ".join(f"rank {rank} called {call}" for rank, call in calls)
            ranks = [rank for rank, _ in calls]
            self.mismatch = Cause("mismatch", f"{text}; the ranks' calls must agree", ranks)
        return bool(self._heard[peer][_TEXT_BYTES])


class MeetingOfHosts(Meeting):
    """Each host's ranks meet in shared memory, and only their leaders speak over Gloo.

    The others cannot see which rank is late, dead or at odds, so it needs a coordinator.
    """

    def __init__(self, channel: Channel, hosts: Hosts, neighbours: Neighbours) -> None:
        super().__init__(channel, hosts.rank, hosts.other_leaders if hosts.leads else [])
        self._neighbours = neighbours

    def compare(self, step: Step, root: int | None) -> None:
        own, patient = describe(step.facts), root is not None
        # A leader whose host is slow to gather speaks early too, so no late rank hides a mismatch.
        gathering = self._neighbours.begin_comparing(own)
        self._post(own, bool(gathering), self._peers)
        slow = [peer for peer in self._peers if self._hear(peer, own, own, patient)]
        if self.mismatch:
            return
        if gathering:
            self._neighbours.finish(gathering)
            self._post(own, False, [])
        self._channel.post([], [(peer, self._rooms[peer]) for peer in slow])
        for peer in slow:
            self._hear(peer, own, own, patient)
        self._neighbours.barrier()

    def part(self, large: bool) -> None:
        if self.mismatch:
            return
        self._channel.parting = True
        self._neighbours.barrier()
        if self._peers:
            super().part(large)
        self._neighbours.barrier()
        if not self._peers:  # only now is it known that the other hosts have what this rank sent
            super().part(large)


def _counterpart(step: Step, rank: int) -> Step:
    return step._replace(name="recv" if step.name == "send" else "send", peer=rank)


@functools.lru_cache(maxsize=256)
def _header(text: str, early: bool) -> Tensor:
    return _as_tensor(bytearray(text.encode().ljust(_TEXT_BYTES, b"\0") + bytes([early])))


def _as_tensor(raw: bytearray) -> Tensor:
    return torch.frombuffer(raw, dtype=torch.uint8)
