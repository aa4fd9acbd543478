"""The communicator interface of Ray's compiled graphs."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, cast

import ray
import torch
from ray.exceptions import RayChannelError, RayTaskError
from ray.experimental.channel.communicator import Communicator
from ray.experimental.channel.cpu_communicator import CPUCommunicator
from ray.experimental.util.types import ReduceOp
from torch import Tensor

from stateless_pg._comm import PyNcclCommunicator, cuda
from stateless_pg._core import arguments
from stateless_pg._core.deadline import Deadline, Timeout, to_seconds
from stateless_pg._group import StatelessProcessGroup
from stateless_pg.errors import ClosedError, StatelessError
from stateless_pg.integrations.ray import (
    _abort_on_error,
    _calls,
    _graph_tasks,
    _node,
    _rendezvous,
    _server,
)
from stateless_pg.integrations.ray._actor_group import ActorGroup, callable_actors
from stateless_pg.integrations.ray._collective import reduction
from stateless_pg.integrations.ray._server import Place

_SECONDS_TO_DESTROY = 15.0

# Ray keeps each actor's copy to itself. This is how the driver can destroy them.
_initialized: dict[CompiledGraphCommunicator, str] = {}


class CompiledGraphCommunicator(Communicator):
    """Give it to a compiled graph as `transport=`. The actors' ranks are their positions.

    It runs on their GPUs if all have one, and otherwise on the CPU. Ray sends each actor a copy,
    which connects in `initialize`. The graph's `teardown` frees the copies.
    """

    def __init__(self, actors: Iterable[Any], *, timeout: Timeout = 300) -> None:
        group = ActorGroup(actors, timeout=timeout)
        self._seconds = to_seconds(timeout)
        call, deadline = "CompiledGraphCommunicator()", Deadline(self._seconds)
        locations = _calls.ask(call, callable_actors(group), _node.locate, deadline)
        self._on_gpus = all(location.gpus for location in locations)
        self._actors = list(group)
        self._name = self.generate_communicator_id()
        self._comm: PyNcclCommunicator | None = None
        self._roll_calls = 0
        self._streams: list[AbstractContextManager[Any]] = [contextlib.nullcontext()] * 2

    @classmethod
    def generate_communicator_id(cls) -> str:
        return f"graph-{secrets.token_hex(8)}"

    def initialize(self, rank: int) -> None:
        size = self.get_world_size()
        place = Place(self._name, size, arguments.rank(rank, size))
        device = _node.choose_device(None if self._on_gpus else "cpu")
        _graph_tasks.report_to(CompiledGraphCommunicator, CompiledGraphCommunicator._run_task)
        group = _rendezvous.meet(self._name, place, Deadline(self._seconds), self._seconds)
        self._comm = _server.communicator_owning(group, device)
        _initialized[self] = self._name
        if self._on_gpus:
            self._streams = [torch.Stream(device), torch.Stream(device)]

    def get_actor_handles(self) -> list[Any]:
        return list(self._actors)

    def get_rank(self, actor: Any) -> int:
        if actor not in self._actors:
            raise ValueError(f"{actor} is not one of this communicator's actors")
        return self._actors.index(actor)

    def get_self_rank(self) -> int | None:
        return self._comm.rank if self._comm else None

    def get_world_size(self) -> int:
        return len(self._actors)

    def get_transport_name(self) -> str:
        return "accelerator" if self._on_gpus else "cpu"

    @property
    def send_stream(self) -> AbstractContextManager[Any]:
        return self._streams[0]

    @property
    def recv_stream(self) -> AbstractContextManager[Any]:
        return self._streams[1]

    def send(self, value: Tensor, peer_rank: int) -> None:
        with self._using() as comm:
            comm.send(value, peer_rank)
            if self._on_gpus:  # Ray may have made `send_stream` the current one
                gpu = cuda.Gpu(comm.device.index)
                gpu.keep_until_done([value], gpu.current_stream())

    def recv(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        peer_rank: int,
        allocator: Callable[..., Tensor] | None = None,
    ) -> Tensor:
        with self._using() as comm:
            if allocator is None:
                tensor = torch.empty(shape, dtype=dtype, device=comm.device)
            else:
                tensor = allocator(shape, dtype)
            comm.recv(tensor, peer_rank)
            comm.synchronize()
        return tensor

    def allgather(self, send_buf: Tensor, recv_buf: Tensor) -> None:
        with self._together() as comm:
            comm.all_gather(recv_buf, send_buf)

    def allreduce(self, send_buf: Tensor, recv_buf: Tensor, op: ReduceOp = ReduceOp.SUM) -> None:
        with self._together() as comm:
            comm.all_reduce(send_buf, recv_buf, reduction(op))

    def reducescatter(
        self, send_buf: Tensor, recv_buf: Tensor, op: ReduceOp = ReduceOp.SUM
    ) -> None:
        with self._together() as comm:
            comm.reduce_scatter(recv_buf, send_buf, reduction(op))

    def destroy(self) -> None:
        """In an actor, free its copy. On the driver, free every actor's, and end their waits."""
        if self._comm:
            _initialized.pop(self, None)
            self._comm.destroy()
        elif ray.is_initialized():
            refs = [actor.__ray_call__.remote(_destroy_all, self._name) for actor in self._actors]
            # A dead actor's error is of no interest: it holds nothing.
            ray.wait(refs, num_returns=len(refs), timeout=min(self._seconds, _SECONDS_TO_DESTROY))

    @contextlib.contextmanager
    def _together(self) -> Iterator[PyNcclCommunicator]:
        """Around a collective, which runs only if Ray has brought every rank to it."""
        with self._using() as comm:
            if error := self._roll_call(comm, None):
                try:  # Ray cuts a report's first frame, which would otherwise be the user's
                    raise error
                except RayTaskError:
                    # The driver sees only the first of a step's errors, so each is the real one.
                    raise _abort_on_error.original(error) from error
            yield comm
            comm.synchronize()

    def _run_task(self, run: Callable[[], bool], skipped_for: Callable[[], Any]) -> bool:
        """If Ray skips the collective here, answer the roll call with the error that made it."""
        answered, done = self._roll_calls, run()
        if self._roll_calls == answered:
            error = skipped_for()
            with contextlib.suppress(RayChannelError), self._using() as comm:
                self._roll_call(comm, error.to_bytes())
        return done

    def _roll_call(self, comm: PyNcclCommunicator, excuse: bytes | None) -> RayTaskError | None:
        """The first absent rank's error. It is a call of its own, as such a rank has no tensor."""
        own = torch.full((1,), excuse is not None, dtype=torch.uint8, device=comm.device)
        absent = own.new_empty(comm.world_size)
        comm.all_gather(absent, own)
        self._roll_calls += 1
        comm.synchronize()
        if 1 not in (flags := absent.tolist()):
            return None
        excuse = cast(StatelessProcessGroup, comm.group).broadcast_obj(excuse, flags.index(1))
        return cast(RayTaskError, RayTaskError.from_bytes(excuse))

    @contextlib.contextmanager
    def _using(self) -> Iterator[PyNcclCommunicator]:
        """A graph winds down on Ray's own error, and would take ours for a crash."""
        try:
            if self._comm is None:
                raise ClosedError("this copy of the communicator has not been initialized")
            yield self._comm
        except StatelessError as error:
            raise RayChannelError(f"{type(error).__name__}: {error}") from error


# Ray lets no other kind of communicator into actors that have no GPU.
CPUCommunicator.register(CompiledGraphCommunicator)


def _destroy_all(actor: object, name: str) -> None:
    for each, its_name in _initialized.copy().items():
        if its_name == name:
            each.destroy()
