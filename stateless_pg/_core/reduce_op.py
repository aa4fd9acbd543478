"""How reductions are named, and the arithmetic that the group and the communicator share."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor
from torch.distributed import ReduceOp

Op = ReduceOp | ReduceOp.RedOpType | str

#: In NCCL's order.
NAMES = ("sum", "prod", "max", "min", "avg")
#: No type is wide enough for their sums, so they are averaged by `halves`.
WIDEST_INTEGERS = (torch.int64, torch.uint64)

_LOW_HALF = 0xFFFFFFFF


def op_name(op: Op) -> str:
    if isinstance(op, str):
        given = op
    elif isinstance(op, ReduceOp):  # true both of ReduceOp.SUM and of ReduceOp(ReduceOp.SUM)
        given = cast(ReduceOp.RedOpType, getattr(op, "op", op)).name
    else:
        raise TypeError(f"op must be a torch.distributed.ReduceOp or its name, not {op!r}")
    name = "prod" if given.lower() == "product" else given.lower()
    if name not in NAMES:
        raise ValueError(f"op must be sum, prod, max, min or avg, not {given!r}")
    return name


def meaningless(op: str, dtype: torch.dtype) -> TypeError:
    return TypeError(
        f"{op} has no meaning for {dtype}; convert the tensor, or move it with all_gather"
    )


def halves(values: Tensor) -> Tensor:
    """The high and low 32 bits of each 64-bit integer, along a new last dimension."""
    bits = values.view(torch.int64)
    high = bits >> 32 if values.dtype.is_signed else (bits >> 32) & _LOW_HALF
    return torch.stack([high, bits & _LOW_HALF], dim=-1)


def mean_of_halves(sums: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """The exact mean, toward zero, of `count` tensors whose `halves` add up to `sums`."""
    high, low = sums.unbind(-1)
    high = high + (low >> 32)
    low = ((high % count) << 32) + (low & _LOW_HALF)
    floor = ((high // count) << 32) + low // count
    return (floor + ((high < 0) & (low % count != 0))).view(dtype)
