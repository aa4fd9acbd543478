"""A group that has formed: its collectives, its messages, and how it breaks.

Every request gets one answer: its own, or the `broken` notice that ends them all.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from math import isfinite
from typing import Any, NamedTuple

from stateless_pg._core.failure import Cause, Failure, signed, timed_out
from stateless_pg._core.text import clip, name_ranks, printable
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.framing import Buffer, Message, ProtocolError
from stateless_pg._group.protocol.messages import (
    ANY,
    COLLECTIVE,
    COLLECTIVES,
    GO,
    GROW,
    HANDED_BYTES,
    IN_GOOD_ORDER,
    RECORD,
    SPLIT_FORMED,
    Departure,
    Slot,
)
from stateless_pg._group.server.coordinator.backups import Backups
from stateless_pg._group.server.coordinator.communicators import Communicators
from stateless_pg._group.server.coordinator.queues import Queues
from stateless_pg._group.server.coordinator.state import Peer, Shared, Terms, Wait
from stateless_pg._group.server.coordinator.storage import OVERHEAD_BYTES, Parcels
from stateless_pg._group.server.coordinator.user_store import UserStore, names_of

_MOST_STUCK_TOLD = 8
_log = logging.getLogger("stateless_pg.server")


class _TensorWait(NamedTuple):
    call: str
    since: float
    missing: list[int]


class _Collective:
    __slots__ = ("arrived", "call", "readers", "stuck")

    def __init__(self, call: str) -> None:
        self.call = call
        #: When each rank came.
        self.arrived: dict[int, float] = {}
        self.readers: set[int] = set()
        #: How many ranks have said that they can do nothing else.
        self.stuck = 0


class Group:
    def __init__(self, terms: Terms, peers: Sequence[Peer], shared: Shared) -> None:
        self.terms = terms
        self.id, self.name = terms.id, terms.name
        self.peers = peers
        self.has_host = any(peer.hosting for peer in peers)
        self.cause: Cause | None = None
        #: How each rank that has left did so.
        self.gone: dict[int, str] = {}
        #: The ranks that `shrink` kept, once that is settled.
        self.survivors: list[int] | None = None
        #: The collective that began the last `grow` that failed, and why it did.
        self.failed_growth: tuple[int, Cause] | None = None
        #: The ranks that have asked for a subgroup since the last collective, and not got it.
        self.held_up: set[int] = set()
        #: How many collectives every rank has arrived at.
        self.completed = 0
        self.parcels = Parcels(shared.storage)
        self.queues = Queues(peers, shared, self.parcels)
        self.store = UserStore(peers, shared)
        self._shared, self._out = shared, shared.out
        self._backups: Backups | None = None
        if shared.resumable:
            parts = self.queues, self.store, self._being_read
            self._backups = Backups(peers, self.gone, shared.out, *parts)
        # The host is answered last: its waking takes the GIL from the thread that sends answers.
        self._order = sorted(range(len(peers)), key=lambda rank: peers[rank].hosting)
        self._gathering: _Collective | None = None
        # A rank reads before it arrives again, so only the last collective is ever being read.
        self._readers: set[int] = set()
        self._dead: list[int] = []
        #: How many communicators each rank has.
        self._watchers: Counter[int] = Counter()
        self._watched = False
        self.communicators = Communicators(peers, self.gone, shared)
        #: Why the store cannot be used, if a restart has lost changes that members count on.
        self._store_loss: Cause | None = None
        self._tensor_waits: dict[int, _TensorWait] = {}

    def handle(self, rank: int, message: Message, now: float) -> None:
        match message:
            case ["arrive", call, reads, record] if (
                type(call) is str
                and type(reads) is bool
                and type(record) is bytes
                and len(record) <= HANDED_BYTES
            ):  # class patterns would cost as much as the rest of this, the commonest message
                self._arrive(rank, call, reads, record, now)
                return
            case ["stuck"]:
                self._pass_on_stuck(rank)
            case ["read"]:
                self._has_read(rank)
            case ["room", int(request), int(dst), int(weight)] if self._is_rank(dst):
                if self._can_reach(rank, request, dst):
                    wait = Wait(request, f"send_obj(dst={dst})", now)
                    self.queues.ask_for_room(rank, dst, wait, weight)
            case ["send", int(request), int(dst), int(number), int(weight)] if (
                self._is_rank(dst) and weight >= 0
            ):
                is_known = number <= self.queues.last(rank, dst)
                if (is_known and not self.cause) or self._can_reach(rank, request, dst):
                    if self._backups:
                        self._backups.note_message(rank, dst)
                    self.queues.put(rank, dst, request, number, weight)
                elif not is_known:
                    self.parcels.spend((rank, number, dst))
            case ["recv", int(request), int(src), str(call)] if self._is_rank(src):
                waiting = self.queues.holds(src, rank) and not self.cause
                if waiting or self._can_reach(rank, request, src):
                    self.queues.look(src, rank, Wait(request, call, now))
            case ["recv_any", int(request), int(deaths), str(call)] if deaths >= 0:
                if not self.cause:
                    wait = Wait(request, call, now)
                    self.queues.look_anywhere(rank, wait, deaths, self._all_but_one_gone())
            case ["took", int(src), int(count)] if self._is_rank(src):
                self.queues.take(src, rank, count)
            case ["inherited", int(src)] if self._backups:
                self._backups.note_inherited(rank, src)
            case ["await", int(request), bytes(kinds), bytes(key), str(call)]:
                if not self.cause:
                    wait = Wait(request, clip(call), now)
                    self.store.watch(rank, wait, names_of(kinds, key), self._hopeless())
            case ["expire", int(request), float(seconds)]:
                self._expire(rank, request, seconds)
            case ["fail", fields]:
                self.fail(self._as_others_see(rank, Cause.from_wire(fields)))
            case ["watch"]:
                self._watchers[rank] += 1
                self._watch()
            case ["unwatch"]:
                self._watchers[rank] -= 1
            case ["calls", int(comm_id), int(lane), int(before), list(table), list(calls)]:
                if not self.cause and (
                    cause := self.communicators.compare(rank, comm_id, lane, before, table, calls)
                ):
                    self.fail(cause)
            case ["say", int(comm_id), word]:
                self.communicators.hear(rank, comm_id, word)
            case ["mark", int(comm_id), int(calls)]:
                self.communicators.mark(rank, comm_id, calls)
            case ["retire", int(comm_id), int(calls), list(sent), list(received)] if (
                len(sent) == len(received) == len(self.peers)
            ):
                self.communicators.retire(rank, comm_id, calls, sent, received)
            case ["stalled", int(comm_id), int(number), str(call), float(seconds)]:
                behind = self.communicators.behind(rank, comm_id, number)
                self.fail(self._timed_out(rank, call, seconds, behind))
            case ["waiting", str(call), float(seconds), list(ranks)] if isfinite(seconds) and all(
                map(self._is_rank, ranks)
            ):
                self._tensor_waits[rank] = _TensorWait(call, now - seconds, ranks)
            case ["waited"]:
                self._tensor_waits.pop(rank, None)
            case _:
                raise ProtocolError("a member sent a malformed message")
        self.review_backups()

    def transfer(self, rank: int, request: Message, payload: Buffer) -> Buffer:
        """Answer a request on a data connection. Raises `Failure` to refuse it."""
        match request:
            case ["put", list(pieces)]:
                self._put(pieces, memoryview(payload))
                return b""
            case ["get", int(src), int(number), int(dst), int(writer), int(index)]:
                return self.parcels.get((src, number, dst), writer, index)
            case ["bequest", int(src)]:
                return framing.pack([list(each) for each in self.queues.waiting(src, rank)])
            case ["store", int(serial), int(known)]:
                if self._store_loss:
                    raise Failure(self._store_loss)
                answer = self.store.call(rank, serial, known, framing.parse(payload, len(payload)))
                if self._backups:
                    self._backups.note_copy(rank, known)
                    self._backups.review()
                return answer
        raise ProtocolError("a member's request for data is malformed")

    def leave(self, rank: int, how: str, lingers: bool = False, serial: int | None = None) -> None:
        """One that `lingers` is told when it may hang up. A restored departure has its `serial`."""
        serial = self.queues.next_serial() if serial is None else serial
        died = how not in IN_GOOD_ORDER
        self.gone[rank] = how
        self._dead += [rank] * died
        if self._backups:
            self._backups.leave(Departure(rank, how, serial, self.completed), lingers)
        self._tensor_waits.pop(rank, None)
        self._has_read(rank)
        self._watchers.pop(rank, None)
        if self._gathering:
            self.fail(self.loss([rank]))
        loss = self.loss([rank])
        self.queues.leave(rank, loss, serial if died else None, self._all_but_one_gone())
        self.store.leave(rank, self._hopeless())
        if self._watched and not self.cause:
            self.announce(["left", loss.to_wire()])
        self.communicators.leave(rank)
        self._spend_unwanted()
        self.review_backups()

    def stop_lingering(self, rank: int) -> None:
        if self._backups:
            self._backups.stop_waiting_for(rank)
        self.review_backups()

    def review_backups(self) -> None:
        if self._backups:
            self._backups.review()

    def restore(self, completed: int, readers: set[int]) -> None:
        self.completed, self._readers = completed, readers
        self.has_host = any(peer.hosting for peer in self.peers)
        self._spend_unwanted()

    def fall_short_of_store(self, casualty: Cause | None) -> None:
        """No copy had every change. If nobody is gone, those who made them will make them again."""
        if casualty:
            text = "the store's last changes were lost with the server, as "
            self._store_loss = casualty._replace(text=text + casualty.text)
            self.store.clear()
            self.store.version = 0
        else:
            self.announce(["stored", self.store.version])

    def note_failed_growth(self, number: int, cause: Cause) -> None:
        if self._backups and self.failed_growth != (number, cause):
            self.announce(["not_grown", number, cause.to_wire()])
        self.failed_growth = number, cause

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
        self._shared.failures[cause.kind] += 1
        self.parcels.spend(self._slot(self.completed + 1))
        self._gathering = None
        self.queues.end_waits()
        self.store.end_waits()
        self._tensor_waits.clear()
        self.announce(["broken", cause.to_wire()])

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
        return self._readers | (set() if self.cause else self.queues.receivers())

    @property
    def has_transfers(self) -> bool:
        """Whether the communicators of those who remain still need the coordinator."""
        holders = len(+self._watchers)
        if self.cause:  # until they have agreed when to abort
            return holders > 1 and self.communicators.any_on_gpus()
        return holders > 1 or (holders > 0 and self.communicators.await_calls())

    def status(self, now: float) -> dict[str, Any]:
        missing = {other for _, _, other in self.queues.waits() if other != ANY}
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

    def _hopeless(self) -> Cause | None:
        """Why a key of the store may never be set. Nobody knows which rank was to set it."""
        return self.loss(self._dead) if self._dead else self._store_loss or self._all_but_one_gone()

    def _as_others_see(self, rank: int, cause: Cause) -> Cause:
        """That a process has closed something is true for it alone."""
        if cause.kind != "closed":
            return signed(cause, rank)
        text = f"rank {rank} ({self.peers[rank]}) exited or closed the group during a call"
        return Cause("lost", f"{text}; see its log, or go on without it with shrink()", (rank,))

    def _waits(self) -> list[tuple[int, Wait | _TensorWait]]:
        waits: list[tuple[int, Wait | _TensorWait]] = list(self._tensor_waits.items())
        waits += [(rank, wait) for rank, wait, _ in self.queues.waits()]
        waits += self.store.waits()
        if gathering := self._gathering:
            arrivals = gathering.arrived.items()
            waits += [(rank, Wait(COLLECTIVE, gathering.call, since)) for rank, since in arrivals]
        return waits

    def _arrive(self, rank: int, call: str, reads: bool, record: bytes, now: float) -> None:
        if self.cause:
            self.parcels.spend(self._slot(self.completed + 1))
            return
        collective = self._gathering = self._gathering or _Collective(call)
        arrived = collective.arrived
        if rank in arrived or rank in self._readers:
            raise ProtocolError("a member began a collective before it had finished the last")
        if record:
            self.parcels.put(self._slot(self.completed + 1), rank, RECORD, record)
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
        self.completed += 1
        if self._backups:
            self._backups.note_collective()
        slot, readers = self._slot(self.completed), collective.readers
        to_readers = to_others = GO
        if not readers:
            if collective.call.startswith(GROW) and self._shared.has_newcomers(self.terms.lineage):
                to_others = ["ok", COLLECTIVE, True]
        elif value := self.parcels.whole(slot, HANDED_BYTES):
            to_readers = ["ok", COLLECTIVE, value]
        else:
            self._readers = readers
        if not self._readers:
            self.parcels.spend(slot)
        peers = self.peers
        self._out.messages += [
            (peers[rank], to_readers if rank in readers else to_others) for rank in self._order
        ]

    def _pass_on_stuck(self, rank: int) -> None:
        """Only a rank that is in a tensor call can see whether that waits for this one."""
        collective = self._gathering
        if collective and rank in collective.arrived and collective.stuck < _MOST_STUCK_TOLD:
            collective.stuck += 1
            notice = ["stuck", rank, self.completed + 1, clip(collective.call)]
            self.announce(notice, self._absent(collective))

    def _has_read(self, rank: int) -> None:
        if rank in self._readers:
            self._readers.remove(rank)
            if not self._readers:
                self.parcels.spend(self._slot(self.completed))

    def _being_read(self) -> set[int]:
        return self.parcels.writers(self._slot(self.completed))

    def _slot(self, collective: int) -> Slot:
        return COLLECTIVES, collective, ANY

    def _put(self, pieces: list[Any], payload: memoryview) -> None:
        checked: list[tuple[Slot, int, int, memoryview]] = []
        at = 0
        for piece in pieces:
            match piece:
                case [int(src), int(number), int(dst), int(writer), int(index), int(size)] if (
                    0 <= size <= len(payload) - at and self._is_rank(writer)
                ):
                    checked.append(((src, number, dst), writer, index, payload[at : at + size]))
                    at += size
                case _:
                    raise ProtocolError("a member's piece of an object is malformed")
        try:
            self._shared.storage.require(at + OVERHEAD_BYTES * len(pieces))
        except Failure:
            for (src, number, dst), *_ in checked:  # so that the message can be sent again
                if src != COLLECTIVES and number > self.queues.last(src, dst):
                    self.parcels.spend((src, number, dst))
            raise
        for slot, writer, index, data in checked:
            self.parcels.put(slot, writer, index, data)

    def _spend_unwanted(self) -> None:
        """Whatever nobody will read, such as what a rank had half written when it died."""
        if self.ended:
            self.store.clear()
        for slot in self.parcels.slots():
            src, number, dst = slot
            if src == COLLECTIVES:
                first = self.completed + (not self._readers)
                wanted = first <= number and not (self.gone and number > self.completed)
            else:
                unsent = src in self.gone and number > self.queues.last(src, dst)
                wanted = number > self.queues.taken(src, dst) and not (unsent or dst in self.gone)
            if self.ended or not wanted:
                self.parcels.spend(slot)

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
        self.queues.expire(rank, request, seconds, self.gone)
        self.store.expire(rank, request, seconds)

    def _timed_out(self, rank: int, call: str, seconds: float, missing: list[int]) -> Cause:
        if gone := [r for r in missing if r in self.gone]:
            return self.loss(gone)
        return timed_out(rank, call, seconds, missing)

    def _watch(self) -> None:
        if not self._watched and self.gone:
            self.announce(["left", self.loss(sorted(self.gone)).to_wire()])
        self._watched = True

    def _absent(self, collective: _Collective) -> list[int]:
        absent = [rank for rank in range(len(self.peers)) if rank not in collective.arrived]
        if collective.call == SPLIT_FORMED:
            return [rank for rank in absent if rank not in self.held_up] or absent
        return absent

    def announce(self, message: Message, ranks: Iterable[int] | None = None) -> None:
        told = range(len(self.peers)) if ranks is None else ranks
        self._out.messages += [(self.peers[r], message) for r in told if r not in self.gone]

    def _is_rank(self, rank: object) -> bool:
        return type(rank) is int and 0 <= rank < len(self.peers)
