"""The host library's arithmetic, on tensors of bytes."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from torch import Tensor

from stateless_pg._nccl.library import Binding


class Arithmetic:
    """`count` is in elements of `datatype`. docs/host-library.md describes each function."""

    def __init__(self, binding: Binding) -> None:
        self._bind = binding.bind

    def reduce(
        self, result: Tensor, inputs: Sequence[Tensor], count: int, datatype: int, op: int
    ) -> None:
        addresses = (ctypes.c_void_p * len(inputs))(*(each.data_ptr() for each in inputs))
        self._call("statelessReduce", result, addresses, len(inputs), count, datatype, op)

    def widen(self, result: Tensor, given: Tensor, count: int, datatype: int, divisor: int) -> None:
        self._call("statelessWiden", result, given.data_ptr(), count, datatype, divisor)

    def narrow(self, result: Tensor, given: Tensor, count: int, datatype: int) -> None:
        self._call("statelessNarrow", result, given.data_ptr(), count, datatype)

    def _call(self, name: str, result: Tensor, *arguments: object) -> None:
        if code := self._bind(name)(result.data_ptr(), *arguments):
            raise RuntimeError(f"{name} returned {code}")
