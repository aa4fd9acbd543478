"""What the coordinator does for a group's communicators.

It knows how far each rank has come. On GPUs it also does two things that NCCL does not. It compares
the ranks' calls, which they report after making them. And it says when a rank may abort NCCL, which
can let other ranks' kernels finish with garbage.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from stateless_pg._core.failure import Cause
from stateless_pg._core.text import clip
from stateless_pg._group.protocol.framing import Message, ProtocolError
from stateless_pg._group.protocol.messages import COLLECTIVES
from stateless_pg._group.server.coordinator.state import Effects, Peer, Shared

#: The mark of a rank that has destroyed its communicator: nobody can be waiting for it to catch up.
_RETIRED = 2**63


class _Sequence:
    """Calls that several ranks must make alike: the collectives, or one rank's sends to another."""

    def __init__(self, lanes: Mapping[int, int]) -> None:
        #: What each of those ranks calls it.
        self.lanes = lanes
        #: How many calls all have reported, and those that only some have.
        self.agreed = 0
        self.ahead: list[str] = []
        self._reported = dict.fromkeys(lanes, 0)
        self._hindmost = len(lanes)
        #: A heap of the reports that have had no answer: where each ends, and its rank.
        self._unanswered: list[tuple[int, int]] = []

    def compare(self, rank: int, before: int, calls: list[str]) -> Cause | None:
        """`before` is how many calls came before these. Only a restart makes that news."""
        if before > self._reported[rank]:
            self._skip_to(before)
        calls = calls[self._reported[rank] - before :]
        start = self._reported[rank] - self.agreed
        known = self.ahead[start : start + len(calls)]
        if known != calls[: len(known)]:
            at = next(at for at, call in enumerate(known) if call != calls[at])
            other = max(self._reported, key=self._reported.__getitem__)
            both = sorted([(rank, calls[at]), (other, known[at])])
            text = " but ".join(f"rank {who} called {clip(call)}" for who, call in both)
            return Cause("mismatch", f"{text}; the ranks' calls must agree", sorted((rank, other)))
        self.ahead += calls[len(known) :]
        self._reported[rank] += len(calls)
        heapq.heappush(self._unanswered, (self._reported[rank], rank))
        self._hindmost -= bool(calls) and not start
        if not self._hindmost:
            counts = list(self._reported.values())
            least = min(counts)
            del self.ahead[: least - self.agreed]
            self.agreed, self._hindmost = least, counts.count(least)
        return None

    def _skip_to(self, agreed: int) -> None:
        del self.ahead[: agreed - self.agreed]
        self.agreed = agreed
        self._reported = {rank: max(count, agreed) for rank, count in self._reported.items()}
        self._hindmost = list(self._reported.values()).count(agreed)

    def behind(self) -> list[int]:
        total = self.agreed + len(self.ahead)
        return [rank for rank, count in self._reported.items() if count < total]

    def take_confirmed(self) -> set[int]:
        """The ranks with a report that all have now matched."""
        ranks = set()
        while self._unanswered and self._unanswered[0][0] <= self.agreed:
            ranks.add(heapq.heappop(self._unanswered)[1])
        return ranks


class _OnGpus:
    def __init__(
        self, number: int, peers: Sequence[Peer], gone: Collection[int], out: Effects
    ) -> None:
        self._number = number
        self._peers = peers
        self._gone = gone
        self._out = out
        self._sequences: dict[tuple[int, ...], _Sequence] = {}
        #: The ranks that some abort could still harm, and whose aborts each has said could not.
        self._exposed = {rank: set[int]() for rank in range(len(peers)) if rank not in gone}
        #: Those of them that have said so, and so are not frozen.
        self._holding: set[int] = set()
        #: The ranks that wait to abort, and whether each has given up on those that say nothing.
        self._leaving: dict[int, bool] = {}
        self._hurried = False

    @property
    def ended(self) -> bool:
        return not self._exposed

    def awaits_calls(self) -> bool:
        return any(each.ahead for each in self._sequences.values())

    def compare(
        self, rank: int, lane: int, before: int, table: list[Any], calls: list[Any]
    ) -> Cause | None:
        """`calls` are indices into `table`, which has each description once."""
        peer, receives = divmod(lane, 2)
        if not (
            before >= 0
            and (lane == COLLECTIVES or (0 <= peer < len(self._peers) and peer != rank))
            and all(type(text) is str for text in table)
            and all(type(index) is int and 0 <= index < len(table) for index in calls)
        ):
            raise ProtocolError("a member's list of calls is malformed")
        key = () if lane == COLLECTIVES else (peer, rank) if receives else (rank, peer)
        if key not in self._sequences:
            everyone = () if key else range(len(self._peers))
            pair = {rank: lane, peer: 2 * rank + 1 - receives} if key else {}
            self._sequences[key] = _Sequence(dict.fromkeys(everyone, lane) | pair)
        sequence = self._sequences[key]
        cause = sequence.compare(rank, before, [table[index] for index in calls])
        for each in sequence.take_confirmed():
            self._tell(each, ["agreed", self._number, sequence.lanes[each], sequence.agreed])
        return cause

    def hear(self, rank: int, word: object) -> None:
        match word:
            case "asking":
                for each in {e for sequence in self._sequences.values() for e in sequence.behind()}:
                    self._tell(each, ["asked", self._number])
            case "holding":
                self._holding.add(rank)
            case "hurry":
                for each in () if self._hurried else self._exposed:
                    self._tell(each, ["hurry", self._number])
                self._hurried = True
            case "leaving" | "impatient":
                self._leaving[rank] = word == "impatient"
            case "safe":
                self._exposed.pop(rank, None)
            case list(ranks) if all(type(each) is int for each in ranks):
                self._exposed.get(rank, set()).update(r for r in ranks if 0 <= r < len(self._peers))
            case _:
                raise ProtocolError("a member sent a malformed word on a communicator")
        for waiter, impatient in list(self._leaving.items()):
            if all(
                each == waiter or waiter in spared or (impatient and each not in self._holding)
                for each, spared in self._exposed.items()
            ):
                del self._leaving[waiter]
                self._tell(waiter, ["clear", self._number])

    def _tell(self, rank: int, message: Message) -> None:
        if rank not in self._gone:
            self._out.messages.append((self._peers[rank], message))


class Communicators:
    def __init__(self, peers: Sequence[Peer], gone: Collection[int], shared: Shared) -> None:
        self._peers, self._gone = peers, gone
        self._out, self._kept = shared.out, shared.resumable
        self._on_gpus: dict[int, _OnGpus] = {}
        self._marks: dict[int, dict[int, int]] = {}

    def any_on_gpus(self) -> bool:
        return bool(self._on_gpus)

    def await_calls(self) -> bool:
        return any(each.awaits_calls() for each in self._on_gpus.values())

    def compare(
        self, rank: int, comm_id: int, lane: int, before: int, table: list[Any], calls: list[Any]
    ) -> Cause | None:
        return self._find(comm_id).compare(rank, lane, before, table, calls)

    def hear(self, rank: int, comm_id: int, word: object) -> None:
        if word in ("impatient", "asking") and comm_id not in self._on_gpus:
            return  # it crossed with the answer
        communicator = self._find(comm_id)
        communicator.hear(rank, word)
        if communicator.ended:
            del self._on_gpus[comm_id]

    def leave(self, rank: int) -> None:
        for comm_id in list(self._on_gpus):
            self.hear(rank, comm_id, "safe")

    def mark(self, rank: int, comm_id: int, calls: int) -> None:
        marks = self._marks.setdefault(comm_id, {})
        marks[rank] = max(calls, marks.get(rank, 0))

    def retire(
        self, rank: int, comm_id: int, calls: int, sent: list[Any], received: list[Any]
    ) -> None:
        """Tell each peer how many collectives, and messages to and from it, `rank` took part in."""
        if not all(type(count) is int for count in sent + received):
            raise ProtocolError("a member sent malformed counts")
        self.mark(rank, comm_id, _RETIRED)
        if list(self._marks[comm_id].values()).count(_RETIRED) == len(self._peers):
            del self._marks[comm_id]
        for other, peer in enumerate(self._peers):
            if other != rank and other not in self._gone:
                counts = [calls, sent[other], received[other]]
                self._out.messages.append((peer, ["retired", comm_id, rank, counts]))
        if self._kept:  # last, so that it knows that the others have been told
            self._out.tell(self._peers[rank], "noted", comm_id, calls)

    def behind(self, rank: int, comm_id: int, number: int) -> list[int]:
        """Ranks enqueue ahead of the device, so only those furthest behind hold a call up."""
        marks = self._marks.get(comm_id, {})
        counts = {r: marks.get(r, 0) for r in range(len(self._peers)) if r not in self._gone}
        least = min(counts.values())
        return [r for r, count in counts.items() if count == least < number and r != rank]

    def _find(self, comm_id: int) -> _OnGpus:
        if comm_id not in self._on_gpus:
            self._on_gpus[comm_id] = _OnGpus(comm_id, self._peers, self._gone, self._out)
        return self._on_gpus[comm_id]
