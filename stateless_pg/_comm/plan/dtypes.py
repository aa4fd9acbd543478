"""How each dtype and reduction is expressed in the twelve types and five operations of NCCL."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from stateless_pg._core.reduce_op import NAMES, WIDEST_INTEGERS, Op, meaningless, op_name
from stateless_pg._core.text import dtype_name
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
#: NCCL's mean of integers divides a sum that has wrapped.
_WIDER_FOR_MEANS = {
    torch.int8: torch.int32,
    torch.uint8: torch.int32,
    torch.int32: torch.int64,
    torch.uint32: torch.int64,
}


class WireType(NamedTuple):
    """How a dtype travels: converted to `carrier`, each value as `scale` of NCCL's `datatype`."""

    carrier: torch.dtype
    datatype: int
    scale: int = 1
    op: int = 0
    #: The true dtype's name, where `datatype` does not tell it.
    label: bytes | None = None


def describe(wire_type: WireType) -> str:
    return wire_type.label.decode() if wire_type.label else dtype_name(wire_type.carrier)


def reduction(op: Op) -> RedOp:
    return RedOp(NAMES.index(op_name(op)))


def for_moving(dtype: torch.dtype, natives: Natives) -> WireType:
    if dtype in natives:
        return WireType(dtype, natives[dtype])
    return WireType(dtype, DataType.Uint8.value, dtype.itemsize, label=dtype_name(dtype).encode())


def for_reducing(dtype: torch.dtype, op: RedOp, natives: Natives) -> WireType:
    label = dtype_name(dtype).encode()
    if op is RedOp.Avg and dtype in _WIDER_FOR_MEANS:
        return WireType(
            _WIDER_FOR_MEANS[dtype], natives[_WIDER_FOR_MEANS[dtype]], 1, op.value, label
        )
    if op is RedOp.Avg and dtype in WIDEST_INTEGERS:  # the planner splits them into `halves`
        return WireType(
            torch.int64, natives[torch.int64], 1, RedOp.Sum.value, b"halves of " + label
        )
    if dtype in natives:
        return WireType(dtype, natives[dtype], 1, op.value)
    if dtype is torch.bool and op is not RedOp.Avg:
        as_bytes = RedOp.Max if op in (RedOp.Sum, RedOp.Max) else RedOp.Min
        return WireType(dtype, DataType.Uint8.value, 1, as_bytes.value, label)
    if dtype in _REAL_PART and op in (RedOp.Sum, RedOp.Avg):
        return WireType(dtype, natives[_REAL_PART[dtype]], 2, op.value, label)
    if dtype in _WIDER:
        return WireType(_WIDER[dtype], natives[_WIDER[dtype]], 1, op.value, label)
    raise meaningless(op.name.lower(), dtype)
