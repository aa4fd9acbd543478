"""Sees to it that the members who remain remember everything that a restart would need.

Each member keeps what it wrote until that has been read. So when one leaves, its unread messages
pass to their receivers, and it stays connected until they have. The lowest ranks are *witnesses*,
which keep up with `group.store` and know who has left. Everybody is told of a death.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

from stateless_pg._group.protocol.messages import IN_GOOD_ORDER, Departure
from stateless_pg._group.server.coordinator.queues import Queues
from stateless_pg._group.server.coordinator.state import Effects, Peer
from stateless_pg._group.server.coordinator.user_store import UserStore

_WITNESSES = 2
_DEPARTURES_AT_ONCE = 128


class Backups:
    def __init__(
        self,
        peers: Sequence[Peer],
        gone: Mapping[int, str],
        out: Effects,
        queues: Queues,
        store: UserStore,
        being_read: Callable[[], set[int]],
    ) -> None:
        """`being_read` gives the writers of a collective that some rank has yet to read."""
        self._peers, self._gone, self._out = peers, gone, out
        self._queues, self._store, self._being_read = queues, store, being_read
        #: Those that a restarted server need not wait for, and how many each witness knows of.
        self._departures: list[Departure] = []
        self._witnesses = dict.fromkeys(range(min(_WITNESSES, len(peers))), 0)
        #: The ranks that wait to be released, each with the version that the store then had.
        self._lingering: dict[int, tuple[Departure, int]] = {}
        #: For each rank that has left, the receivers that have yet to copy its messages.
        self._heirs: dict[int, set[int]] = {}
        #: The version of each remaining rank's copy of the store, and who was told to update it.
        self._copies: dict[int, int] = {}
        self._prompted: set[int] = set()
        #: The version that each rank, and that every rank, is entitled to see from now on.
        self._owed: dict[int, int] = {}
        self._owed_to_all = 0

    def leave(self, departure: Departure, lingers: bool) -> None:
        rank = departure.rank
        self._copies.pop(rank, None)
        if self._witnesses.pop(rank, None) is not None:
            remaining = (r for r in range(len(self._peers)) if r not in self._gone)
            firsts = itertools.islice(remaining, _WITNESSES)
            self._witnesses = {r: self._witnesses.get(r, 0) for r in firsts}
        if departure.how not in IN_GOOD_ORDER:
            # First, as the errors that follow count on a rank's knowing the deaths in order.
            self._tell_all(["departed", [list(departure)]])
        if lingers:
            self._lingering[rank] = departure, self._store.version
        else:
            self._departures.append(departure)
        heirs = self._queues.receivers_from(rank) - self._gone.keys()
        self._heirs[rank] = heirs
        for heir in heirs:
            self._out.tell(self._peers[heir], "inherit", rank)

    def note_inherited(self, heir: int, src: int) -> None:
        self._heirs.get(src, set()).discard(heir)

    def note_copy(self, rank: int, version: int) -> None:
        self._copies[rank], self._owed[rank] = version, self._store.version
        if version == self._store.version:
            self._prompted.discard(rank)

    def note_message(self, src: int, dst: int) -> None:
        """A rank that hears from another may count on what that one had put in the store."""
        if (version := self._owed.get(src, 0)) > max(self._owed.get(dst, 0), self._owed_to_all):
            self._owed[dst] = version
            self._out.tell(self._peers[dst], "stored", version)

    def note_collective(self) -> None:
        if self._store.version > self._owed_to_all:
            self._owed_to_all = self._store.version
            self._tell_all(["stored", self._owed_to_all])

    def stop_waiting_for(self, rank: int) -> None:
        """It has hung up."""
        if rank in self._lingering:
            self._departures.append(self._lingering.pop(rank)[0])

    def review(self) -> None:
        """After anything that may have changed what the members need to remember."""
        released = [rank for rank in self._lingering if not self._is_needed(rank)]
        for rank in released:
            self.stop_waiting_for(rank)
        for rank, told in self._witnesses.items():
            for start in range(told, len(self._departures), _DEPARTURES_AT_ONCE):
                news = self._departures[start : start + _DEPARTURES_AT_ONCE]
                self._out.tell(self._peers[rank], "departed", [list(each) for each in news])
            self._witnesses[rank] = len(self._departures)
            if self._copies.get(rank, 0) < self._store.version and rank not in self._prompted:
                self._prompted.add(rank)
                self._out.tell(self._peers[rank], "behind")
        for rank in released:
            self._out.tell(self._peers[rank], "released")

    def _is_needed(self, rank: int) -> bool:
        if not self._witnesses:
            return False
        return (
            any(self._queues.holds(rank, heir) for heir in self._heirs[rank])
            or rank in self._being_read()
            or max(self._copies.values(), default=0) < self._lingering[rank][1]
        )

    def _tell_all(self, message: list[object]) -> None:
        peers = enumerate(self._peers)
        self._out.messages += [(peer, message) for rank, peer in peers if rank not in self._gone]
