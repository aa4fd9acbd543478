"""A backend for `ray.util.collective`, and Ray's direct tensor transport over it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import ray
import torch
from ray.experimental import register_tensor_transport
from ray.experimental.rdt.collective_tensor_transport import CollectiveTensorTransport
from ray.util.collective import get_group_handle, is_backend_available
from ray.util.collective.backend_registry import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup
from torch import Tensor
from torch.distributed import ReduceOp

from stateless_pg._comm import cuda, internals_of
from stateless_pg._core import arguments
from stateless_pg._core.deadline import DEFAULT_TIMEOUT, Deadline
from stateless_pg._core.reduce_op import Op
from stateless_pg._core.text import describe_exception
from stateless_pg.integrations.ray import _node, _ray_checks, _rendezvous, _server
from stateless_pg.integrations.ray._server import Place

NAME = "STATELESS_PG"

_lock = threading.Lock()


def register_backend() -> None:
    """Make "stateless_pg" a backend of `ray.util.collective`, and a tensor transport.

    Call it on the driver and in every actor. Calling it again does nothing.
    """
    with _lock:
        if is_backend_available(NAME):
            return
        register_collective_backend(NAME, CollectiveGroup)
        _ray_checks.report_to(CollectiveGroup)
        try:
            register_tensor_transport(NAME, ["cpu", "cuda"], TensorTransport, Tensor)
        except ValueError:  # Ray copies the driver's transports into actors by itself
            return


def reduction(op: Any) -> Op:
    """By name, since Ray's two enums give MIN and MAX different numbers."""
    return cast(Op, getattr(ReduceOp, op.name) if hasattr(op, "name") else op)


class TensorTransport(CollectiveTensorTransport):
    def tensor_transport_backend(self) -> str:
        return NAME

    def send_multiple_tensors(self, tensors: Any, contents: Any, route: Any) -> None:
        with _whole_or_aborted(route):
            super().send_multiple_tensors(tensors, contents, route)

    def recv_multiple_tensors(
        self, obj_id: str, contents: Any, route: Any, target_buffers: Any = None
    ) -> Any:
        with _whole_or_aborted(route):
            return super().recv_multiple_tensors(obj_id, contents, route, target_buffers)


@contextlib.contextmanager
def _whole_or_aborted(route: Any) -> Iterator[None]:
    """Ray goes on to the next transfer, which would pair with the other half of this one."""
    comm = get_group_handle(route.communicator_name).comm
    try:
        yield
    except BaseException as error:
        comm.abort(describe_exception(error))
        raise


class CollectiveGroup(BaseGroup):
    """Ray wraps each argument in a list that has an item for each of the process's GPUs."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        super().__init__(world_size, rank, group_name)
        place = Place(arguments.group_name(group_name), world_size, rank)
        device = _node.choose_device(None)
        # As with Ray's own backends, jobs in different namespaces may each have a "default".
        key = f"collective/{ray.get_runtime_context().namespace}/{group_name}"
        self._group = _rendezvous.meet(key, place, Deadline(DEFAULT_TIMEOUT), DEFAULT_TIMEOUT)
        self.comm = _server.communicator_owning(self._group, device)
        self.note_refusal = internals_of(self.comm).note_refusal

    @classmethod
    def backend(cls) -> str:
        return NAME

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def destroy_group(self) -> None:
        self.comm.destroy()

    def barrier(self, barrier_options: Any = None) -> None:
        self.comm.synchronize()
        self._group.barrier()

    def allreduce(self, tensor: Any, allreduce_options: Any = None) -> None:
        with self._checking():
            own, op = _output(_only(tensor)), _op_in(allreduce_options)
        self._run(self.comm.all_reduce, own, own, op)

    def reduce(self, tensor: Any, reduce_options: Any = None) -> None:
        root = getattr(reduce_options, "root_rank", 0)
        with self._checking():
            own = (_output if root == self.rank else _input)(_only(tensor))
            op = _op_in(reduce_options)
        self._run(self.comm.reduce, own, own, root, op)

    def broadcast(self, tensor: Any, broadcast_options: Any = None) -> None:
        root = getattr(broadcast_options, "root_rank", 0)
        with self._checking():
            own = (_input if root == self.rank else _output)(_only(tensor))
        self._run(self.comm.broadcast, own, root)

    def allgather(self, tensor_list: Any, tensor: Any, allgather_options: Any = None) -> None:
        with self._checking():
            own, outputs = _input(_only(tensor)), [_output(each) for each in _only(tensor_list)]
            _check_alike(outputs, own)
            rows = own.new_empty((self.world_size, *own.shape))
        self._run(self.comm.all_gather, rows, own)
        for output, row in zip(outputs, rows, strict=True):
            output.detach().copy_(row)

    def reducescatter(
        self, tensor: Any, tensor_list: Any, reducescatter_options: Any = None
    ) -> None:
        with self._checking():
            own, inputs = _output(_only(tensor)), [_input(each) for each in _only(tensor_list)]
            _check_alike(inputs, own)
            shares, op = torch.stack(inputs), _op_in(reducescatter_options)
        self._run(self.comm.reduce_scatter, own, shares, op)

    def send(self, tensor: Any, send_options: Any) -> None:
        with self._checking(transfer=True):
            own = _first(_input(_only(tensor)), send_options)
        self._run(self.comm.send, own, send_options.dst_rank)

    def recv(self, tensor: Any, recv_options: Any) -> None:
        with self._checking(transfer=True):
            own = _first(_output(_only(tensor)), recv_options)
        self._run(self.comm.recv, own, recv_options.src_rank)

    @contextlib.contextmanager
    def _checking(self, transfer: bool = False) -> Iterator[None]:
        _ray_checks.passed()
        try:
            with _as_in_ray():
                yield
        except Exception:
            self.note_refusal(transfer)
            raise

    def _run(self, call: Callable[..., object], *arguments: Any) -> None:
        """To its end, as Ray's interface has no later call that could report its failure."""
        with _as_in_ray():
            call(*arguments)
        device = self.comm.device
        if not (device.type == "cuda" and cuda.Gpu(device.index).is_capturing()):
            self.comm.synchronize()


class RefusedError(ValueError, RuntimeError):
    """A bad argument. Callers of Ray's own backends catch it as a `RuntimeError`."""


@contextlib.contextmanager
def _as_in_ray() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RefusedError(*error.args) from None


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"this backend drives one device for each actor, not {len(items)}")
    return items[0]


def _op_in(options: Any) -> Op:
    return "sum" if options is None else reduction(options.reduceOp)


def _first(tensor: Tensor, options: Any) -> Tensor:
    if options.n_elements > tensor.numel():
        raise ValueError(f"n_elements is {options.n_elements}, but there are {tensor.numel()}")
    return tensor.view(-1)[: options.n_elements] if options.n_elements else tensor


def _input(array: Any) -> Tensor:
    """Arrays from Ray's object store are read-only, which a tensor cannot be."""
    read_only = isinstance(array, np.ndarray) and not array.flags.writeable
    return _output(array.copy() if read_only else array)


def _output(array: Any) -> Tensor:
    """The same memory as a tensor."""
    if isinstance(array, Tensor):
        return array
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)  # type: ignore[attr-defined,unused-ignore]
    if not array.flags.writeable:
        raise ValueError("a read-only array cannot take a result; copy it first")
    return torch.from_numpy(array)


def _check_alike(tensors: Sequence[Tensor], own: Tensor) -> None:
    for each in tensors:
        if (each.shape, each.dtype) != (own.shape, own.dtype):
            raise ValueError(
                f"each of tensor_list must be {own.dtype} of shape {tuple(own.shape)}, "
                f"not {each.dtype} of shape {tuple(each.shape)}"
            )
