"""A group that has formed: its collectives, its messages, and how it breaks.

Every request gets one answer: its own, or the `broken` notice that ends them all.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from math import isfinite
from typing import Any, NamedTuple

from stateless_pg._core.failure import Cause, signed, timed_out
from stateless_pg._core.text import clip, name_ranks, printable
from stateless_pg._group.protocol.framing import Message, ProtocolError
from stateless_pg._group.protocol.messages import (
    AGAIN,
    ANY,
    COLLECTIVE,
    GO,
    HANDED_BYTES,
    IN_GOOD_ORDER,
    SPLIT_FORMED,
    USER_KEYS,
)
from stateless_pg._group.server.coordinator.communicators import Communicator
from stateless_pg._group.server.coordinator.queues import Queues, Wait
from stateless_pg._group.server.coordinator.state import Effects, Fetch, Peer

#: The mark of a rank that has destroyed its communicator: nobody can be waiting for it to catch up.
_RETIRED = 2**63
_LONGEST_KEY = 8100
_log = logging.getLogger("stateless_pg.server")


class _TensorWait(NamedTuple):
    call: str
    since: float
    missing: list[int]


class _Collective:
    __slots__ = ("arrived", "call", "confirmed", "keys", "posted", "readers")

    def __init__(self, call: str) -> None:
        self.call = call
        #: When each rank came.
        self.arrived: dict[int, float] = {}
        self.readers: set[int] = set()
        self.keys: set[str] = set()
        #: The bytes whose writers did not wait for the store, and whether any writer did wait.
        self.posted = 0
        self.confirmed = False


class Group:
    def __init__(
        self, group_id: str, name: str, peers: Sequence[Peer], out: Effects, fetch: Fetch
    ) -> None:
        self.id = group_id
        self.name = name
        self.peers = peers
        #: Its members' timeout, for which an exit waits to deliver what was sent.
        self.seconds = 0.0
        self.has_host = any(peer.hosting for peer in peers)
        self.cause: Cause | None = None
        #: How each rank that has left did so.
        self.gone: dict[int, str] = {}
        #: The ranks that `shrink` kept, once that is settled.
        self.survivors: list[int] | None = None
        #: The ranks that have asked for a subgroup since the last collective, and not got it.
        self.held_up: set[int] = set()
        self._out = out
        self._fetch = fetch
        # The host is answered last: its waking takes the GIL from the thread that sends answers.
        self._order = sorted(range(len(peers)), key=lambda rank: peers[rank].hosting)
        self._gathering: _Collective | None = None
        # A rank reads before it arrives again, so only one collective is ever being read.
        self._reading: _Collective | None = None
        self._queues = Queues(peers, out)
        self._user_queues: set[bytes] = set()
        #: How many communicators each rank has.
        self._watchers: Counter[int] = Counter()
        #: The ranks that have named every key that they wrote.
        self._all_keys_reported: set[int] = set()
        self._watched = False
        self._on_gpus: dict[int, Communicator] = {}
        self._marks: dict[int, dict[int, int]] = {}
        self._tensor_waits: dict[int, _TensorWait] = {}

    def handle(self, rank: int, message: Message, now: float) -> None:
        match message:
            case ["arrive", call, reads, keys, posted] if (
                type(call) is str
                and type(reads) is bool
                and type(keys) is list
                and type(posted) is int
                and posted >= 0
            ):  # class patterns would cost as much as the rest of this, the commonest message
                self._arrive(rank, call, reads, keys and self._own(keys), posted, now)
            case ["read"]:
                self._has_read(rank)
            case ["room", int(request), int(dst), int(weight)] if self._is_rank(dst):
                if self._can_reach(rank, request, dst):
                    wait = Wait(request, f"send_obj(dst={dst})", now)
                    self._queues.ask_for_room(rank, dst, wait, weight)
            case ["send", int(request), int(dst), list(keys), int(weight)] if (
                self._is_rank(dst) and weight >= 0
            ):
                keys = self._own(keys)
                if self._can_reach(rank, request, dst):
                    self._queues.put(rank, dst, request, keys, weight)
                else:
                    self._out.spent_keys += keys
            case ["recv", int(request), int(src), str(call)] if self._is_rank(src):
                waiting = self._queues.holds(src, rank) and not self.cause
                if waiting or self._can_reach(rank, request, src):
                    self._queues.look(src, rank, Wait(request, call, now))
            case ["recv_any", int(request), int(deaths), str(call)] if deaths >= 0:
                if not self.cause:
                    wait = Wait(request, call, now)
                    self._queues.look_anywhere(rank, wait, deaths, self._all_but_one_gone())
            case ["took", int(src)] if self._queues.holds(src, rank):
                self._queues.take(src, rank)
            case ["queue", bytes(name)]:
                if len(name) < _LONGEST_KEY:  # or the store has refused it
                    self._user_queues.add(f"{self.id}/{USER_KEYS}/".encode() + name)
            case ["expire", int(request), float(seconds)]:
                self._expire(rank, request, seconds)
            case ["fail", fields]:
                self.fail(self._as_others_see(rank, Cause.from_wire(fields)))
            case ["tidy"]:
                self._all_keys_reported.add(rank)
            case ["watch"]:
                self._watchers[rank] += 1
                self._watch()
            case ["unwatch"]:
                self._watchers[rank] -= 1
            case ["calls", int(comm_id), int(lane), list(table), list(calls)]:
                if not self.cause and (
                    cause := self._communicator(comm_id).compare(rank, lane, table, calls)
                ):
                    self.fail(cause)
            case ["say", int(comm_id), word]:
                self._hear(rank, comm_id, word)
            case ["mark", int(comm_id), int(calls)]:
                marks = self._marks.setdefault(comm_id, {})
                marks[rank] = max(calls, marks.get(rank, 0))
            case ["retire", int(comm_id), int(calls), list(sent), list(received)] if (
                len(sent) == len(received) == len(self.peers)
            ):
                self._retire(rank, comm_id, calls, sent, received)
            case ["stalled", int(comm_id), int(number), str(call), float(seconds)]:
                self._stalled(rank, comm_id, number, call, seconds)
            case ["waiting", str(call), float(seconds), list(ranks)] if isfinite(seconds) and all(
                map(self._is_rank, ranks)
            ):
                self._tensor_waits[rank] = _TensorWait(call, now - seconds, ranks)
            case ["waited"]:
                self._tensor_waits.pop(rank, None)
            case _:
                raise ProtocolError("a member sent a malformed message")

    def leave(self, rank: int, how: str) -> None:
        self.gone[rank] = how
        self._tensor_waits.pop(rank, None)
        self._has_read(rank)
        self._watchers.pop(rank, None)
        if self._gathering:
            self.fail(self.loss([rank]))
        self._queues.leave(
            rank, self.loss([rank]), how not in IN_GOOD_ORDER, self._all_but_one_gone()
        )
        if self._watched and not self.cause:
            self._announce(["left", self.loss([rank]).to_wire()])
        for comm_id in list(self._on_gpus):
            self._hear(rank, comm_id, "safe")
        # a search, which holds everyone up
        if self.ended and len(self._all_keys_reported) < len(self.peers):
            self._out.spent_prefixes.append(self.id + "/")
            self._out.spent_queues += self._user_queues

    def fail(self, cause: Cause) -> None:
        """Break the group. The first cause stands, so that every member raises the same one."""
        if self.cause:
            return
        if cause.kind == "timeout":
            elsewhere = [(rank, wait) for rank, wait in self._waits() if rank in cause.ranks]
            for rank, wait in elsewhere[:3]:
                cause = cause._replace(text=f"{cause.text}; rank {rank} is waiting in {wait.call}")
        _log.info("group %r broke: %s", self.name, printable(clip(cause.text)))
        self.cause = cause
        if self._gathering:
            self._out.spent_keys += self._gathering.keys
        self._gathering = None
        self._queues.end_waits()
        self._tensor_waits.clear()
        self._announce(["broken", cause.to_wire()])

    def loss(self, ranks: Sequence[int]) -> Cause:
        first = ranks[0]
        text = f"rank {first} ({self.peers[first]}) {self.gone[first]}"
        if len(ranks) > 1:
            text += f", and {name_ranks(ranks[1:])} left too"
        return Cause("lost", f"{text}; see its log, or go on without it with shrink()", ranks)

    @property
    def ended(self) -> bool:
        return len(self.gone) == len(self.peers)

    def readers(self) -> set[int]:
        """The ranks that have yet to fetch something that was sent to them."""
        reading = self._reading.readers if self._reading else set()
        return reading if self.cause else reading | self._queues.receivers()

    @property
    def has_transfers(self) -> bool:
        """Whether the communicators of those who remain still need the coordinator."""
        holders = len(+self._watchers)
        if self.cause:  # until they have agreed when to abort
            return holders > 1 and bool(self._on_gpus)
        return holders > 1 or (
            holders > 0 and any(c.awaits_calls() for c in self._on_gpus.values())
        )

    def status(self, now: float) -> dict[str, Any]:
        missing = {other for _, _, other in self._queues.waits() if other != ANY}
        missing.update(rank for wait in self._tensor_waits.values() for rank in wait.missing)
        if self._gathering:
            missing.update(self._absent(self._gathering))
        members: list[dict[str, Any]] = [
            {"rank": r, "host": p.host, "pid": p.pid, "left": self.gone.get(r), "waiting": []}
            for r, p in enumerate(self.peers)
        ]
        for rank, wait in self._waits():
            waiting = {"call": clip(wait.call), "seconds": now - wait.since}
            members[rank]["waiting"].append(waiting)
        return {
            "name": self.name,
            "state": "broken" if self.cause else "live",
            "cause": self.cause and clip(self.cause.text),
            "world_size": len(self.peers),
            "members": members,
            "missing": sorted(missing),
        }

    def _all_but_one_gone(self) -> Cause | None:
        return self.loss(sorted(self.gone)) if 0 < len(self.gone) == len(self.peers) - 1 else None

    def _as_others_see(self, rank: int, cause: Cause) -> Cause:
        """That a process has closed something is true for it alone."""
        if cause.kind != "closed":
            return signed(cause, rank)
        text = f"rank {rank} ({self.peers[rank]}) exited or closed the group during a call"
        return Cause("lost", f"{text}; see its log, or go on without it with shrink()", (rank,))

    def _waits(self) -> list[tuple[int, Wait | _TensorWait]]:
        waits: list[tuple[int, Wait | _TensorWait]] = list(self._tensor_waits.items())
        waits += [(rank, wait) for rank, wait, _ in self._queues.waits()]
        if gathering := self._gathering:
            arrivals = gathering.arrived.items()
            waits += [(rank, Wait(COLLECTIVE, gathering.call, since)) for rank, since in arrivals]
        return waits

    def _arrive(
        self, rank: int, call: str, reads: bool, keys: list[str], posted: int, now: float
    ) -> None:
        if self.cause:
            self._out.spent_keys += keys
            return
        collective = self._gathering = self._gathering or _Collective(call)
        arrived = collective.arrived
        if rank in arrived or (self._reading and rank in self._reading.readers):
            raise ProtocolError("a member began a collective before it had finished the last")
        if keys:
            collective.keys.update(keys)
            collective.posted += posted
            collective.confirmed |= not posted
        if self.gone:
            self.fail(self.loss(sorted(self.gone)))
            return
        if call != collective.call:
            other = next(iter(arrived), rank)
            text = (
                f"rank {other} called {collective.call} but rank {rank} called {call}; "
                "every rank must make the same collective calls in the same order"
            )
            if " refused call" in call + collective.call:
                text += ", so one that only some ranks refused cannot be skipped or tried again; "
                text += "mend it, and go on with shrink()"
            self.fail(Cause("mismatch", text, sorted((other, rank))))
            return
        arrived[rank] = now
        if reads:
            collective.readers.add(rank)
        if len(arrived) == len(self.peers):
            self._gathering = None
            self._release(collective)

    def _release(self, collective: _Collective) -> None:
        self.held_up.clear()
        keys, readers = collective.keys, collective.readers
        to_readers = to_others = GO
        if not collective.posted:
            self._reading = collective if readers else None
        elif value := self._posted_value(collective):
            to_readers = ["ok", COLLECTIVE, value]
        else:
            to_readers = to_others = AGAIN
            self._gathering = _Collective(collective.call)
            self._gathering.keys = keys
        if not self._reading and to_others is GO:
            self._out.spent_keys += keys
        peers = self.peers
        self._out.messages += [
            (peers[rank], to_readers if rank in readers else to_others) for rank in self._order
        ]

    def _posted_value(self, collective: _Collective) -> bytes | None:
        """None if some of it is large, or if an arrival has overtaken its write."""
        if collective.confirmed or len(collective.keys) > 1 or collective.posted > HANDED_BYTES:
            return None
        return self._fetch(min(collective.keys), collective.posted)

    def _has_read(self, rank: int) -> None:
        if self._reading:
            self._reading.readers.discard(rank)
            if not self._reading.readers:
                self._out.spent_keys += self._reading.keys
                self._reading = None

    def _can_reach(self, rank: int, request: int, other: int) -> bool:
        """If not, the request has its answer: this one, or the notice that the group is broken."""
        if other in self.gone and not self.cause:
            self._out.refuse(self.peers[rank], request, self.loss([other]))
        return not (self.cause or other in self.gone)

    def _expire(self, rank: int, request: int, seconds: float) -> None:
        """A request that is no longer waiting was answered, and the answer is on its way."""
        collective = self._gathering
        if collective and request == COLLECTIVE and rank in collective.arrived:
            self.fail(self._timed_out(rank, collective.call, seconds, self._absent(collective)))
        self._queues.expire(rank, request, seconds, self.gone)

    def _timed_out(self, rank: int, call: str, seconds: float, missing: list[int]) -> Cause:
        if gone := [r for r in missing if r in self.gone]:
            return self.loss(gone)
        return timed_out(rank, call, seconds, missing)

    def _watch(self) -> None:
        if not self._watched and self.gone:
            self._announce(["left", self.loss(sorted(self.gone)).to_wire()])
        self._watched = True

    def _communicator(self, number: int) -> Communicator:
        if number not in self._on_gpus:
            self._on_gpus[number] = Communicator(number, self.peers, self.gone, self._out)
        return self._on_gpus[number]

    def _hear(self, rank: int, number: int, word: object) -> None:
        if word in ("impatient", "asking") and number not in self._on_gpus:
            return  # it crossed with the answer
        communicator = self._communicator(number)
        communicator.hear(rank, word)
        if communicator.ended:
            del self._on_gpus[number]

    def _retire(
        self, rank: int, comm_id: int, calls: int, sent: list[Any], received: list[Any]
    ) -> None:
        """Tell each peer how many collectives, and messages to and from it, `rank` took part in."""
        if not all(type(count) is int for count in sent + received):
            raise ProtocolError("a member sent malformed counts")
        self._marks.setdefault(comm_id, {})[rank] = _RETIRED
        if list(self._marks[comm_id].values()).count(_RETIRED) == len(self.peers):
            del self._marks[comm_id]
        for other, peer in enumerate(self.peers):
            if other != rank and other not in self.gone:
                counts = [calls, sent[other], received[other]]
                self._out.messages.append((peer, ["retired", comm_id, rank, counts]))

    def _stalled(self, rank: int, comm_id: int, number: int, call: str, seconds: float) -> None:
        """Ranks enqueue ahead of the device, so only those furthest behind hold the work up."""
        marks = self._marks.get(comm_id, {})
        counts = {r: marks.get(r, 0) for r in range(len(self.peers)) if r not in self.gone}
        least = min(counts.values())
        behind = [r for r, count in counts.items() if count == least < number and r != rank]
        self.fail(self._timed_out(rank, call, seconds, behind))

    def _absent(self, collective: _Collective) -> list[int]:
        absent = [rank for rank in range(len(self.peers)) if rank not in collective.arrived]
        if collective.call == SPLIT_FORMED:
            return [rank for rank in absent if rank not in self.held_up] or absent
        return absent

    def _announce(self, message: Message) -> None:
        self._out.messages += [(p, message) for r, p in enumerate(self.peers) if r not in self.gone]

    def _is_rank(self, rank: object) -> bool:
        return type(rank) is int and 0 <= rank < len(self.peers)

    def _own(self, keys: list[Any]) -> list[str]:
        if not all(type(key) is str and len(key) < 64 for key in keys):
            raise ProtocolError("a member named a malformed key")
        return [f"{self.id}/{key}" for key in keys]
