"""A group that its members are bringing back, after a restart of the server."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import Any, NamedTuple

from stateless_pg._core.arguments import MAX_WORLD_SIZE
from stateless_pg._core.failure import Cause
from stateless_pg._core.text import printable
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.framing import Buffer, Message, ProtocolError
from stateless_pg._group.protocol.messages import (
    CHILDREN_KEPT,
    IN_GOOD_ORDER,
    TICKET_BYTES,
    Departure,
)
from stateless_pg._group.server.coordinator.group import Group
from stateless_pg._group.server.coordinator.queues import Queued
from stateless_pg._group.server.coordinator.state import Peer, Shared, Terms

#: However late the server is, a group is waited for until its members have been quiet this long.
QUIET_SECONDS = 1.0
#: The least time for uploading a copy of the store, which shows no progress until it is whole.
_UPLOAD_SECONDS = 10.0


class _Report(NamedTuple):
    """What a member knows. The default is that of one which never heard that its group formed."""

    #: How many collectives it has had the answer to, and whether the last was true.
    answered: int = 0
    found_newcomers: bool = False
    #: The collective that it has yet to read, or 0.
    reading: int = 0
    #: Each source, with how many messages it has taken from it.
    taken: tuple[tuple[int, int], ...] = ()
    store_version: int = 0


class Account(NamedTuple):
    """A group, as a member describes it."""

    terms: Terms
    size: int
    #: Each rank's ticket, and its rank in the parent, while some rank may not know its seat.
    tickets: bytes
    parent_ranks: list[int | None] | None

    @staticmethod
    def from_wire(fields: dict[str, Any]) -> Account:
        match {"tickets": b"", "parent_ranks": None} | fields:
            case {
                "id": str(group_id),
                "name": str(name),
                "lineage": str(lineage),
                "seconds": float(seconds),
                "replaces": list(replaces),
                "world_size": int(size),
                "tickets": bytes(tickets),
                "parent_ranks": list() | None as parents,
            } if (
                1 <= size <= MAX_WORLD_SIZE
                and len(replaces) <= 64
                and all(type(each) is str and len(each) <= 512 for each in replaces)
                and max(len(group_id), len(name), len(lineage)) <= 512
                and len(tickets) in (0, TICKET_BYTES * size)
                and (parents is None or len(parents) == size)
                and set(map(type, parents or ())) <= {int, type(None)}
            ):
                terms = Terms(group_id, name, lineage, seconds, replaces)
                return Account(terms, size, tickets, parents)
        raise ProtocolError("a member's account of its group is malformed")

    def each_ticket(self) -> list[bytes]:
        starts = range(0, len(self.tickets), TICKET_BYTES)
        return [self.tickets[at : at + TICKET_BYTES] for at in starts]


class Restoration:
    def __init__(self, account: Account, shared: Shared) -> None:
        self._peers = [Peer("", 0, "", hosting=False) for _ in range(account.size)]
        self.group = Group(account.terms, self._peers, shared)
        self._out = shared.out
        #: The members that are here, with when each came.
        self.since: dict[int, float] = {}
        #: Those of them that asked to join, as they never heard that the group had formed.
        self.unseated: set[int] = set()
        #: One with tickets, if any member has given such.
        self.account = account
        #: The groups that had just been formed out of this one, by id.
        self.children: dict[str, Account] = {}
        self.until = float("inf")
        self._quiet_at = 0.0
        self._reports: dict[int, _Report] = {}
        self._queued: defaultdict[int, list[tuple[tuple[int, int], Queued]]] = defaultdict(list)
        self._departures: dict[int, Departure] = {}
        #: How the ranks left that have come and gone since the restart.
        self._lost: dict[int, str] = {}
        self._cause: Cause | None = None
        self._uploader: int | None = None
        self._asked_at = 0.0
        self._has_store = False
        #: The version of the store that some member is entitled to see.
        self._store_owed = 0
        self._holding: list[tuple[int, int]] = []

    @property
    def deadline(self) -> float:
        return max(self.until, self._quiet_at)

    def is_open_to(self, rank: int) -> bool:
        taken = rank in self.since or rank in self._departures or rank in self._lost
        return 0 <= rank < len(self._peers) and not taken

    def admit(self, peer: Peer, rank: int, until: float, now: float) -> None:
        self._peers[rank], self.since[rank] = peer, now
        self.until = min(self.until, until)
        self.wait_longer(now)

    def note_unseated(self, rank: int) -> None:
        self.unseated.add(rank)
        self._reports[rank] = _Report()

    def wait_longer(self, now: float) -> None:
        self._quiet_at = now + QUIET_SECONDS

    def awaits_any(self, account: Account, parent_ranks: Container[int | None]) -> bool:
        ranks = enumerate(account.parent_ranks or ())
        return any(old in parent_ranks and self.is_open_to(rank) for rank, old in ranks)

    def handle(self, rank: int, message: Message, now: float) -> None:
        self.wait_longer(now)
        match message:
            case ["departed", list(departures)]:
                for departure in map(Departure.from_wire, departures):
                    self._require_ranks(departure.rank)
                    _require_counts(departure.serial, departure.completed)
                    self._departures.setdefault(departure.rank, departure)
            case ["kept", int(src), int(dst), int(number), int(weight), int(serial)] if (
                weight >= 0 and (src, number, dst) in self.group.parcels
            ):
                self._require_ranks(src, dst)
                _require_counts(number, serial)
                self._queued[rank].append(((src, dst), Queued(number, weight, serial)))
            case ["broken", fields]:
                self._cause = self._cause or Cause.from_wire(fields)
            case ["derived", dict(fields)]:
                self._note_child(Account.from_wire(fields))
            case ["not_grown", int(number), fields]:
                if number > (self.group.failed_growth or [0])[0]:
                    self.group.failed_growth = number, Cause.from_wire(fields)
            case ["stored", int(version)]:
                self._store_owed = max(self._store_owed, version)
            case ["holding", int(comm_id)]:
                self._holding.append((rank, comm_id))
            case [
                "ready",
                int(answered),
                bool(found),
                int(reading),
                list(srcs),
                list(counts),
                int(version),
            ] if len(srcs) == len(counts):
                self._require_ranks(*srcs)
                _require_counts(answered, reading, version, *counts)
                taken = tuple(zip(srcs, counts, strict=True))
                self._reports[rank] = _Report(answered, found, reading, taken, version)
            case _:
                raise ProtocolError("a member that is resuming sent a malformed message")

    def transfer(self, rank: int, request: Message, payload: Buffer, now: float) -> Buffer:
        self.wait_longer(now)
        if request[:1] == ["put"]:
            return self.group.transfer(rank, request, payload)
        if request != ["load"] or not self.expects_copy_from(rank):
            raise ProtocolError("a member that is resuming made a malformed request")
        self.group.store.load(framing.parse(payload, len(payload)))
        self._has_store = True
        return b""

    def expects_copy_from(self, rank: int) -> bool:
        return rank == self._uploader and not self._has_store

    def leave(self, rank: int, how: str) -> None:
        del self.since[rank]
        self.unseated.discard(rank)
        self._reports.pop(rank, None)
        self._lost[rank] = how

    def unwelcome(self, now: float, seconds: float) -> list[int]:
        """Members that the others know to have left, and at the deadline those not yet ready.

        The one that is asked for its copy of the store has `seconds` from then.
        """
        if now >= self.deadline:
            is_overdue = now >= self._asked_at + max(seconds, _UPLOAD_SECONDS)
            return [
                rank
                for rank in self.since
                if rank in self._departures
                or rank not in self._reports
                or (is_overdue and self.expects_copy_from(rank))
            ]
        return [rank for rank in self._departures if rank in self.since]

    def advance(self, now: float) -> bool:
        """Whether it can be finished. Before that, it asks for the newest copy of the store."""
        accounted = len(self._reports) + len(self._departures.keys() | self._lost.keys())
        if accounted < len(self._peers) and now < self.deadline and self._uploader is None:
            return False
        if len(self._reports) < len(self.since):
            return False
        reports = self._reports
        best = max(reports, key=lambda rank: reports[rank].store_version, default=None)
        if best is None or reports[best].store_version <= self.group.store.version:
            return True
        if self._uploader not in reports or self._has_store:
            self._uploader, self._asked_at, self._has_store = best, now, False
            self.group.store.clear()
            self.group.store.version = 0
            self._out.tell(self._peers[best], "upload")
        return False

    def finish(self, seconds: float) -> None:
        """Each member is told how far the group had come, and then hears its news as usual."""
        group, reports = self.group, self._reports
        known = sorted(self._departures.values(), key=lambda each: each.serial)
        counts = [each.completed for each in known] + [each.answered for each in reports.values()]
        completed = max(counts, default=0)
        found = any(r.found_newcomers and r.answered == completed for r in reports.values())
        group.queues.restore(
            {(src, rank): n for rank, report in reports.items() for src, n in report.taken},
            [message for rank in reports for message in self._queued[rank]],
        )
        group.queues.last_serial = max(group.queues.last_serial, *(d.serial for d in known), 0)
        readers = {rank for rank, report in reports.items() if report.reading == completed > 0}
        group.restore(completed, readers)
        # What is said of the departures must follow the word that the group has resumed.
        said, self._out.messages = self._out.messages, []
        for departure in known:
            group.leave(departure.rank, departure.how, serial=departure.serial)
        late = f"did not come back within {seconds:g} s of the loss of the server"
        for rank in range(len(self._peers)):
            if rank not in reports and rank not in group.gone:
                group.leave(rank, printable(self._lost.get(rank, late)))
        if self._cause:
            group.cause = self._cause
            group.announce(["broken", self._cause.to_wire()])
        for rank, comm_id in self._holding:  # ahead of any rank's word that it waits no longer
            if rank in reports:
                group.communicators.hear(rank, comm_id, "holding")
        dead = [rank for rank, how in group.gone.items() if how not in IN_GOOD_ORDER]
        casualty = group.loss(dead or list(group.gone)) if group.gone else None
        if self._store_owed > group.store.version:
            group.fall_short_of_store(casualty)
        group.review_backups()
        resumed = ["resumed", completed, found, casualty and casualty.to_wire()]
        said += [(self._peers[rank], resumed) for rank in reports if rank not in self.unseated]
        self._out.messages = said + self._out.messages

    def status(self, now: float) -> dict[str, Any]:
        left = {rank: each.how for rank, each in self._departures.items()} | self._lost
        status = self.group.status(now)
        for rank, member in enumerate(status["members"]):
            member["left"] = left.get(rank)
            if rank in self.since:
                member["waiting"] = [{"call": "resume", "seconds": now - self.since[rank]}]
        absent = [r for r in range(len(self._peers)) if r not in self._reports and r not in left]
        return status | {"state": "forming", "missing": absent}

    def _note_child(self, account: Account) -> None:
        if account.terms.id in self.children:
            return
        if len(self.children) > (CHILDREN_KEPT + 1) * len(self._peers):
            raise ProtocolError("a member that is resuming told of too many groups")
        if account.terms.replaces[-1:] == [self.group.id]:
            self._require_ranks(*account.parent_ranks or [None])
            self.group.survivors = [rank for rank in account.parent_ranks or () if rank is not None]
        self.children[account.terms.id] = account

    def _require_ranks(self, *ranks: object) -> None:
        if not all(type(rank) is int and 0 <= rank < len(self._peers) for rank in ranks):
            raise ProtocolError("a member that is resuming named a rank that its group lacks")


def _require_counts(*counts: object) -> None:
    """The server counts on from these, and a message holds no more than 64 bits."""
    if not all(type(count) is int and 0 <= count < 1 << 62 for count in counts):
        raise ProtocolError("a member that is resuming gave a count that none could reach")
