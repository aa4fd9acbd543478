"""The ways in which callers name a reduction."""

from __future__ import annotations

from typing import cast

from torch.distributed import ReduceOp

Op = ReduceOp | ReduceOp.RedOpType | str

#: In NCCL's order.
NAMES = ("sum", "prod", "max", "min", "avg")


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
