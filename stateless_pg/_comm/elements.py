"""How each dtype and reduction is expressed in the twelve types and five operations of NCCL."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from stateless_pg._group.reductions import NAMES, Op, op_name
from stateless_pg._nccl.abi import DataType, RedOp

Natives = Mapping[torch.dtype, int]

FP8: Natives = {
    torch.float8_e4m3fn: DataType.Float8e4m3.value,
    torch.float8_e5m2: DataType.Float8e5m2.value,
}
WITHOUT_FP8: Natives = {
    torch.int8: DataType.Int8.value,
    torch.uint8: DataType.Uint8.value,
    torch.int32: DataType.Int32.value,
    torch.uint32: DataType.Uint32.value,
    torch.int64: DataType.Int64.value,
    torch.uint64: DataType.Uint64.value,
    torch.float16: DataType.Float16.value,
    torch.float32: DataType.Float32.value,
    torch.float64: DataType.Float64.value,
    torch.bfloat16: DataType.Bfloat16.value,
}
ALL: Natives = {**WITHOUT_FP8, **FP8}

_REAL_PART = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
_WIDER = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
    torch.float8_e4m3fnuz: torch.float32,
    torch.float8_e5m2fnuz: torch.float32,
    torch.float8_e8m0fnu: torch.float32,
}


class Element(NamedTuple):
    """How a dtype travels: converted to `carrier`, each value as `scale` of NCCL's `datatype`."""

    carrier: torch.dtype
    datatype: int
    scale: int = 1
    op: int = 0
    #: The true dtype's name, where `datatype` does not tell it.
    label: bytes | None = None


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def reduction(op: Op) -> RedOp:
    return RedOp(NAMES.index(op_name(op)))


def for_moving(dtype: torch.dtype, natives: Natives) -> Element:
    if dtype in natives:
        return Element(dtype, natives[dtype])
    return Element(dtype, DataType.Uint8.value, dtype.itemsize, label=name_of(dtype).encode())


def for_reducing(dtype: torch.dtype, op: RedOp, natives: Natives) -> Element:
    if dtype in natives:
        return Element(dtype, natives[dtype], 1, op.value)
    label = name_of(dtype).encode()
    if dtype is torch.bool and op is not RedOp.Avg:
        as_bytes = RedOp.Max if op in (RedOp.Sum, RedOp.Max) else RedOp.Min
        return Element(dtype, DataType.Uint8.value, 1, as_bytes.value, label)
    if dtype in _REAL_PART and op in (RedOp.Sum, RedOp.Avg):
        return Element(dtype, natives[_REAL_PART[dtype]], 2, op.value, label)
    if dtype in _WIDER:
        return Element(_WIDER[dtype], natives[_WIDER[dtype]], 1, op.value, label)
    raise TypeError(
        f"{op.name.lower()} has no meaning for {dtype}; convert the tensor, or move it with "
        "all_gather"
    )
