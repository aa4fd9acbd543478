"""What the client and the plug-in's workers agree on."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from stateless_pg._core.deadline import Deadline
from stateless_pg._group import StatelessProcessGroup, join_running_server

#: The reason with which the workers abort a client's group when another has connected.
REPLACED = "another client has connected to the server"


@dataclass
class Invitation:
    """The `init_info`. The trainer's ranks come first in the group, and rank 0 has its server."""

    address: str
    token: str = field(repr=False)
    #: Names the connection, so that a replaced client's late request is not taken for another's.
    link: str
    world_size: int
    rank_offset: int
    #: "cuda" for NCCL on each worker's GPU, or "cpu".
    device: str
    #: In seconds. JSON has no infinity, so that is None.
    timeout: float | None

    @property
    def seconds(self) -> float:
        return math.inf if self.timeout is None else self.timeout

    def join(self, rank: int) -> StatelessProcessGroup:
        """The server started before this was written, so nobody waits for one that has gone."""
        where, place = (self.address, self.token.encode()), ("weights", self.world_size, rank)
        return join_running_server(where, place, Deadline(self.seconds), self.seconds, hosts=[0])


@dataclass
class Summons:
    """The `update_info`. Names and shapes travel with the weights."""

    link: str
