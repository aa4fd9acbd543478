"""The group's own tensor calls, as vLLM's group has them. They go through the store, as objects."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from stateless_pg._group.cause import Cause
from stateless_pg._group.deadline import Timeout
from stateless_pg._group.member import Member
from stateless_pg._group.reductions import Op, op_name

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
    def broadcast_obj(self, obj: Any, src: int, *, timeout: Timeout | None = None) -> Any: ...

    @abc.abstractmethod
    def send_obj(self, obj: Any, dst: int, *, timeout: Timeout | None = None) -> None: ...

    @abc.abstractmethod
    def recv_obj(self, src: int, *, timeout: Timeout | None = None) -> Any: ...

    @abc.abstractmethod
    def _all_gather(self, call: str, obj: Any, timeout: Timeout | None) -> list[Any]: ...

    def broadcast(self, tensor: Tensor, src: int, *, timeout: Timeout | None = None) -> Tensor:
        """Return `src`'s tensor, on the device of this rank's `tensor`, which is left alone."""
        if src == self._member.rank:
            self.broadcast_obj(_on_cpu(tensor), src, timeout=timeout)
            return tensor
        received = self.broadcast_obj(None, src, timeout=timeout)
        if not isinstance(received, Tensor):
            self._mismatch("broadcast", src, received, "a tensor")
        return received.to(tensor.device) if isinstance(tensor, Tensor) else received

    def all_reduce(
        self, tensor: Tensor, op: Op = ReduceOp.SUM, *, timeout: Timeout | None = None
    ) -> Tensor:
        """Return the reduction of the ranks' tensors, as a new tensor."""
        own, name = _on_cpu(tensor), op_name(op)
        try:
            _FOLDS[name](own.flatten()[:1], own.flatten()[:1])
        except RuntimeError:
            raise TypeError(f"torch cannot take the {name} of {own.dtype} tensors") from None
        everyone = self._all_gather(f"all_reduce({_describe(own)}, op={name})", own, timeout)
        result = functools.reduce(_FOLDS[name], everyone[1:], everyone[0].clone())
        if name == "avg":
            exact = result.is_floating_point() or result.is_complex()
            result = result.div(len(everyone), rounding_mode=None if exact else "trunc")
        return torch.as_tensor(result).to(tensor.device)

    def send(self, tensor: Tensor, dst: int, *, timeout: Timeout | None = None) -> None:
        """`send_obj` for a tensor on any device. The two share one queue."""
        self.send_obj(_on_cpu(tensor), dst, timeout=timeout)

    def recv(self, tensor: Tensor, src: int, *, timeout: Timeout | None = None) -> Tensor:
        """Fill `tensor` with `src`'s next `send`, and return it."""
        _check(tensor)
        received = self.recv_obj(src, timeout=timeout)
        if _describe(received) != _describe(tensor):
            self._mismatch("recv", src, received, _describe(tensor))
        with torch.inference_mode():
            tensor.copy_(received)
        return tensor

    def _mismatch(self, call: str, src: int, received: object, expected: str) -> NoReturn:
        rank = self._member.rank
        text = f"rank {src} sent {_describe(received)} but rank {rank} expected {expected}"
        cause = self._member.lifeline.fail(Cause("mismatch", text, sorted({src, rank})))
        raise cause.error(call, self._member.label)


def _check(tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not a {type(tensor).__name__}")


def _on_cpu(tensor: Tensor) -> Tensor:
    _check(tensor)
    return tensor.detach().cpu()


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"a {type(value).__name__}"
