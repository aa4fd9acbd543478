"""Bootstraps over what is no group of ours: a torch group, or a communicator."""

from __future__ import annotations

import abc
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import Backend
from torch.distributed import ProcessGroup

from stateless_pg import _codec as codec
from stateless_pg._comm.backends.gloo import address
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group import (
    Bootstrap,
    GroupBootstrap,
    PeerMonitor,
    StatelessProcessGroup,
    form_over,
)
from stateless_pg._os import lifetime
from stateless_pg._store.torch_store import tcp_host_of

TorchGroup = ProcessGroup | Backend

_NAP_SECONDS = 0.001


def bootstrap_of(group: StatelessProcessGroup | TorchGroup) -> Bootstrap:
    # A torch group of the backend "stateless" has one of ours behind it, and so a lifeline.
    if isinstance(ours := getattr(group, "stateless_group", group), StatelessProcessGroup):
        return GroupBootstrap(ours, "PyNcclCommunicator()")
    if isinstance(group, TorchGroup):
        return _OverTorch(group)
    raise TypeError(f"group must be a StatelessProcessGroup or a torch one, not {group!r}")


def own_group(bootstrap: Bootstrap, deadline: Deadline) -> StatelessProcessGroup:
    """A group of ours with the same ranks. On GPUs, a call is safe only with a lifeline."""
    apart = len(set(bootstrap.all_gather_obj(lifetime.network(), deadline))) > 1
    ip = address.choose(bootstrap, deadline) if apart else "127.0.0.1"
    return form_over(bootstrap, ip, apart, deadline)


class _OverTensors(Bootstrap):
    """Nothing is pickled."""

    @abc.abstractmethod
    def _stack(self, own: Tensor, deadline: Deadline) -> Tensor:
        """Every rank's CPU tensor, each in a row."""

    def all_gather_obj(self, obj: Any, deadline: Deadline) -> list[Any]:
        message = bytearray(b"".join(codec.encode(obj)))
        sizes = self._stack(torch.tensor([len(message)], device="cpu"), deadline).view(-1).tolist()
        padded = torch.frombuffer(message.ljust(max(sizes), b"\0"), dtype=torch.uint8)
        rows = self._stack(padded, deadline).numpy()
        return [codec.decode(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


class _OverTorch(_OverTensors):
    def __init__(self, group: TorchGroup) -> None:
        self._group = group
        self.monitor = PeerMonitor(group.rank(), group.size(), "a torch group")
        store = group.get_group_store() if hasattr(group, "get_group_store") else None
        found = None if store is None else tcp_host_of(store)
        self.rendezvous_host = found[0] if found else None

    def _stack(self, own: Tensor, deadline: Deadline) -> Tensor:
        rows = [torch.empty_like(own) for _ in range(self._group.size())]
        try:
            work = self._group.allgather([rows], [own])  # type: ignore[union-attr]
            while not work.is_completed():
                if deadline.passed():
                    text = (
                        f"timed out after {deadline.seconds:g} s: some rank did not make the call"
                    )
                    raise Failure(Cause("timeout", text, []))
                time.sleep(_NAP_SECONDS)
            work.wait()
        except RuntimeError as error:
            text = f"the torch group, which must be a Gloo one, failed: {error}"
            raise Failure(Cause("rendezvous", text, [])) from None
        return torch.stack(rows)


class OverCommunicator(_OverTensors):
    """Among all the ranks of a `PyNcclCommunicator`, or by messages among some of them."""

    def __init__(self, comm: Any, ranks: Sequence[int] = (), host: str | None = None) -> None:
        self._comm, self._ranks, self.rendezvous_host = comm, ranks, host
        members = ranks or range(comm.world_size)
        self.monitor = PeerMonitor(
            members.index(comm.rank), len(members), "a part of a torch group"
        )

    def _stack(self, own: Tensor, deadline: Deadline) -> Tensor:
        comm = self._comm
        rows = own.new_empty((self.monitor.world_size, *own.shape), device=comm.device)
        if self._ranks:
            with comm.grouped():
                for row, peer in zip(rows, self._ranks, strict=True):
                    comm.send(own, peer)
                    comm.recv(row, peer)
            return rows
        comm.all_gather(rows, own.to(comm.device))
        comm.synchronize()
        return rows.cpu()
