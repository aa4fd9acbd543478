"""The group's own tensor calls, as vLLM's group has them. They go through the store, as objects."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from stateless_pg._core import arguments, reduce_op, tensors
from stateless_pg._core.deadline import Timeout
from stateless_pg._core.failure import Cause
from stateless_pg._core.reduce_op import Op, op_name
from stateless_pg._core.text import dtype_name
from stateless_pg._group.client.member import Member, collective

_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


class StoreTensors(abc.ABC):
    _member: Member

    @abc.abstractmethod
    def send_obj(self, obj: Any, dst: int, *, timeout: Timeout | None = None) -> None: ...

    @abc.abstractmethod
    def _broadcast(self, name: str, obj: Any, src: int, timeout: Timeout | None) -> Any: ...

    @abc.abstractmethod
    def _receive(
        self, name: str, src: int, timeout: Timeout | None, use: Callable[[Any], Any]
    ) -> Any: ...

    @abc.abstractmethod
    def _all_gather(self, call: str, obj: Any, timeout: Timeout | None) -> list[Any]: ...

    @collective
    def broadcast(self, tensor: Tensor, src: int, *, timeout: Timeout | None = None) -> Tensor:
        """Return `src`'s tensor, on the device of `tensor`. That is filled too, if it is alike."""
        if src == self._member.rank:
            self._broadcast("broadcast", _on_cpu(tensor), src, timeout)
            return tensor
        if isinstance(tensor, Tensor):
            _check(tensor)
        received = self._broadcast("broadcast", None, src, timeout)
        if not isinstance(received, Tensor):
            self._mismatch("broadcast", src, received, "a tensor")
        if not isinstance(tensor, Tensor):
            return received
        alike = _describe(received) == _describe(tensor) and received.layout is tensor.layout
        if alike and not (_is_strided(tensor) and tensors.shares_elements(tensor)):
            _fill(tensor, received)
        return received.to(tensor.device)

    @collective
    def all_reduce(
        self, tensor: Tensor, op: Op = ReduceOp.SUM, *, timeout: Timeout | None = None
    ) -> Tensor:
        """Return the reduction of the ranks' tensors, as a new tensor."""
        own, name = _on_cpu(tensor), op_name(op)
        try:
            _reduce([own.new_empty(1) if _is_strided(own) else own] * 2, name)
        except RuntimeError:
            raise reduce_op.meaningless(name, own.dtype) from None
        everyone = self._all_gather(f"all_reduce({_describe(own)}, op={name})", own, timeout)
        return _reduce(everyone, name).to(tensor.device)

    def send(self, tensor: Tensor, dst: int, *, timeout: Timeout | None = None) -> None:
        """`send_obj` for a tensor on any device. The two share one queue."""
        self.send_obj(_on_cpu(tensor), dst, timeout=timeout)

    def recv(self, tensor: Tensor, src: int, *, timeout: Timeout | None = None) -> Tensor:
        """Fill `tensor` with `src`'s next `send`, and return it."""
        src = arguments.rank(src, self._member.world_size, "src")
        _check(tensor)
        if tensor.is_meta:
            raise ValueError("tensor is on the meta device, so it cannot hold a result")
        if _is_strided(tensor):
            tensors.check_writable(tensor, "tensor")

        def fill(received: object) -> None:
            if not isinstance(received, Tensor) or _describe(received) != _describe(tensor):
                self._mismatch("recv", src, received, _describe(tensor))
            _fill(tensor, received)

        self._receive("recv", src, timeout, fill)
        return tensor

    def _mismatch(self, call: str, src: int, received: object, expected: str) -> NoReturn:
        rank = self._member.rank
        text = f"rank {src} sent {_describe(received)} but rank {rank} expected {expected}"
        cause = self._member.lifeline.fail(Cause("mismatch", text, sorted({src, rank})))
        raise cause.error(call, self._member.label)


def _reduce(inputs: Sequence[Tensor], op: str) -> Tensor:
    """With a CPU communicator's arithmetic: in rank order, and rounded once."""
    dtype, count, fold = inputs[0].dtype, len(inputs), _FOLDS[op]
    if dtype is torch.bool and op == "avg":
        raise reduce_op.meaningless(op, dtype)
    if dtype.is_complex and op in ("sum", "avg"):
        parts = [torch.view_as_real(each.resolve_conj()) for each in inputs]
        return torch.view_as_complex(_reduce(parts, op))
    if dtype.is_complex or dtype.is_floating_point:
        least = torch.complex64 if dtype.is_complex else torch.float32
        wide = [each.to(least if dtype.itemsize < least.itemsize else dtype) for each in inputs]
        if op == "avg":
            wide = [each * (1 / count) for each in wide]
        return functools.reduce(fold, wide).to(dtype, copy=count == 1)
    if op == "avg" and dtype in reduce_op.WIDEST_INTEGERS:
        sums = functools.reduce(fold, map(reduce_op.halves, inputs))
        return reduce_op.mean_of_halves(sums, count, dtype)
    if dtype is torch.uint64:  # which torch cannot compute with. The flip keeps its order.
        flip = -(2**63) if op in ("max", "min") else 0
        signed = [each.view(torch.int64) ^ flip for each in inputs]
        return (functools.reduce(fold, signed) ^ flip).view(dtype)
    total = functools.reduce(fold, [e if dtype is torch.bool else e.long() for e in inputs])
    return (total.div(count, rounding_mode="trunc") if op == "avg" else total).to(dtype, copy=True)


def _check(tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not a {type(tensor).__name__}")
    if _is_strided(tensor) and not (tensor.is_meta or tensor.is_quantized):
        tensors.check_storage(tensor, "tensor")


def _is_strided(tensor: Tensor) -> bool:
    plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain and tensor.layout is torch.strided and not tensor.is_nested


def _fill(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode():
        tensor.copy_(values)


def _on_cpu(tensor: Tensor) -> Tensor:
    _check(tensor)
    if tensor.is_meta:
        raise ValueError("tensor is on the meta device, so it has no values")
    return tensor.detach().cpu()


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return f"a {type(value).__name__}"
