"""A tensor operation, checked and broken down into what a backend can do."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stateless_pg._comm.plan import dtypes
from stateless_pg._comm.plan.dtypes import WireType
from stateless_pg._core import tensors
from stateless_pg._core.failure import after_refusals
from stateless_pg._core.text import dtype_name
from stateless_pg._group import COLLECTIVES as COLLECTIVES
from stateless_pg._nccl.abi import RedOp

_LONGEST_DESCRIPTION = 255
_DTYPE_NAMES = {code: dtype_name(dtype) for dtype, code in dtypes.ALL.items()}

StepName = Literal[
    "all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "send", "recv", "compare"
]
#: All of a step that the ranks must agree on: its name, count, datatype, op, peer and label.
Facts = tuple[str, int, int, int, int, bytes | None]


def lane_of(call: str, peer: int) -> int:
    """Calls pair up in order within a lane. csrc/python/calls.h numbers them alike."""
    return 2 * peer + (call == "recv") if call in ("send", "recv") else COLLECTIVES


class Step(NamedTuple):
    """One NCCL call, on plain tensors. A tensor that this rank does not use is None.

    `compare` moves nothing. It is a collective whose element's label describes the call to come.
    """

    name: StepName
    source: Tensor | None
    target: Tensor | None
    #: For all_gather and reduce_scatter, one rank's share, as NCCL counts.
    numel: int
    wire_type: WireType
    #: The root, or the other end.
    peer: int = 0

    @property
    def nbytes(self) -> int:
        return self.numel * self.wire_type.carrier.itemsize

    @property
    def facts(self) -> Facts:
        _, datatype, scale, op, label = self.wire_type
        return self.name, self.numel * scale, datatype, op, self.peer, label


def describe(facts: Facts) -> str:
    """In the host library's words."""
    name, count, datatype, op, peer, label = facts
    if name == "compare":
        return (label or b"").decode()
    dtype = f"{label.decode()} as " if label else ""
    text = f"{name}(count={count}, dtype={dtype}{_DTYPE_NAMES[datatype]}"
    if "reduce" in name:
        text += f", op={RedOp(op).name.lower()}"
    if name in ("broadcast", "reduce"):
        text += f", root={peer}"
    if name in ("send", "recv"):
        text += f", peer={peer}"
    return text + ")"


class Plan:
    __slots__ = (
        *("after", "before", "call", "composite", "details", "read", "refusals", "result"),
        *("steps", "uneven", "written"),
    )

    def __init__(self, call: str) -> None:
        self.call = call
        self.steps: list[Step] = []
        #: What fills the steps' sources, once earlier calls have written the caller's tensors.
        self.before: list[Callable[[], None]] = []
        #: What puts results where the caller wants them, once the steps are done.
        self.after: list[Callable[[], None]] = []
        #: The caller's tensors.
        self.read: list[Tensor] = []
        self.written: list[Tensor] = []
        #: All that the ranks must agree on, for a collective.
        self.details: dict[str, object] = {}
        #: Set for a collective whose steps alone would not show up a disagreement.
        self.composite = False
        #: How many refusals this call must show that it comes after.
        self.refusals = 0
        #: Set if only the two ends of each of its transfers know the size.
        self.uneven = False
        #: What the call returns.
        self.result: Tensor | None = None

    @property
    def lane(self) -> int:
        return lane_of(self.call, self.steps[0].peer) if self.steps else COLLECTIVES

    def describe(self) -> str:
        details = ", ".join(f"{key}={value}" for key, value in self.details.items())
        text = f"{self.call}({details.replace('torch.', '')})"
        text = after_refusals(text, self.refusals) if self.refusals else text
        if len(text) <= _LONGEST_DESCRIPTION:
            return text
        return f"{text[:200]}... #{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"

    def comparison(self) -> Step:
        description = self.describe().encode()
        return Step("compare", None, None, 0, WireType(torch.uint8, 0, label=description))

    def source(self, tensor: Tensor, carrier: torch.dtype) -> Tensor:
        """`tensor`'s values as a plain tensor."""
        self.read.append(tensor)
        if tensor.dtype is carrier and tensors.is_plain(tensor):
            return tensor
        staged = tensors.blank_like(tensor, carrier)
        self.before.append(partial(tensors.copy, staged, tensor))
        return staged

    def target(self, tensor: Tensor, carrier: torch.dtype) -> Tensor:
        """A plain tensor whose values end up in `tensor`."""
        self.written.append(tensor)
        if tensor.dtype is carrier and tensors.is_plain(tensor):
            return tensor
        staged = tensors.blank_like(tensor, carrier)
        self.after.append(partial(tensors.copy, tensor, staged))
        return staged

    def stage(self) -> None:
        for fill in self.before:
            fill()

    def unstage(self) -> None:
        for finish in self.after:
            finish()

    def tensors(self) -> list[Tensor]:
        """The caller's, and those that stand in for them."""
        ends = [end for step in self.steps for end in (step.source, step.target)]
        return [*self.read, *self.written, *(end for end in ends if end is not None)]

    def pin(self) -> None:
        """For a plan that runs later: the caller may point its tensors at other memory by then."""
        self.steps = [
            step._replace(source=_alias(step.source), target=_alias(step.target))
            for step in self.steps
        ]

    def check_storage(self) -> None:
        """For a plan that has been held."""
        for tensor in (*self.read, *self.written):
            tensors.check_storage(tensor, f"a tensor of the held {self.call}")


def phases_of(plans: Sequence[Plan]) -> list[list[Step]]:
    """Their steps, for a backend that compares the ranks' steps before it moves any data."""
    if len(plans) > 1:
        steps: list[Step] = []
        for plan in plans:
            steps += [plan.comparison(), *plan.steps] if plan.composite else plan.steps
        return [steps]
    plan = plans[0]
    if not plan.composite:
        return [plan.steps]
    # Apart, so that a mismatch writes nothing.
    return [[plan.comparison()], plan.steps] if plan.steps else [[plan.comparison()]]


def _alias(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()
