"""What must hold among calls that run together."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from stateless_pg._comm.plan.steps import Plan
from stateless_pg._core.tensors import check_storage, span

#: Bounds NumPy's search for a shared byte, which takes a few steps for any ordinary view.
_MOST_WORK = 100_000


class _Use(NamedTuple):
    start: int
    end: int
    writes: bool
    plan: Plan
    tensor: Tensor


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
    uses = []
    for plan in plans:
        for writes, given in ((False, plan.read), (True, plan.written)):
            for tensor in given:
                check_storage(tensor, f"a tensor of the grouped {plan.call}")  # it has been held
                start = tensor.data_ptr()
                uses.append(_Use(start, start + span(tensor), writes, plan, tensor))
    earlier: dict[bool, list[_Use]] = {False: [], True: []}
    for use in sorted((use for use in uses if use.end > use.start), key=lambda use: use.start):
        for writes in (True, False) if use.writes else (True,):
            earlier[writes] = [other for other in earlier[writes] if other.end > use.start]
            for other in earlier[writes]:
                if other.plan is not use.plan and _share(use.tensor, other.tensor):
                    raise ValueError(
                        f"a {other.plan.call} and a {use.plan.call} of one group use the same "
                        "memory, and one writes it; give each a tensor of its own, or make them "
                        "one after the other"
                    )
        earlier[use.writes].append(use)


def _share(first: Tensor, second: Tensor) -> bool:
    try:
        return np.shares_memory(_outline(first), _outline(second), max_work=_MOST_WORK)  # type: ignore[arg-type]
    except RuntimeError:  # NumPy's TooHardError
        return True


def _outline(tensor: Tensor) -> np.ndarray:
    """An array at the same addresses. It is never read, so they may be a GPU's."""
    steps = [(n, st) for n, st in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
    layout = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(size for size, _ in steps),
        "strides": tuple(stride * tensor.itemsize for _, stride in steps),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))
