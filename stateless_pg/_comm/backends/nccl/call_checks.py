"""`check=True` on NCCL, which compares nothing by itself: each call is described to the peers."""

from __future__ import annotations

from collections.abc import Sequence

from stateless_pg._comm.plan import dtypes
from stateless_pg._comm.plan.steps import Plan, Step
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group import GroupBootstrap


class CallChecks:
    """It has a group to itself, so that descriptions never mix with the caller's objects."""

    def __init__(self, own: GroupBootstrap) -> None:
        self._own, self._member = own, own.member  # the first keeps the group open

    def compare(self, plans: Sequence[Plan], deadline: Deadline) -> None:
        member = self._member
        paired = [plan for plan in plans if plan.uneven or plan.call in ("send", "recv")]
        steps = [step for plan in paired for step in plan.steps]
        # Sends first, as they do not wait: two ranks may each receive from the other in one group.
        for step in steps:
            if step.name == "send":
                member.send([_describe(step).encode()], step.peer, deadline)
        for plan in plans:
            if plan.call not in ("send", "recv"):
                member.collective(plan.describe(), deadline, {})
        for step in steps:
            if step.name == "recv":
                sent = member.receive("recv", step.peer, deadline, bytes).decode(errors="replace")
                if sent != _describe(step):
                    text = (
                        f"rank {step.peer} called send({sent}) but rank {member.rank} called "
                        f"recv({_describe(step)})"
                    )
                    raise Failure(Cause("mismatch", text, sorted({step.peer, member.rank})))

    def close(self, failure: Cause | None) -> None:
        if failure and failure.kind != "closed":
            self._member.lifeline.fail(failure, patience=0)
        self._member.close(block=False, how="destroyed its communicator")


def _describe(step: Step) -> str:
    return f"count={step.numel}, dtype={dtypes.describe(step.wire_type)}"
