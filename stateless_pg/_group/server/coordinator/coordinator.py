"""Routes each peer's messages to its group, and turns groups that have gathered into live ones."""

from __future__ import annotations

import logging
import secrets
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

from stateless_pg._core.arguments import MAX_NAME_LENGTH, MAX_WORLD_SIZE
from stateless_pg._core.failure import Cause, aborted, signed
from stateless_pg._core.text import name_ranks, printable
from stateless_pg._group.protocol.framing import Message, ProtocolError
from stateless_pg._group.protocol.messages import JOIN_REQUEST
from stateless_pg._group.server.coordinator.forming import Forming, Named, Shrink, Subgroup
from stateless_pg._group.server.coordinator.group import Group
from stateless_pg._group.server.coordinator.state import Effects, Fetch, Peer
from stateless_pg._os import descriptors

MAX_GROUPS = 4096
#: Each is news to every joiner, so with ranks as the server's threads there must be an end.
_MOST_HOSTS_TOLD = 8

_log = logging.getLogger("stateless_pg.server")
_F = TypeVar("_F", bound=Forming)


class _Refusal(Exception):
    """Turns one joiner away, and nobody else."""


class _Rival(NamedTuple):
    """A rank 0 that failed to get this address. Its other ranks may come until its timeout."""

    name: str
    cause: Cause
    until: float
    #: The processes that were in a group here before it came.
    trusted: set[tuple[str, int]]


class Coordinator:
    def __init__(self, descriptor_limit: int, fetch: Fetch) -> None:
        self.out = Effects()
        self._fetch = fetch
        self.descriptor_limit = descriptor_limit
        self._forming: dict[Hashable, Forming] = {}
        self._groups: dict[str, Group] = {}
        self._joiners: dict[Peer, Forming] = {}
        self._members: dict[Peer, tuple[Group, int]] = {}
        self._hosted = False
        self._rival: _Rival | None = None

    def receive(self, peer: Peer, message: Message, now: float) -> None:
        """Raises ValueError for a malformed message, after which the caller drops the peer."""
        if seat := self._members.get(peer):
            group, rank = seat
            cause = group.cause
            group.handle(rank, message, now)
            if group.cause is not cause:
                self._review_children(group)
        elif forming := self._joiners.get(peer):
            match message:
                case ["expire", 0, float(seconds)]:
                    self._review(forming, forming.expire(seconds))
                case ["fail", fields]:
                    given = signed(Cause.from_wire(fields), forming.seat_of(peer))
                    self._withdraw(peer, "gave up", given)
                case _:
                    raise ProtocolError("a joiner sent a malformed message")
        elif message[:1] not in (["expire"], ["fail"]):  # those crossed with our refusal
            if peer.has_asked:
                raise ProtocolError("a client made a second request to join")
            peer.has_asked = True
            try:
                self._request(peer, message, now)
            except _Refusal as refusal:
                self.out.refuse(peer, JOIN_REQUEST, Cause("rendezvous", str(refusal)))

    def leave(self, peer: Peer, how: str) -> None:
        if seat := self._members.pop(peer, None):
            group, rank = seat
            _log.info("rank %d of group %r (%s) %s", rank, group.name, peer, how)
            group.leave(rank, how)
            if group.ended:
                del self._groups[group.id]
            self._recall(group, rank, how)
            self._review_children(group)
        elif peer in self._joiners:
            self._withdraw(peer, how, None)

    def is_member(self, peer: Peer) -> bool:
        return peer in self._members

    def is_placed(self, peer: Peer) -> bool:
        return peer in self._members or peer in self._joiners

    def in_use(self) -> bool:
        """Whether the host is in a group, or others have one that never counted on the host."""
        return (
            any(peer.hosting for peer in self._members)
            or any(not group.has_host for group in self._groups.values())
            or any(peer.hosting or forming.parent for peer, forming in self._joiners.items())
        )

    def undelivered(self) -> list[tuple[str, float]]:
        """For each group with something yet to be fetched: by whom, and its timeout."""
        return [
            (f"{name_ranks(sorted(ranks))} of group {group.name or 'unnamed'!r}", group.seconds)
            for group in self._groups.values()
            if (ranks := group.readers())
        ]

    def has_transfers(self) -> bool:
        return any(group.has_transfers for group in self._groups.values())

    def _request(self, peer: Peer, message: Message, now: float) -> None:
        match message:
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
            raise _Refusal(f"a group's name may have {MAX_NAME_LENGTH} characters at most")
        if not 1 <= size <= MAX_WORLD_SIZE or not (rank is None or 0 <= rank < size):
            raise _Refusal(f"the world size must be 1 to {MAX_WORLD_SIZE}, and the rank below it")
        self._check_room(size)

    def _check_room(self, size: int) -> None:
        """Refuse a group that cannot fit, so that all its ranks are told and none waits."""
        if 2 * (len(self._members) + size) + descriptors.SPARE > self.descriptor_limit:
            wanted = descriptors.PER_MEMBER * size
            raise _Refusal(descriptors.shortage("the server's", self.descriptor_limit, wanted).text)

    def _parent(self, group_id: str, rank: int) -> Group:
        parent = self._groups.get(group_id)
        if not parent or rank in parent.gone or not 0 <= rank < len(parent.peers):
            raise _Refusal("the server has given this rank up for lost; come back by a new join")
        return parent

    def _shrink(self, peer: Peer, parent: Group, rank: int, now: float) -> None:
        if parent.survivors is not None:
            raise _Refusal(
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
        most = MAX_GROUPS * (2 if isinstance(fresh, Shrink) else 1)
        if fresh.key not in self._forming and len(self._forming) + len(self._groups) >= most:
            raise _Refusal(f"the server holds {MAX_GROUPS} groups, its limit; close unused ones")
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
        del forming.since[peer]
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
        if not cause and forming.since and not forming.complete():
            return
        del self._forming[forming.key]
        for peer in forming.since:
            del self._joiners[peer]
        if cause:
            _log.info("group %r failed to form: %s", forming.name, printable(cause.text))
            for peer in forming.since:
                self.out.refuse(peer, JOIN_REQUEST, cause)
        elif forming.since:
            self._form(forming)

    def _form(self, forming: Forming) -> None:
        # A random prefix: no key of an earlier group, on any server, can ever be read as ours.
        group = Group(secrets.token_hex(12), forming.name, forming.members(), self.out, self._fetch)
        group.seconds = (forming.parent or forming).seconds
        self._groups[group.id] = group
        _log.info("group %r formed with %d members", group.name, len(group.peers))
        if isinstance(forming, Shrink):
            forming.parent.survivors = forming.parent_ranks()
        elif isinstance(forming, Subgroup):
            forming.parent.held_up -= forming.seats.keys()
        common = {
            "id": group.id,
            "name": group.name,
            "world_size": len(group.peers),
            "hosts": [rank for rank, peer in enumerate(group.peers) if peer.hosting],
            "parent_ranks": forming.parent_ranks(),
        }
        on_machine: Counter[str] = Counter()
        seats = {}
        for rank, peer in enumerate(group.peers):
            self._members[peer] = group, rank
            seats[peer] = {"rank": rank, "local_rank": on_machine[peer.machine]}
            on_machine[peer.machine] += 1
        # The host last, so that whatever it does next, the others have been answered.
        for peer in sorted(seats, key=lambda peer: peer.hosting):
            self.out.answer(peer, JOIN_REQUEST, common | seats[peer])

    def _report(self, peer: Peer, now: float) -> None:
        """In many frames, as a large server's status does not fit in one."""
        groups: list[Group | Forming] = [*self._groups.values(), *self._forming.values()]
        for group in groups:
            status: dict[str, Any] = group.status(now)
            members = status.pop("members")
            self.out.messages.append((peer, ["group", status]))
            self.out.messages += [(peer, ["member", member]) for member in members]
        self.out.answer(peer, JOIN_REQUEST)
