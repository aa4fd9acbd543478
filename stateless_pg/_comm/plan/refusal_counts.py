"""Keeps calls from pairing across a refusal that only some ranks met.

A rank that catches a refusal and goes on is one call ahead of peers that made that call. So the
next call on each lane carries the rank's count of refusals, among all else that the ranks compare.
"""

from __future__ import annotations

from stateless_pg._comm.plan.steps import COLLECTIVES, Plan
from stateless_pg._core.text import dtype_name

#: A label holds 31 characters.
_LARGEST_SHOWN = 10_000


class Refusals:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self.collectives = 0
        #: Not by peer, so that ranks which all refuse a send to their neighbour stay in step.
        self.transfers = 0
        #: The lanes whose next call must carry the count. fast_path.py leaves those to the planner.
        self.untold: set[int] = set()

    def note(self, transfer: bool) -> None:
        if transfer:
            self.transfers += 1
            self.untold.update(range(2 * self._world_size))
        else:
            self.collectives += 1
            self.untold.add(COLLECTIVES)

    def take(self) -> int:
        """The count that the next collective must carry, if it must."""
        owed = COLLECTIVES in self.untold
        self.untold.discard(COLLECTIVES)
        return self.collectives * owed

    def stamp(self, plan: Plan) -> None:
        if plan.lane not in self.untold:
            return
        if plan.lane == COLLECTIVES:
            plan.refusals, plan.composite = self.take(), True
            return
        self.untold.discard(plan.lane)
        step = plan.steps[0]
        label = f"{dtype_name(step.wire_type.carrier)}, refused={self.transfers % _LARGEST_SHOWN}"
        plan.steps[0] = step._replace(wire_type=step.wire_type._replace(label=label.encode()))
