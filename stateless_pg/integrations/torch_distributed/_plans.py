"""Each of torch's collectives, as calls of a communicator. Nothing here sends anything."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from stateless_pg._comm import PyNcclCommunicator as Comm
from stateless_pg._core import tensors
from stateless_pg.integrations.torch_distributed import _sparse

Op = ReduceOp.RedOpType
Call = Callable[..., Any]

#: The communicator's reductions. It knows the names sooner than torch's objects.
OPS = {
    ReduceOp.SUM: "sum",
    ReduceOp.PRODUCT: "prod",
    ReduceOp.MAX: "max",
    ReduceOp.MIN: "min",
    ReduceOp.AVG: "avg",
}
_BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


class Plan(NamedTuple):
    #: Each takes `async_op`, unless the plan is `blocking`.
    calls: list[Call]
    #: What they write in the end, which is also the value of the call's future.
    outputs: Sequence[Tensor]
    #: Copies from buffers of the plan's own into the outputs, once the calls have ended.
    after: Sequence[Callable[[], None]] = ()
    blocking: bool = False


def together(plan: Callable[..., Plan], comm: Comm, *columns: Sequence[Any], **same: Any) -> Plan:
    """A coalesced call: `plan` for each row of `columns`."""
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"the lists of a coalesced call have lengths {list(map(len, columns))}")
    plans = [plan(comm, *row, **same) for row in zip(*columns, strict=True)]
    return Plan(
        [call for each in plans for call in each.calls],
        [output for each in plans for output in each.outputs],
        [copy for each in plans for copy in each.after],
        any(each.blocking for each in plans),
    )


def broadcast(comm: Comm, tensor: Tensor, root: int) -> Plan:
    return Plan([functools.partial(comm.broadcast, tensor, root)], [tensor])


def all_reduce(comm: Comm, tensor: Tensor, op: Op) -> Plan:
    if tensor.is_sparse:
        if op != ReduceOp.SUM:
            refuse(f"ReduceOp.{op.name} of sparse tensors; use ReduceOp.SUM")
        return Plan([functools.partial(_sparse.all_reduce, comm, tensor)], [tensor], blocking=True)
    if op in _BITWISE:
        return _bitwise(comm, tensor, op, keep=True)
    return Plan([functools.partial(comm.all_reduce, tensor, None, _name(op))], [tensor])


def reduce(comm: Comm, tensor: Tensor, root: int, op: Op) -> Plan:
    if op in _BITWISE:
        return _bitwise(comm, tensor, op, keep=root == comm.rank)
    return Plan([functools.partial(comm.reduce, tensor, tensor, root, _name(op))], [tensor])


def all_gather_single(comm: Comm, output: Tensor, source: Tensor) -> Plan:
    return Plan([functools.partial(comm.all_gather, output, source)], [output])


def reduce_scatter_single(comm: Comm, output: Tensor, source: Tensor, op: Op) -> Plan:
    return Plan([functools.partial(comm.reduce_scatter, output, source, _name(op))], [output])


def all_to_all_single(
    comm: Comm, output: Tensor, source: Tensor, received: Sequence[int], sent: Sequence[int]
) -> Plan:
    """torch lets one rank list equal shares that another leaves out, so all list them."""
    received = received or _equal_rows(comm, output, "output")
    sent = sent or _equal_rows(comm, source, "input")
    call = functools.partial(
        comm.all_to_all, output, source, output_sizes=received, input_sizes=sent
    )
    return Plan([call], [output])


def all_gather(comm: Comm, outputs: Sequence[Tensor], source: Tensor) -> Plan:
    whole, sizes, after = _landing(comm, outputs, source)
    if len(set(sizes)) == 1:
        return Plan([functools.partial(comm.all_gather, whole, source)], outputs, after)
    call = functools.partial(comm.all_gatherv, whole, source.reshape(-1), sizes)
    return Plan([call], outputs, after)


def all_gather_coalesced(
    comm: Comm, rows: Sequence[Sequence[Tensor]], sources: Sequence[Tensor]
) -> Plan:
    """`rows` has a list for each rank, and in it a tensor for each of `sources`."""
    if any(len(row) != len(sources) for row in rows):
        raise ValueError(f"each list of outputs must have {len(sources)} tensors, as the input has")
    return together(all_gather, comm, list(zip(*rows, strict=True)), sources)


def gather(comm: Comm, outputs: Sequence[Tensor], source: Tensor, root: int) -> Plan:
    if root != comm.rank:
        return Plan([functools.partial(comm.gather, None, source, None, root)], [])
    whole, sizes, after = _landing(comm, outputs, source)
    _check_equal(sizes, "gather")
    return Plan([functools.partial(comm.gather, whole, source, None, root)], outputs, after)


def scatter(comm: Comm, output: Tensor, sources: Sequence[Tensor], root: int) -> Plan:
    whole = None
    if root == comm.rank:
        whole, sizes = _joined(comm, sources, output)
        _check_equal(sizes, "scatter")
    return Plan([functools.partial(comm.scatter, output, whole, None, root)], [output])


def reduce_scatter(comm: Comm, output: Tensor, sources: Sequence[Tensor], op: Op) -> Plan:
    whole, sizes = _joined(comm, sources, output)
    if len(set(sizes)) == 1:
        return reduce_scatter_single(comm, output, whole, op)
    tensors.check_writable(output, "the output")
    share = whole.new_empty(output.numel())
    call = functools.partial(comm.reduce_scatterv, share, whole, sizes, _name(op))
    return Plan([call], [output], [functools.partial(tensors.copy, output, share)])


def all_to_all(comm: Comm, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> Plan:
    source, sent = _joined(comm, sources, outputs[0])
    whole, received, after = _landing(comm, outputs, source)
    return Plan(all_to_all_single(comm, whole, source, received, sent).calls, outputs, after)


def copies_at_once(plan: Callable[..., Plan], touched: Sequence[Tensor]) -> bool:
    """Whether it may read its inputs as the plan is made, rather than in its turn."""
    if plan in (all_gather, all_gather_coalesced):  # which may flatten them
        return not all(tensor.is_contiguous() for tensor in touched)
    return plan in (scatter, reduce_scatter, all_to_all)


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"the backend 'stateless' has no {what}")


def _name(op: Op) -> str:
    if op not in OPS:
        advice = "use all_reduce" if op in _BITWISE else "scale the tensor, and use ReduceOp.SUM"
        refuse(f"ReduceOp.{op.name} for this call; {advice}")
    return OPS[op]


def _bitwise(comm: Comm, tensor: Tensor, op: Op, keep: bool) -> Plan:
    """NCCL's interface has no such reduction, so every rank gathers the values."""
    tensors.check_writable(tensors.check(tensor, "tensor", comm.device), "tensor")
    if tensor.is_floating_point() or tensor.is_complex():
        raise TypeError(f"ReduceOp.{op.name} has no meaning for {tensor.dtype}")
    rows = tensor.new_empty((comm.world_size, *tensor.shape))

    def fold() -> None:
        tensors.copy(tensor, functools.reduce(_BITWISE[op], rows))

    return Plan([functools.partial(comm.all_gather, rows, tensor)], [tensor], [fold] * keep)


def _equal_rows(comm: Comm, tensor: Tensor, name: str) -> list[int]:
    if not tensor.dim() or len(tensor) % comm.world_size:
        raise ValueError(
            f"the {name} has shape {list(tensor.shape)}, whose first dimension does not divide by "
            f"{comm.world_size} ranks; give {name}_split_sizes"
        )
    return [len(tensor) // comm.world_size] * comm.world_size


def _check_equal(sizes: Sequence[int], call: str) -> None:
    if len(set(sizes)) > 1:
        raise ValueError(f"{call} needs tensors of one size, but they have {sizes} elements")


def _buffer(comm: Comm, parts: Sequence[Tensor], like: Tensor) -> tuple[Tensor, list[int]]:
    if len(parts) != comm.world_size:
        raise ValueError(f"the list has {len(parts)} tensors for {comm.world_size} ranks")
    for part in parts:
        if tensors.check(part, "a tensor of the list", comm.device).dtype is not like.dtype:
            raise ValueError(f"the tensors differ in dtype: {part.dtype} and {like.dtype}")
    sizes = [part.numel() for part in parts]
    return torch.empty(sum(sizes), dtype=like.dtype, device=comm.device), sizes


def _joined(comm: Comm, parts: Sequence[Tensor], like: Tensor) -> tuple[Tensor, list[int]]:
    whole, sizes = _buffer(comm, parts, like)
    for place, part in zip(whole.split(sizes), parts, strict=True):
        tensors.copy(place.view(part.shape), part)
    return whole, sizes


def _landing(
    comm: Comm, parts: Sequence[Tensor], like: Tensor
) -> tuple[Tensor, list[int], list[Callable[[], None]]]:
    whole, sizes = _buffer(comm, parts, like)
    for part in parts:
        tensors.check_writable(part, "a tensor of the list")
    places = zip(parts, whole.split(sizes), strict=True)
    return whole, sizes, [functools.partial(tensors.copy, *pair) for pair in places]
