"""Routes each peer's messages to its group, and turns groups that have gathered into live ones."""

from __future__ import annotations

import logging
import secrets
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from math import isfinite
from typing import Any, NamedTuple, TypeVar, cast

from stateless_pg._core.arguments import MAX_NAME_LENGTH, MAX_WORLD_SIZE
from stateless_pg._core.failure import Cause, Failure, aborted, signed
from stateless_pg._core.text import name_ranks, printable
from stateless_pg._group.protocol.framing import MAX_PAYLOAD_BYTES, Buffer, Message, ProtocolError
from stateless_pg._group.protocol.messages import IN_GOOD_ORDER, JOIN_REQUEST, NOBODY
from stateless_pg._group.server.coordinator import user_store
from stateless_pg._group.server.coordinator.forming import (
    Forming,
    Growth,
    Lobby,
    Named,
    Shrink,
    Subgroup,
)
from stateless_pg._group.server.coordinator.group import Group
from stateless_pg._group.server.coordinator.restoration import Restoration
from stateless_pg._group.server.coordinator.resumption import Resumption
from stateless_pg._group.server.coordinator.state import (
    GIVEN_UP,
    Effects,
    Peer,
    Refusal,
    Shared,
    Terms,
)
from stateless_pg._group.server.coordinator.storage import Storage
from stateless_pg._os import descriptors

MAX_GROUPS = 4096
#: Each is news to every joiner, so with ranks as the server's threads there must be an end.
_MOST_HOSTS_TOLD = 8
_MOST_ANCESTORS = 16
#: What a client may have said just before it heard of our refusal.
_CROSSING = (
    *("expire", "fail", "departed", "kept", "broken"),
    *("derived", "not_grown", "stored", "holding", "ready"),
)
_LEFT_OUT = "was left out: the others went on without it; join again"

_log = logging.getLogger("stateless_pg.server")
_F = TypeVar("_F", bound=Forming)


class _Rival(NamedTuple):
    """A rank 0 that failed to get this address. Its other ranks may come until its timeout."""

    name: str
    cause: Cause
    until: float
    #: The processes that were in a group here before it came.
    trusted: set[tuple[str, int]]


class Coordinator:
    def __init__(self, descriptor_limit: int, storage: Storage, resume_within: float = 0) -> None:
        self.out = Effects()
        self.shared = Shared(self.out, storage, resume_within > 0, self._has_newcomers)
        self.resume_within = resume_within
        self.descriptor_limit = descriptor_limit
        self._forming: dict[Hashable, Forming] = {}
        self._groups: dict[str, Group] = {}
        self._joiners: dict[Peer, Forming] = {}
        self._members: dict[Peer, tuple[Group, int]] = {}
        #: Members that have left, but stay until the others remember what only they did.
        self._leavers: dict[Peer, tuple[Group, int]] = {}
        self._resumption = Resumption(
            self.shared, resume_within, self._groups, lambda: self._check_groups(2 * MAX_GROUPS)
        )
        self._restorations, self._resumers = self._resumption.restorations, self._resumption.places
        #: The ids of the latest groups that are known to have been shrunk.
        self._replaced: dict[str, None] = {}
        self._hosted = False
        self._rival: _Rival | None = None

    def receive(self, peer: Peer, message: Message, now: float) -> None:
        """Raises ValueError for a malformed message, after which the caller drops the peer."""
        if seat := self._members.get(peer):
            group, rank = seat
            if message and message[0] == "leaving":
                self._linger(peer, message)
                return
            cause = group.cause
            group.handle(rank, message, now)
            if group.cause is not cause:
                self._review_children(group)
        elif forming := self._joiners.get(peer):
            match message:
                case ["expire", 0, float(seconds)] if isinstance(forming, Lobby):
                    lineages = {group.terms.lineage for group in self._groups.values()}
                    self.out.refuse(peer, JOIN_REQUEST, forming.explain_timeout(seconds, lineages))
                    self._withdraw(peer, "gave up", None)
                case ["expire", 0, float(seconds)]:
                    self._review(forming, forming.expire(seconds))
                case ["fail", fields]:
                    given = signed(Cause.from_wire(fields), forming.seat_of(peer))
                    self._withdraw(peer, "gave up", given)
                case _:
                    raise ProtocolError("a joiner sent a malformed message")
        elif peer in self._resumers:
            self._advance(self._resumption.receive(peer, message, now), now)
        elif peer not in self._leavers and not (message and message[0] in _CROSSING):
            if peer.has_asked:
                raise ProtocolError("a client made a second request to join")
            peer.has_asked = True
            try:
                self._request(peer, message, now)
            except Refusal as refusal:
                self.out.refuse(peer, JOIN_REQUEST, Cause("rendezvous", str(refusal)))

    def transfer(self, peer: Peer, request: Message, payload: Buffer, now: float) -> Buffer:
        """The same for its data connection, where a `Failure` is a refusal."""
        if seat := self._members.get(peer):
            return seat[0].transfer(seat[1], request, payload)
        if place := self._resumers.get(peer):
            answer = place[0].transfer(place[1], request, payload, now)
            self._advance(place[0], now)
            return answer
        raise Failure(Cause("rendezvous", GIVEN_UP))

    def largest_payload(self, peer: Peer) -> int:
        place = self._resumers.get(peer)
        is_copy = place and place[0].expects_copy_from(place[1])
        return 2 * user_store.MOST_BYTES if is_copy else MAX_PAYLOAD_BYTES

    def leave(self, peer: Peer, how: str, now: float = 0.0) -> None:
        if peer in self._members:
            self._depart(peer, how, lingers=False)
        elif seat := self._leavers.pop(peer, None):
            seat[0].stop_lingering(seat[1])
        elif peer in self._joiners:
            self._withdraw(peer, how, None)
        elif peer in self._resumers:
            self._advance(self._resumption.leave(peer, how), now)

    @property
    def is_restoring(self) -> bool:
        """If so, `tick` must be called from time to time."""
        return bool(self._restorations)

    def tick(self, now: float) -> None:
        for restoration in self._resumption.due(now):
            self._advance(restoration, now)

    def is_member(self, peer: Peer) -> bool:
        return peer in self._members

    def is_placed(self, peer: Peer) -> bool:
        return any(
            peer in each for each in (self._members, self._joiners, self._resumers, self._leavers)
        )

    def status(self, now: float) -> list[dict[str, Any]]:
        groups: list[Group | Forming | Restoration] = [*self._groups.values()]
        groups += [*self._restorations.values(), *self._forming.values()]
        return [group.status(now) for group in groups]

    def in_use(self) -> bool:
        """Whether the host is in a group, or others have one that never counted on the host."""
        return (
            any(peer.hosting for peer in self._members)
            or any(not group.has_host for group in self._groups.values())
            or self.is_restoring
            or any(peer.hosting or forming.parent for peer, forming in self._joiners.items())
        )

    def undelivered(self) -> list[tuple[str, float]]:
        """For each group with something yet to be fetched: by whom, and its timeout."""
        return [
            (
                f"{name_ranks(sorted(ranks))} of group {group.name or 'unnamed'!r}",
                group.terms.seconds,
            )
            for group in self._groups.values()
            if (ranks := group.readers())
        ]

    def has_transfers(self) -> bool:
        return any(group.has_transfers for group in self._groups.values())

    def _request(self, peer: Peer, message: Message, now: float) -> None:
        if self._resumption.has_seat(peer):
            self._advance(self._resumption.take_seat(peer, now), now)
            return
        match message:
            case ["enlist", str(name)]:
                self._check_limits(name, 1, None)
                self._enter(peer, Lobby(name), now)
                for forming in list(self._forming.values()):
                    if isinstance(forming, Growth) and forming.lineage == name:
                        self._review(forming, None)
            case ["grow", str(parent_id), int(rank), int(number), int() | None as count] if (
                count is None or count > 0
            ):
                parent = self._parent(parent_id, rank)
                self._check_room(len(parent.peers))
                growth = self._enter(peer, Growth(parent, number, count, self._forming), now)
                self._admit(peer, growth, growth.take_seat(peer, rank))
            case ["resume", dict(terms), int(rank), float(elapsed)] if isfinite(elapsed):
                restoration = self._resumption.resume(peer, terms, rank, elapsed, now)
                self._note_replaced(restoration.group.terms.replaces)
                self._seat_joiners(now)
            case ["join", str(name), int(size), int() | None as rank]:
                self._join(peer, Named(name, size), rank, 0.0, {}, now)
            case ["join", str(name), int(size), int() | None as rank, float(seconds), dict(job)]:
                if not all(type(text) is str for pair in job.items() for text in pair):
                    raise ProtocolError("a client's job is malformed")
                self._join(peer, Named(name, size), rank, seconds, job, now)
            case ["rival", str(name), float(seconds)]:
                self._note_rival(peer, name, now + seconds)
            case ["subgroup", str(parent_id), int(rank), list(ranks)]:
                parent = self._parent(parent_id, rank)
                valid = {r for r in ranks if type(r) is int and 0 <= r < len(parent.peers)}
                if len(valid) != len(ranks) or rank not in valid:
                    raise ProtocolError("a subgroup's ranks are malformed")
                self._check_room(len(ranks))
                sub = self._enter(peer, Subgroup((parent_id, frozenset(valid)), parent, ranks), now)
                parent.held_up.add(rank)
                self._admit(peer, sub, sub.admit(peer, rank, ranks))
            case ["shrink", str(parent_id), int(rank)]:
                self._shrink(peer, self._parent(parent_id, rank), rank, now)
            case ["status"]:
                self._report(peer, now)
            case _:
                raise ProtocolError("a client sent a malformed request")

    def _join(
        self,
        peer: Peer,
        asked: Named,
        rank: int | None,
        seconds: float,
        job: dict[str, str],
        now: float,
    ) -> None:
        self._check_limits(asked.name, asked.world_size, rank)
        rival = self._rival
        suspect = rival and rival.name == asked.name and now < rival.until
        if rival and suspect and (peer.machine, peer.pid) not in rival.trusted:
            self.out.refuse(peer, JOIN_REQUEST, rival.cause)
            return
        named = self._enter(peer, asked, now)
        if peer.hosting or not named.hosts:  # it is the host's exit that waits
            named.seconds = seconds if peer.hosting else max(named.seconds, seconds)
        cause = named.admit(peer, asked.world_size, rank, job)
        self._hosted |= rank == 0
        self._admit(peer, named, cause)

    def _note_rival(self, peer: Peer, name: str, until: float) -> None:
        """Another rank 0 wanted this address, so any joiner here may be of its job."""
        text = (
            f"rank 0 was claimed twice: {peer} tried to form a group at this address too, so two "
            "jobs may have been mixed; give each job its own port, or its own prefix of a store"
        )
        cause, forming = Cause("rendezvous", text, (0,)), self._forming.get(name)
        trusted = {(member.machine, member.pid) for member in self._members}
        self._rival = _Rival(name, cause, until, trusted)
        if forming:
            self._review(forming, cause)
        self.out.answer(peer, JOIN_REQUEST, bool(forming or not self._hosted))

    def _check_limits(self, name: str, size: int, rank: int | None) -> None:
        if len(name) > MAX_NAME_LENGTH:
            raise Refusal(f"a group's name may have {MAX_NAME_LENGTH} characters at most")
        if not 1 <= size <= MAX_WORLD_SIZE or not (rank is None or 0 <= rank < size):
            raise Refusal(f"the world size must be 1 to {MAX_WORLD_SIZE}, and the rank below it")
        self._check_room(size)

    def _check_room(self, size: int) -> None:
        """Refuse a group that cannot fit, so that all its ranks are told and none waits."""
        if 2 * (len(self._members) + size) + descriptors.SPARE > self.descriptor_limit:
            wanted = descriptors.PER_MEMBER * size
            raise Refusal(descriptors.shortage("the server's", self.descriptor_limit, wanted).text)

    def _check_groups(self, most: int) -> None:
        if len(self._forming) + len(self._groups) + len(self._restorations) >= most:
            raise Refusal(f"the server holds {MAX_GROUPS} groups, its limit; close unused ones")

    def _has_newcomers(self, lineage: str) -> bool:
        return Lobby.key_of(lineage) in self._forming

    def _linger(self, peer: Peer, message: Message) -> None:
        if not (self.shared.resumable and len(message) == 2 and message[1] in IN_GOOD_ORDER):
            raise ProtocolError("a member's farewell is malformed")
        self._leavers[peer] = self._members[peer]
        self._depart(peer, message[1], lingers=True)

    def _depart(self, peer: Peer, how: str, lingers: bool) -> None:
        group, rank = self._members.pop(peer)
        _log.info("rank %d of group %r (%s) %s", rank, group.name, peer, how)
        group.leave(rank, how, lingers)
        if group.ended:
            del self._groups[group.id]
            self._resumption.forget(group.id)
        self._recall(group, rank, how)
        self._review_children(group)

    def _parent(self, group_id: str, rank: int) -> Group:
        parent = self._groups.get(group_id)
        if not parent or rank in parent.gone or not 0 <= rank < len(parent.peers):
            raise Refusal(GIVEN_UP)
        return parent

    def _shrink(self, peer: Peer, parent: Group, rank: int, now: float) -> None:
        if parent.survivors is None and parent.id in self._replaced:
            raise Refusal(f"rank {rank} {_LEFT_OUT}")
        if parent.survivors is not None:
            raise Refusal(
                "this group has been shrunk already; use the group that shrink() returned"
                if rank in parent.survivors
                else f"rank {rank} was left out: {name_ranks(parent.survivors)} went on without it "
                "when their deadline passed; come back by a new join"
            )
        shrink = self._enter(peer, Shrink((parent.id, "shrink"), parent), now)
        cause = shrink.admit(peer, rank)
        # Ranks that have noticed nothing yet need an error to bring them here.
        gone = sorted(parent.gone)
        parent.fail(parent.loss(gone) if gone else aborted(rank, "it called shrink()"))
        self._admit(peer, shrink, cause)
        self._review_children(parent)

    def _enter(self, peer: Peer, fresh: _F, now: float) -> _F:
        """Join whatever is forming under `fresh`'s key, which may be `fresh` itself."""
        # A full server must not stop a group from recovering, so shrinking has room to spare.
        if fresh.key not in self._forming:
            self._check_groups(MAX_GROUPS * (2 if isinstance(fresh, Shrink) else 1))
        forming = self._forming.setdefault(fresh.key, fresh)
        forming.since[peer] = now
        self._joiners[peer] = forming
        _log.info("%s is joining group %r", peer, forming.name)
        return cast(_F, forming)

    def _admit(self, peer: Peer, forming: Forming, cause: Cause | None) -> None:
        # If the server vanishes, a joiner that knows its host had joined has lost a peer. Any
        # other was only waiting at an old server, and tries again.
        told: Iterable[Peer] = [peer]
        if peer.hosting and len(forming.hosts) < _MOST_HOSTS_TOLD:
            forming.hosts = [seat for seat, holder in forming.seats.items() if holder.hosting]
            told = forming.since
        if forming.hosts:
            message = ["hosts", forming.hosts]
            self.out.messages += [(each, message) for each in told]
        self._review(forming, cause)

    def _withdraw(self, peer: Peer, how: str, given: Cause | None) -> None:
        forming = self._joiners.pop(peer)
        cause = forming.leave(peer, how)
        forming.remove(peer)
        self._review(forming, cause and (given or cause))

    def _recall(self, parent: Group, rank: int, how: str) -> None:
        """A rank that has left a group is no longer waiting to form another from it."""
        for forming in self._children(parent):
            if peer := forming.seats.get(rank):
                self.out.refuse(peer, JOIN_REQUEST, parent.loss([rank]))
                self._withdraw(peer, how, None)

    def _children(self, parent: Group) -> list[Forming]:
        return [each for each in self._forming.values() if each.parent is parent]

    def _review_children(self, parent: Group) -> None:
        for forming in self._children(parent):
            self._review(forming, None)

    def _review(self, forming: Forming, cause: Cause | None) -> None:
        cause = cause or forming.known_failure()
        if isinstance(forming, Shrink) and forming.parent.id in self._replaced:
            cause = Cause("rendezvous", f"this rank {_LEFT_OUT}")  # its successor has since resumed
        if not cause and forming.since and not forming.complete():
            return
        del self._forming[forming.key]
        for peer in forming.since:
            del self._joiners[peer]
        if cause:
            _log.info("group %r failed to form: %s", forming.name, printable(cause.text))
            self.shared.failures[cause.kind] += cause is not NOBODY
            if isinstance(forming, Growth):  # so that a rank which is still to come agrees
                forming.parent.note_failed_growth(forming.number, cause)
            for peer in forming.since:
                self.out.refuse(peer, JOIN_REQUEST, cause)
        elif forming.since:
            self._form(forming)

    def _form(self, forming: Forming) -> None:
        parent, peers, parent_ranks = forming.parent, forming.members(), forming.parent_ranks()
        replaces = parent.terms.replaces if parent else []
        if isinstance(forming, Shrink):
            forming.parent.survivors = list(forming.expected())
            replaces = [*replaces, forming.parent.id][-_MOST_ANCESTORS:]
        elif isinstance(forming, Subgroup):
            forming.parent.held_up -= forming.seats.keys()
        elif isinstance(forming, Growth):
            for newcomer in forming.newcomers():
                self._forget_joiner(newcomer)
        seconds = parent.terms.seconds if parent else forming.seconds
        # A random id: no member of an earlier group, on any server, can be taken for one of ours.
        terms = Terms(secrets.token_hex(12), forming.name, forming.lineage, seconds, replaces)
        group = self._groups[terms.id] = Group(terms, peers, self.shared)
        _log.info("group %r formed with %d members", group.name, len(peers))
        self._note_replaced(replaces)
        self._members |= {peer: (group, rank) for rank, peer in enumerate(peers)}
        common = self._describe(group, parent_ranks)
        if parent and self.shared.resumable:
            # First, so that a parent which resumes knows of every group that anybody has heard of.
            told = forming.seats if isinstance(forming, Subgroup) else None
            parent.announce(["derived", common], told)
        self._give_seats(group, common, range(len(peers)))

    def _describe(self, group: Group, parent_ranks: Sequence[int | None] | None) -> dict[str, Any]:
        peers = group.peers
        common = group.terms._asdict() | {
            "world_size": len(peers),
            "hosts": [rank for rank, peer in enumerate(peers) if peer.hosting],
            "parent_ranks": parent_ranks,
        }
        if self.shared.resumable:
            common["tickets"] = b"".join(peer.ticket for peer in peers)
        return common

    def _give_seats(self, group: Group, common: dict[str, Any], ranks: Iterable[int]) -> None:
        peers = group.peers
        on_machine: Counter[str] = Counter()
        local_ranks = []
        for peer in peers:
            local_ranks.append(on_machine[peer.machine])
            on_machine[peer.machine] += 1
        # The host last, so that whatever it does next, the others have been answered.
        for rank in sorted(ranks, key=lambda rank: peers[rank].hosting):
            seat = {"rank": rank, "local_rank": local_ranks[rank]}
            self.out.answer(peers[rank], JOIN_REQUEST, common | seat)

    def _forget_joiner(self, peer: Peer) -> None:
        """It has a place elsewhere, which harms nobody that it was waiting with."""
        forming = self._joiners.pop(peer)
        forming.remove(peer)
        if not forming.since:
            del self._forming[forming.key]

    def _note_replaced(self, ids: Iterable[str]) -> None:
        self._replaced |= dict.fromkeys(ids)
        while len(self._replaced) > MAX_GROUPS * _MOST_ANCESTORS:
            del self._replaced[next(iter(self._replaced))]

    def _advance(self, restoration: Restoration, now: float) -> None:
        group = restoration.group
        if self._resumption.advance(restoration, now):
            self._members |= {group.peers[rank]: (group, rank) for rank in restoration.since}
            account = restoration.account
            common = self._describe(group, account.parent_ranks) | {"tickets": account.tickets}
            self._give_seats(group, common, restoration.unseated)
            restoration.finish(self.resume_within)
            _log.info("group %r resumed with %d members", group.name, len(restoration.since))
            self._note_replaced(group.terms.replaces)
            if group.ended:
                self._resumption.forget(group.id)
            else:
                self._groups[group.id] = group
        self._seat_joiners(now)

    def _seat_joiners(self, now: float) -> None:
        """Those that asked again before anybody had said that their group had formed."""
        resumption = self._resumption
        if not resumption.has_new_seats:
            return
        resumption.has_new_seats = False
        for peer in list(self._joiners):
            if peer in self._joiners and resumption.has_seat(peer):
                self._forget_joiner(peer)
                try:
                    self._advance(resumption.take_seat(peer, now), now)
                except Refusal as refusal:
                    self.out.refuse(peer, JOIN_REQUEST, Cause("rendezvous", str(refusal)))

    def _report(self, peer: Peer, now: float) -> None:
        """In many frames, as a large server's status does not fit in one."""
        for status in self.status(now):
            members = status.pop("members")
            self.out.messages.append((peer, ["group", status]))
            self.out.messages += [(peer, ["member", member]) for member in members]
        self.out.answer(peer, JOIN_REQUEST)
