"""What must hold among calls that run together."""

from __future__ import annotations

from collections.abc import Sequence

from stateless_pg._comm.plan.footprint import Use, uses_of
from stateless_pg._comm.plan.steps import Plan


def check_messages_to_self(plans: Sequence[Plan], rank: int) -> None:
    own = [p.steps[0] for p in plans if p.call in ("send", "recv") and p.steps[0].peer == rank]
    if own:
        sent = [(step.numel, step.wire_type) for step in own if step.name == "send"]
        if sent != [(step.numel, step.wire_type) for step in own if step.name == "recv"]:
            raise ValueError(
                "a send to this rank itself needs a recv of the same size and dtype in its group"
            )


def check_memory(plans: Sequence[Plan]) -> None:
    """They run in no order, so none may touch what another writes."""
    for plan in plans:
        plan.check_storage()
    earlier: dict[bool, list[Use]] = {False: [], True: []}
    for use in sorted(uses_of(plans), key=lambda use: use.start):
        for writes in (True, False) if use.writes else (True,):
            earlier[writes] = [other for other in earlier[writes] if other.end > use.start]
            for other in earlier[writes]:
                if other.plan is not use.plan and use.shares_a_byte(other):
                    raise ValueError(
                        f"a {other.plan.call} and a {use.plan.call} of one group use the same "
                        "memory, and one writes it; give each a tensor of its own, or make them "
                        "one after the other"
                    )
        earlier[use.writes].append(use)
