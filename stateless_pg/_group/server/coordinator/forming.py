"""Groups that are still forming: by name, or out of a parent's ranks, survivors or newcomers."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from stateless_pg._core.arguments import MAX_WORLD_SIZE
from stateless_pg._core.failure import Cause
from stateless_pg._core.text import name_ranks, printable
from stateless_pg._group.protocol.messages import NOBODY, STILL_USABLE
from stateless_pg._group.server.coordinator.group import Group
from stateless_pg._group.server.coordinator.state import Peer


class Forming:
    """Joiners that wait for each other. Its methods return the cause that fails them, if any."""

    parent: Group | None = None
    call = "join"

    def __init__(self, key: Hashable, name: str) -> None:
        self.key = key
        self.name = self.lineage = name
        self.seats: dict[int, Peer] = {}
        self.since: dict[Peer, float] = {}
        #: The first seats that were taken from the server's own process.
        self.hosts: list[int] = []
        self.overdue = False
        #: The timeout that the group will have.
        self.seconds = 0.0

    def expected(self) -> Sequence[int]:
        """The seats to fill, in the new group's order."""
        raise NotImplementedError

    def missing(self) -> list[int]:
        return [seat for seat in self.expected() if seat not in self.seats]

    def complete(self) -> bool:
        return len(self.since) == len(self.expected())

    def members(self) -> list[Peer]:
        return [self.seats[seat] for seat in self.expected()]

    def parent_ranks(self) -> Sequence[int | None] | None:
        return list(self.expected()) if self.parent else None

    def known_failure(self) -> Cause | None:
        """What has happened elsewhere that keeps it from ever forming."""
        return None

    def seat_of(self, peer: Peer) -> int | None:
        return next((seat for seat, holder in self.seats.items() if holder is peer), None)

    def take_seat(self, peer: Peer, seat: int) -> Cause | None:
        holder = self.seats.setdefault(seat, peer)
        if holder is peer:
            return None
        text = f"rank {seat} was claimed twice, by {holder} and by {peer}; give each its own rank"
        return Cause("rendezvous", text, (seat,))

    def remove(self, peer: Peer) -> None:
        """As if it had never come."""
        del self.since[peer]
        if (seat := self.seat_of(peer)) is not None:
            del self.seats[seat]

    def leave(self, peer: Peer, how: str) -> Cause | None:
        seat = self.seat_of(peer)
        who = "a member" if seat is None else f"rank {seat}"
        text = f"{who} ({peer}) {how} while the group was forming; see its log, then join again"
        return Cause("lost", text, () if seat is None else (seat,))

    def expire(self, seconds: float) -> Cause | None:
        missing = self.missing()
        text = f"timed out after {seconds:g} s: {name_ranks(missing)} did not join; "
        return Cause("timeout", text + self._advice(), missing)

    def _advice(self) -> str:
        return "every rank in the list must make the same call"

    def status(self, now: float) -> dict[str, Any]:
        seat_of = {peer: seat for seat, peer in self.seats.items()}
        return {
            "name": self.name,
            "state": "forming",
            "cause": None,
            "world_size": len(self.expected()),
            "members": [
                {
                    "rank": seat_of.get(peer),
                    "host": peer.host,
                    "pid": peer.pid,
                    "left": None,
                    "waiting": [{"call": self.call, "seconds": now - since}],
                }
                for peer, since in self.since.items()
            ],
            "missing": self.missing(),
        }


class Named(Forming):
    def __init__(self, name: str, world_size: int) -> None:
        super().__init__(name, name)
        self.world_size = world_size
        #: What the joiners' launchers say of their job, each with the first to bring it.
        self._job: dict[str, tuple[str, Peer]] = {}

    def admit(
        self, peer: Peer, world_size: int, rank: int | None, job: Mapping[str, str]
    ) -> Cause | None:
        for name, value in job.items():
            known, first = self._job.setdefault(name, (value, peer))
            if known != value:
                text = (
                    f"two jobs, or two attempts of one, meet at this address: {printable(name)} is "
                    f"{known!r} for {first} but {value!r} for {peer}; give each job its own "
                    "MASTER_PORT, or end what is left of the old one"
                )
                return Cause("rendezvous", text, () if rank is None else (rank,))
        if world_size != self.world_size:
            first = next(iter(self.since))
            text = (
                f"world sizes differ: {first} said {self.world_size} "
                f"but {peer} said {world_size}; all must give the same"
            )
            return Cause("rendezvous", text, () if rank is None else (rank,))
        return None if rank is None else self.take_seat(peer, rank)

    def expected(self) -> Sequence[int]:
        return range(self.world_size)

    def missing(self) -> list[int]:
        # Those who asked for no rank get the lowest free ones, so the highest stay empty.
        return super().missing()[len(self.since) - len(self.seats) :]

    def members(self) -> list[Peer]:
        seated = set(self.seats.values())
        unseated = (peer for peer in self.since if peer not in seated)
        return [self.seats.get(rank) or next(unseated) for rank in self.expected()]

    def _advice(self) -> str:
        return "check that every rank was started, with this address and token, and how far it got"


class Subgroup(Forming):
    """Its seats, and so the ranks in its errors, are the parent's."""

    parent: Group
    call = "subgroup"

    def __init__(self, key: Hashable, parent: Group, ranks: list[int]) -> None:
        listed = ",".join(map(str, ranks[:8])) + (",..." if len(ranks) > 8 else "")
        super().__init__(key, _derived_name(parent, f"[{listed}]"))
        self.parent = parent
        self._ranks = ranks

    def admit(self, peer: Peer, rank: int, ranks: list[int]) -> Cause | None:
        if ranks != self._ranks:
            other = next(iter(self.seats))
            text = (
                f"rank {other} called subgroup({self._ranks}) but rank {rank} called "
                f"subgroup({ranks}); all must list the ranks in the same order"
            )
            return Cause("mismatch", text, sorted((other, rank)))
        return self.take_seat(peer, rank)

    def expected(self) -> Sequence[int]:
        return self._ranks

    def known_failure(self) -> Cause | None:
        if self.parent.cause or not self.parent.gone:
            return self.parent.cause
        gone = [rank for rank in self.missing() if rank in self.parent.gone]
        return self.parent.loss(gone) if gone else None


class Shrink(Forming):
    """Forms of those who asked, once all that are connected have, or at the first deadline."""

    parent: Group
    call = "shrink"

    def __init__(self, key: Hashable, parent: Group) -> None:
        super().__init__(key, _derived_name(parent, "'"))
        self.parent, self.lineage = parent, parent.terms.lineage
        #: The ranks that have not asked. One that asked and withdrew is not waited for again.
        self._unheard = set(range(len(parent.peers)))

    def admit(self, peer: Peer, rank: int) -> Cause | None:
        self._unheard.discard(rank)
        return self.take_seat(peer, rank)

    def complete(self) -> bool:
        return self.overdue or self._unheard <= self.parent.gone.keys()

    def expected(self) -> Sequence[int]:
        awaited = set() if self.overdue else self._unheard - self.parent.gone.keys()
        return sorted(awaited | self.seats.keys())

    def leave(self, peer: Peer, how: str) -> Cause | None:
        return None

    def expire(self, seconds: float) -> Cause | None:
        self.overdue = True
        return None


class Lobby(Forming):
    """Those who wait, each for itself, until a group of their lineage grows."""

    call = "join, for a grow()"

    def __init__(self, lineage: str) -> None:
        super().__init__(Lobby.key_of(lineage), lineage)

    @staticmethod
    def key_of(lineage: str) -> Hashable:
        return Lobby, lineage

    def expected(self) -> Sequence[int]:
        return range(len(self.since))

    def missing(self) -> list[int]:
        return []

    def complete(self) -> bool:
        return False

    def leave(self, peer: Peer, how: str) -> Cause | None:
        return None

    def explain_timeout(self, seconds: float, lineages: set[str]) -> Cause:
        text = f"timed out after {seconds:g} s waiting to be admitted: "
        if self.lineage in lineages:
            return Cause("timeout", text + "the group's members must call grow()")
        others = ", ".join(map(repr, sorted(lineages)[:8])) or "none"
        text += f"no group has the name {self.lineage!r} (the server has {others}); "
        return Cause("timeout", text + "give the group's name, or a world_size to form a new group")


class Growth(Forming):
    """All the ranks of a parent, and then the newcomers that are waiting once those have come."""

    parent: Group
    call = "grow"

    def __init__(
        self, parent: Group, number: int, count: int | None, lobbies: Mapping[Hashable, Forming]
    ) -> None:
        """`number` is that of the collective with which this `grow` began."""
        super().__init__((parent.id, number), parent.terms.lineage)
        self.parent, self.number = parent, number
        self._count = count
        self._lobbies = lobbies

    def expected(self) -> Sequence[int]:
        return range(len(self.parent.peers))

    def newcomers(self) -> list[Peer]:
        lobby = self._lobbies.get(Lobby.key_of(self.lineage))
        room = MAX_WORLD_SIZE - len(self.parent.peers)
        return list(lobby.since)[: min(self._count or room, room)] if lobby else []

    def complete(self) -> bool:
        return super().complete() and len(self.newcomers()) >= (self._count or 1)

    def members(self) -> list[Peer]:
        return super().members() + self.newcomers()

    def parent_ranks(self) -> Sequence[int | None] | None:
        return [*self.expected(), *[None] * len(self.newcomers())]

    def known_failure(self) -> Cause | None:
        parent = self.parent
        if parent.failed_growth and parent.failed_growth[0] == self.number:
            return parent.failed_growth[1]
        if parent.cause or parent.gone:
            return parent.cause or parent.loss(sorted(parent.gone))
        return NOBODY if super().complete() and not (self._count or self.newcomers()) else None

    def expire(self, seconds: float) -> Cause | None:
        if self.missing():
            return super().expire(seconds)
        text = (
            f"timed out after {seconds:g} s: {len(self.newcomers())} of {self._count} newcomers "
            f"came; each must call join() with the name {self.lineage!r} and no world_size"
        )
        return Cause("timeout", text + STILL_USABLE)

    def _advice(self) -> str:
        return "they began grow(), but are stuck or frozen"


def _derived_name(parent: Group, suffix: str) -> str:
    """Only a label, so the tail is enough when groups nest very deeply."""
    return ((parent.name or "unnamed") + suffix)[-400:]
