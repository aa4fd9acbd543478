"""A tensor operation, checked and broken down into what a backend can do."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stateless_pg._comm import tensors
from stateless_pg._comm.elements import Element

_LONGEST_DESCRIPTION = 255

StepName = Literal[
    "all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "send", "recv", "compare"
]


class Step(NamedTuple):
    """One NCCL call, on plain tensors. A tensor that this rank does not use is None.

    `compare` moves nothing. It is a collective whose element's label describes the call to come.
    """

    name: StepName
    source: Tensor | None
    target: Tensor | None
    #: For all_gather and reduce_scatter, one rank's share, as NCCL counts.
    numel: int
    element: Element
    #: The root, or the other end.
    peer: int = 0


class Plan:
    __slots__ = ("after", "call", "composite", "details", "steps", "tensors")

    def __init__(self, call: str) -> None:
        self.call = call
        self.steps: list[Step] = []
        #: What puts results where the caller wants them, once the steps are done.
        self.after: list[Callable[[], None]] = []
        #: The caller's tensors.
        self.tensors: list[Tensor] = []
        #: All that the ranks must agree on, for a collective.
        self.details: dict[str, object] = {}
        #: Set for a collective whose steps alone would not show up a disagreement.
        self.composite = False

    def describe(self) -> str:
        details = ", ".join(f"{key}={value}" for key, value in self.details.items())
        return f"{self.call}({details.replace('torch.', '')})"

    def comparison(self) -> Step:
        description = self.describe().encode()
        if len(description) > _LONGEST_DESCRIPTION:
            digest = hashlib.blake2b(description, digest_size=8).hexdigest().encode()
            description = description[:200] + b"... #" + digest
        return Step("compare", None, None, 0, Element(torch.uint8, 0, label=description))

    def source(self, tensor: Tensor, carrier: torch.dtype) -> Tensor:
        """`tensor`'s values as a plain tensor."""
        self.tensors.append(tensor)
        if tensor.dtype is carrier and tensors.is_plain(tensor):
            return tensor
        staged = tensors.blank_like(tensor, carrier)
        tensors.copy(staged, tensor)
        return staged

    def target(self, tensor: Tensor, carrier: torch.dtype) -> Tensor:
        """A plain tensor whose values end up in `tensor`."""
        self.tensors.append(tensor)
        if tensor.dtype is carrier and tensors.is_plain(tensor):
            return tensor
        staged = tensors.blank_like(tensor, carrier)
        self.after.append(partial(tensors.copy, tensor, staged))
        return staged
