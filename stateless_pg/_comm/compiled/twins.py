"""What Dynamo traces in place of the collectives: an op where one fits, or else the plain call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from stateless_pg._comm.compiled import dynamo, ops
from stateless_pg._core import tensors
from stateless_pg._core.reduce_op import NAMES

_SUM = ReduceOp.SUM
_REDUCE_OPS = (_SUM, ReduceOp.PRODUCT, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.AVG)  # as in NAMES


class Twins:
    """Each has the parameters of the communicator's method of its name, `self` among them."""

    def all_reduce(
        self,
        tensor: Any = None,
        out_tensor: Any = None,
        op: Any = _SUM,
        stream: Any = None,
        *,
        in_tensor: Any = None,
        async_op: bool = False,
    ) -> Any:
        source = tensor if in_tensor is None else in_tensor
        output, name = source if out_tensor is None else out_tensor, _name_of(op)
        if not isinstance(output, Tensor) and op is _SUM:
            output, name = source, _name_of(out_tensor)
        once = tensor is None or in_tensor is None
        if name and once and _fits(self, stream, async_op, output, source):
            ops.record(ops.all_reduce, self, output, source, name)
            return output
        given = tensor, out_tensor, op, stream
        return _plain_call("all_reduce", self, *given, in_tensor=in_tensor, async_op=async_op)

    def outplace_all_reduce(
        self: Any,
        in_tensor: Any,
        out_tensor: Any = None,
        op: Any = _SUM,
        stream: Any = None,
        *,
        async_op: bool = False,
    ) -> Any:
        if out_tensor is None:
            if not _is_plain(in_tensor, self):
                given = in_tensor, None, op, stream
                return _plain_call("outplace_all_reduce", self, *given, async_op=async_op)
            out_tensor = tensors.blank_like(in_tensor, in_tensor.dtype)
        return self.all_reduce(in_tensor, out_tensor, op, stream, async_op=async_op)

    def broadcast(
        self: Any, tensor: Any, src: Any, stream: Any = None, *, async_op: bool = False
    ) -> Any:
        if _is_int(src) and _is_plain(tensor, self):
            only_read = _is_expanded(tensor) and src == self.rank
            output = tensors.blank_like(tensor, tensor.dtype) if only_read else tensor
            if _fits(self, stream, async_op, output, tensor):
                return ops.record(ops.broadcast, self, output, tensor, src)
        return _plain_call("broadcast", self, tensor, src, stream, async_op=async_op)

    def all_gather(
        self, output_tensor: Any, input_tensor: Any, stream: Any = None, *, async_op: bool = False
    ) -> Any:
        pair = output_tensor, input_tensor
        if _fits(self, stream, async_op, *pair):
            return ops.record(ops.all_gather, self, *pair)
        return _plain_call("all_gather", self, *pair, stream, async_op=async_op)

    def reduce_scatter(
        self,
        output_tensor: Any,
        input_tensor: Any,
        op: Any = _SUM,
        stream: Any = None,
        *,
        async_op: bool = False,
    ) -> Any:
        pair, name = (output_tensor, input_tensor), _name_of(op)
        if name and _fits(self, stream, async_op, *pair):
            return ops.record(ops.reduce_scatter, self, *pair, name)
        return _plain_call("reduce_scatter", self, *pair, op, stream, async_op=async_op)

    def all_to_all(
        self,
        output_tensor: Any,
        input_tensor: Any,
        stream: Any = None,
        *,
        output_sizes: Any = None,
        input_sizes: Any = None,
        async_op: bool = False,
    ) -> Any:
        pair = output_tensor, input_tensor
        if _are_sizes(output_sizes, input_sizes) and _fits(self, stream, async_op, *pair):
            return ops.record(ops.all_to_all, self, *pair, output_sizes, input_sizes)
        sizes = {"output_sizes": output_sizes, "input_sizes": input_sizes}
        return _plain_call("all_to_all", self, *pair, stream, **sizes, async_op=async_op)

    def all_to_all_single(
        self,
        output_tensor: Any,
        input_tensor: Any,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        stream: Any = None,
        *,
        async_op: bool = False,
    ) -> Any:
        pair, sizes = (output_tensor, input_tensor), (output_split_sizes, input_split_sizes)
        if _are_sizes(*sizes) and _fits(self, stream, async_op, *pair):
            return ops.record(ops.all_to_all_single, self, *pair, *sizes)
        return _plain_call("all_to_all_single", self, *pair, *sizes, stream, async_op=async_op)


@dynamo.opaque
def _plain_call(name: str, comm: Any, *args: Any, **kwargs: Any) -> Any:
    return ops.methods[name](comm, *args, **kwargs)


def _fits(comm: Any, stream: object, async_op: bool, output: Any, source: Any) -> bool:
    """Whether an op can make the call. Dynamo guards all that this reads."""
    if stream is not None or async_op or comm._calls.batches:  # noqa: SLF001
        return False
    return _is_plain(source, comm) and _is_plain(output, comm) and not _is_expanded(output)


def _is_plain(tensor: Any, comm: Any) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.device == comm.device


def _is_expanded(tensor: Tensor) -> bool:
    # Not a generator, which torch 2.8 cannot trace in a backward pass.
    return any([tensor.stride(d) == 0 and tensor.size(d) > 1 for d in range(tensor.dim())])  # noqa: C419


def _are_sizes(*sides: Any) -> bool:
    for sizes in sides:
        if not (sizes is None or (isinstance(sizes, (list, tuple)) and all(map(_is_int, sizes)))):
            return False
    return True


def _is_int(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _name_of(op: object) -> str | None:
    if isinstance(op, str):
        return op
    for index, known in enumerate(_REDUCE_OPS):
        if op is known:
            return NAMES[index]
    return None
