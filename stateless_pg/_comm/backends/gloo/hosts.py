"""Which ranks share memory. Here a host is one kernel, network namespace and user."""

from __future__ import annotations

from collections.abc import Sequence


class Hosts:
    """As `rank` sees them. A host's lowest rank is its leader, and speaks for it to the others."""

    def __init__(self, rank: int, places: Sequence[str]) -> None:
        by_place: dict[str, list[int]] = {}
        for each, place in enumerate(places):
            by_place.setdefault(place, []).append(each)
        self.rank, self.world_size = rank, len(places)
        #: Each host's ranks, in the order of their leaders.
        self.members = list(by_place.values())
        self.own = by_place[places[rank]]
        self.index = self.members.index(self.own)
        self.leader = self.own[0]
        self.leads = rank == self.leader
        self.leaders = [ranks[0] for ranks in self.members]
        self.other_leaders = [each for each in self.leaders if each != self.leader]
        self.leader_of = [by_place[place][0] for place in places]
        #: Whether every host has one unbroken run of the ranks.
        self.in_order = self.leader_of == sorted(self.leader_of)

    @property
    def are_mixed(self) -> bool:
        """Whether some ranks share a host, and some do not."""
        return 1 < len(self.members) < self.world_size
