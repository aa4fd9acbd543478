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
    """Each stands in for the communicator's method of its name, and `self` is the communicator."""

    def all_reduce(
        self,
        tensor: Any = None,
        out_tensor: Any = None,
        op: Any = _SUM,
        stream: Any = None,
        *,
        in_tensor: Any = None,
        **more: Any,
    ) -> Any:
        source = tensor if in_tensor is None else in_tensor
        output, name = source if out_tensor is None else out_tensor, _name_of(op)
        if not isinstance(output, Tensor) and op is _SUM:
            output, name = source, _name_of(out_tensor)
        twice = tensor is not None and in_tensor is not None
        if name is None or twice or not _fits(self, stream, more, output, source):
            given = tensor, out_tensor, op, stream
            return _outside_the_graph("all_reduce", self, *given, in_tensor=in_tensor, **more)
        ops.record(ops.all_reduce, self, output, source, name)
        return output

    def outplace_all_reduce(
        self: Any,
        in_tensor: Any,
        out_tensor: Any = None,
        op: Any = _SUM,
        stream: Any = None,
        **more: Any,
    ) -> Any:
        if out_tensor is None:
            if not _is_plain(in_tensor, self):
                given = in_tensor, None, op, stream
                return _outside_the_graph("outplace_all_reduce", self, *given, **more)
            out_tensor = tensors.blank_like(in_tensor, in_tensor.dtype)
        return self.all_reduce(in_tensor, out_tensor, op, stream, **more)

    def broadcast(self: Any, tensor: Any, src: Any, stream: Any = None, **more: Any) -> Any:
        if _is_int(src) and _is_plain(tensor, self):
            only_read = _is_expanded(tensor) and src == self.rank
            output = torch.empty_like(tensor) if only_read else tensor
            if _fits(self, stream, more, output, tensor):
                return ops.record(ops.broadcast, self, output, tensor, src)
        return _outside_the_graph("broadcast", self, tensor, src, stream, **more)

    def all_gather(
        self, output_tensor: Any, input_tensor: Any, stream: Any = None, **more: Any
    ) -> Any:
        pair = output_tensor, input_tensor
        if _fits(self, stream, more, *pair):
            return ops.record(ops.all_gather, self, *pair)
        return _outside_the_graph("all_gather", self, *pair, stream, **more)

    def reduce_scatter(
        self, output_tensor: Any, input_tensor: Any, op: Any = _SUM, stream: Any = None, **more: Any
    ) -> Any:
        pair, name = (output_tensor, input_tensor), _name_of(op)
        if name is not None and _fits(self, stream, more, *pair):
            return ops.record(ops.reduce_scatter, self, *pair, name)
        return _outside_the_graph("reduce_scatter", self, *pair, op, stream, **more)

    def all_to_all(
        self, output_tensor: Any, input_tensor: Any, stream: Any = None, **more: Any
    ) -> Any:
        pair, rest = (output_tensor, input_tensor), dict(more)
        sizes = rest.pop("output_sizes", None), rest.pop("input_sizes", None)
        if all(map(_are_sizes, sizes)) and _fits(self, stream, rest, *pair):
            return ops.record(ops.all_to_all, self, *pair, *sizes)
        return _outside_the_graph("all_to_all", self, *pair, stream, **more)

    def all_to_all_single(
        self,
        output_tensor: Any,
        input_tensor: Any,
        output_split_sizes: Any = None,
        input_split_sizes: Any = None,
        stream: Any = None,
        **more: Any,
    ) -> Any:
        pair, sizes = (output_tensor, input_tensor), (output_split_sizes, input_split_sizes)
        if all(map(_are_sizes, sizes)) and _fits(self, stream, more, *pair):
            return ops.record(ops.all_to_all_single, self, *pair, *sizes)
        return _outside_the_graph("all_to_all_single", self, *pair, *sizes, stream, **more)


@dynamo.opaque
def _outside_the_graph(name: str, comm: Any, *args: Any, **kwargs: Any) -> Any:
    return ops.methods[name](comm, *args, **kwargs)


def _fits(comm: Any, stream: object, more: dict[str, Any], output: Any, source: Any) -> bool:
    """Whether an op can make the call. Dynamo guards all that this reads."""
    if stream is not None or more not in ({}, {"async_op": False}) or comm._calls.batches:
        return False
    return _is_plain(source, comm) and _is_plain(output, comm) and not _is_expanded(output)


def _is_plain(tensor: Any, comm: Any) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.device == comm.device


def _is_expanded(tensor: Tensor) -> bool:
    # Not a generator, which torch 2.8 cannot trace in a backward pass.
    return any([tensor.stride(d) == 0 and tensor.size(d) > 1 for d in range(tensor.dim())])  # noqa: C419


def _are_sizes(sizes: object) -> bool:
    return sizes is None or (isinstance(sizes, (list, tuple)) and all(map(_is_int, sizes)))


def _is_int(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _name_of(op: object) -> str | None:
    if isinstance(op, str):
        return op
    for index, known in enumerate(_REDUCE_OPS):
        if op is known:
            return NAMES[index]
    return None
