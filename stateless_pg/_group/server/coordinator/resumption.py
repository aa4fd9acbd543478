"""Brings each member that comes back after a restart to the restoration of its group."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from stateless_pg._core.failure import Cause
from stateless_pg._group.protocol.framing import Message
from stateless_pg._group.protocol.messages import JOIN_REQUEST
from stateless_pg._group.server.coordinator.restoration import Account, Restoration
from stateless_pg._group.server.coordinator.state import GIVEN_UP, Peer, Refusal, Shared


class _Seat(NamedTuple):
    account: Account
    rank: int
    #: For how long its group's members are waited for.
    until: float


class Resumption:
    def __init__(
        self, shared: Shared, seconds: float, live: Container[str], check_room: Callable[[], None]
    ) -> None:
        """`live` has the ids of the groups that are past being restored."""
        self._shared, self._out, self._seconds = shared, shared.out, seconds
        self._live, self._check_room = live, check_room
        self.restorations: dict[str, Restoration] = {}
        self.places: dict[Peer, tuple[Restoration, int]] = {}
        #: The seats of the groups that had only just formed, by ticket, and by the id of each
        #: group that knows of them: such a group itself, or its parent.
        self._seats: dict[bytes, dict[str, _Seat]] = {}
        self._tickets: dict[str, list[bytes]] = {}
        #: Set when a joiner that found no seat may now find one. The owner clears it.
        self.has_new_seats = False

    def resume(
        self, peer: Peer, fields: dict[str, Any], rank: int, elapsed: float, now: float
    ) -> Restoration:
        """`elapsed` is how long ago this member lost the last server."""
        if not self._shared.resumable:
            raise Refusal("the server was restarted without --resume-within, which ends its groups")
        until = now + self._seconds - max(0.0, elapsed)
        restoration = self._enter(peer, Account.from_wire(fields), rank, until, now)
        self._out.answer(peer, JOIN_REQUEST)
        return restoration

    def has_seat(self, peer: Peer) -> bool:
        """Whether it is a joiner whose group had formed just as the last server was lost."""
        return peer.is_repeating and peer.ticket in self._seats

    def take_seat(self, peer: Peer, now: float) -> Restoration:
        seat = next(iter(self._seats[peer.ticket].values()))
        restoration = self._enter(peer, seat.account, seat.rank, seat.until, now)
        restoration.note_unseated(seat.rank)
        return restoration

    def receive(self, peer: Peer, message: Message, now: float) -> Restoration:
        restoration, rank = self.places[peer]
        if rank not in restoration.unseated:
            restoration.handle(rank, message, now)
            return restoration
        text = "timed out: the server was restarted, and this group has yet to resume"
        self._out.refuse(peer, JOIN_REQUEST, Cause("timeout", text))  # it can only be giving up
        return self.leave(peer, "gave up")

    def leave(self, peer: Peer, how: str) -> Restoration:
        restoration, rank = self.places.pop(peer)
        restoration.leave(rank, how)
        return restoration

    def due(self, now: float) -> Iterator[Restoration]:
        """Those to `advance`. A joiner asks again only when its parent is back."""
        for parent in self.restorations.values():
            for account in parent.children.values():
                child = self.restorations.get(account.terms.id)
                if child and child.awaits_any(account, parent.since):
                    child.wait_longer(now)
        for restoration in list(self.restorations.values()):
            if self.restorations.get(restoration.group.id) is restoration:
                yield restoration

    def advance(self, restoration: Restoration, now: float) -> bool:
        """Whether it can be finished, in which case it has passed to the caller."""
        group = restoration.group
        for rank in restoration.unwelcome(now, self._seconds):
            self.leave(group.peers[rank], "was too slow to resume")
            self._out.refuse(group.peers[rank], JOIN_REQUEST, Cause("rendezvous", GIVEN_UP))
        if not restoration.advance(now):
            return False
        del self.restorations[group.id]
        for rank in restoration.since:
            del self.places[group.peers[rank]]
        self.forget(group.id)
        for account in restoration.children.values():
            self._note_seats(group.id, account, restoration.until)
        return True

    def forget(self, group_id: str) -> None:
        """The seats that only this group knew of."""
        for ticket in self._tickets.pop(group_id, ()):
            with contextlib.suppress(KeyError):
                del self._seats[ticket][group_id]
                if not self._seats[ticket]:
                    del self._seats[ticket]

    def _enter(
        self, peer: Peer, account: Account, rank: int, until: float, now: float
    ) -> Restoration:
        group_id = account.terms.id
        if group_id in self._live:
            raise Refusal(GIVEN_UP)
        if not (restoration := self.restorations.get(group_id)):
            self._check_room()
            restoration = Restoration(account, self._shared)
        if not restoration.is_open_to(rank):
            raise Refusal(GIVEN_UP)
        self.restorations[group_id] = restoration
        restoration.admit(peer, rank, until, now)
        self.places[peer] = restoration, rank
        if account.tickets and group_id not in self._tickets:
            restoration.account = account
            self._note_seats(group_id, account, until)
        return restoration

    def _note_seats(self, knower: str, account: Account, until: float) -> None:
        self.has_new_seats = True
        for rank, ticket in enumerate(account.each_ticket()):
            self._seats.setdefault(ticket, {})[knower] = _Seat(account, rank, until)
            self._tickets.setdefault(knower, []).append(ticket)
