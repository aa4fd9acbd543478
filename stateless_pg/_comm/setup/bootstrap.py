"""Meeting through a torch process group that the caller already has."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Backend
from torch.distributed import ProcessGroup

from stateless_pg import _codec as codec
from stateless_pg._comm.backends.gloo import address
from stateless_pg._comm.link import Exchange, refusal
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Failure
from stateless_pg._group import rendezvous
from stateless_pg._group.client import join
from stateless_pg._group.process_group import StatelessProcessGroup
from stateless_pg._group.server import server
from stateless_pg._os import lifetime
from stateless_pg._os.address import format_address, resolve
from stateless_pg._store.torch_store import tcp_host_of

TorchGroup = ProcessGroup | Backend

_NAP_SECONDS = 0.001


def rendezvous_host_of(group: TorchGroup) -> str | None:
    """The host of the group's store, where it has a TCP one."""
    store = group.get_group_store() if hasattr(group, "get_group_store") else None
    address = None if store is None else tcp_host_of(store)
    return address[0] if address else None


def own_group(group: TorchGroup, seconds: float) -> StatelessProcessGroup:
    """A group of ours with the same ranks. On GPUs, a call is safe only with a lifeline."""
    exchange, deadline = exchange_in_torch(group), Deadline(seconds)
    rank, size, ip = group.rank(), group.size(), "127.0.0.1"
    if apart := len(set(exchange(lifetime.network(), deadline))) > 1:
        ip = address.choose(rendezvous_host_of(group), exchange, deadline)
    offer: list[Any] | None = None
    if rank == 0:
        token = secrets.token_bytes(32)
        try:
            ref = server.start(resolve(ip, 0, deadline), 0, token, deadline, embedded=True)
            offer = [ip, ref.server.endpoint.port, token]
        except Failure as failure:
            offer = [failure.cause.text]
    offers = exchange(offer, deadline)
    if len(offers[0]) == 1:
        raise refusal("rendezvous", f"on rank 0, {offers[0][0]}", [0])
    host, port, token = offers[0]
    if apart and resolve(host, port, deadline)[0].is_loopback:
        text = (
            "the ranks are on several hosts, and none knows an address of its own that the others "
            "can reach; make the torch group over a TCPStore, or use a StatelessProcessGroup"
        )
        raise refusal("rendezvous", text, [0])
    request = join.join_request("", size, rank, deadline, {})
    if rank == 0:
        joined = rendezvous.as_host(ref, request, deadline)
    else:
        joined = rendezvous.by_address(host, port, request, token, deadline)
    made = StatelessProcessGroup.__new__(StatelessProcessGroup)
    return made._take_place(joined, format_address(host, port), token, seconds, False)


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
