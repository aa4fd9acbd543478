"""Meeting through a torch process group that the caller already has."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Backend
from torch.distributed import ProcessGroup

from stateless_pg._comm.link import Exchange, refusal
from stateless_pg._group import codec
from stateless_pg._group.deadline import Deadline
from stateless_pg._group.store import tcp_host_of

TorchGroup = ProcessGroup | Backend

_NAP_SECONDS = 0.001


def landmark_of(group: TorchGroup) -> str | None:
    """The host of the group's store, where it has a TCP one."""
    store = group.get_group_store() if hasattr(group, "get_group_store") else None
    address = None if store is None else tcp_host_of(store)
    return address[0] if address else None


def exchange_by(all_gather: Callable[[Tensor, Deadline], Tensor]) -> Exchange:
    """Objects by way of `all_gather`, which stacks the ranks' CPU tensors. Nothing is pickled."""

    def exchange(obj: Any, deadline: Deadline) -> list[Any]:
        message = bytearray(b"".join(codec.encode(obj)))
        sizes = all_gather(torch.tensor([len(message)], device="cpu"), deadline).view(-1).tolist()
        padded = torch.frombuffer(message.ljust(max(sizes), b"\0"), dtype=torch.uint8)
        rows = all_gather(padded, deadline).numpy()
        return [codec.decode(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]

    return exchange


def exchange_in_torch(group: TorchGroup) -> Exchange:
    def all_gather(own: Tensor, deadline: Deadline) -> Tensor:
        rows = [torch.empty_like(own) for _ in range(group.size())]
        try:
            work = group.allgather([rows], [own])  # type: ignore[union-attr]
            while not work.is_completed():
                if deadline.passed():
                    text = (
                        f"timed out after {deadline.seconds:g} s: some rank did not make the call"
                    )
                    raise refusal("timeout", text, [])
                time.sleep(_NAP_SECONDS)
            work.wait()
        except RuntimeError as error:
            text = f"the torch group, which must be a Gloo one, failed: {error}"
            raise refusal("rendezvous", text, []) from None
        return torch.stack(rows)

    return exchange_by(all_gather)
