"""The short way for the usual call: plain tensors of a type that NCCL has, outside any group.

At small sizes, Python is most of a call's time. Each method here returns False, having done
nothing, unless it can see that the planner would accept the call and make one step of it. So the
planner alone refuses calls, and words the reasons.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from stateless_pg._comm import elements
from stateless_pg._comm.backends.native import NativeBackend
from stateless_pg._comm.dispatch import Dispatcher

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# By identity, as hashing one of torch's ops costs more than the rest of a call.
_OPS = {
    id(op): elements.reduction(op).value
    for op in (ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.AVG)
}
#: An address below this may be an offset into a storage that has been freed.
_SURELY_MEMORY = 1 << 40


class Express:
    def __init__(self, backend: NativeBackend, calls: Dispatcher, device: torch.device) -> None:
        self._calls = calls
        self._natives = backend.natives
        self._rank = backend.link.rank
        self._size = backend.link.world_size
        self._gpu = device.index if device.type == "cuda" else None

    def all_reduce(self, tensor: Any, output: Any, op: Any) -> bool:
        source = target = self._address(tensor)
        code = _OPS.get(id(op))
        if code is None and type(op) is str:
            code = elements.OP_CODES.get(op)
        if not source or code is None:
            return False
        if output is not None:
            target = self._beside(output, tensor, 1, 0)
            if not target:
                return False
        datatype = self._natives[tensor.dtype]
        return self._calls.direct("all_reduce", (source, target, tensor.numel(), datatype, code))

    def broadcast(self, tensor: Any, src: Any) -> bool:
        address = self._address(tensor)
        if not address or type(src) is not int or not 0 <= src < self._size:
            return False
        datatype = self._natives[tensor.dtype]
        return self._calls.direct("broadcast", (address, address, tensor.numel(), datatype, src))

    def all_gather(self, output: Any, source: Any) -> bool:
        part = self._address(source)
        whole = part and self._beside(output, source, self._size, self._rank)
        if not whole:
            return False
        datatype = self._natives[source.dtype]
        return self._calls.direct("all_gather", (part, whole, source.numel(), datatype))

    def reduce_scatter(self, output: Any, source: Any, op: Any) -> bool:
        part = self._address(output)
        whole = part and self._beside(source, output, self._size, self._rank)
        code = elements.OP_CODES.get(op) if type(op) is str else _OPS.get(id(op))
        if not whole or code is None:
            return False
        datatype = self._natives[output.dtype]
        return self._calls.direct("reduce_scatter", (whole, part, output.numel(), datatype, code))

    def send_or_recv(self, call: str, tensor: Any, peer: Any) -> bool:
        address = self._address(tensor)
        if not address or type(peer) is not int or not 0 <= peer < self._size or peer == self._rank:
            return False
        datatype = self._natives[tensor.dtype]
        return self._calls.direct(call, (address, tensor.numel(), datatype, peer))

    def _address(self, tensor: Any) -> int:
        """Where its elements lie in order, or 0."""
        if type(tensor) not in _PLAIN_TYPES or tensor.dtype not in self._natives:
            return 0
        try:
            gpu = self._gpu
            here = tensor.is_cpu if gpu is None else tensor.is_cuda and tensor.get_device() == gpu
            if not here or not tensor.is_contiguous() or tensor.is_neg() or tensor.is_nested:
                return 0
            address: int = tensor.data_ptr()
            return address if address > _SURELY_MEMORY or tensor.untyped_storage().data_ptr() else 0
        except RuntimeError:  # a layout that has no plain memory
            return 0

    def _beside(self, whole: Any, part: Tensor, shares: int, own: int) -> int:
        """`whole`'s address, if it is `shares` times `part` and apart from it or in place."""
        address, size = self._address(whole), part.nbytes
        if not address or whole.dtype is not part.dtype or whole.nbytes != shares * size:
            return 0
        offset = part.data_ptr() - address
        return 0 if offset != own * size and -size < offset < shares * size else address
