"""Our communicator, among ranks that run vLLM's."""

from __future__ import annotations

import contextlib
import socket
from typing import Any, overload

import torch

from stateless_pg._comm import cuda
from stateless_pg._comm.communicator import PyNcclCommunicator
from stateless_pg._comm.link import Link, refusal
from stateless_pg._comm.setup import connect as starting
from stateless_pg._comm.setup.connect import Device, LibraryPath, Setup
from stateless_pg._core import arguments
from stateless_pg._core.call import Call
from stateless_pg._core.deadline import Deadline, Timeout, to_seconds
from stateless_pg._core.failure import Failure
from stateless_pg._nccl import abi
from stateless_pg._os import sockets
from stateless_pg._os.address import format_address, parse_host, parse_port
from stateless_pg._os.listening import listen
from stateless_pg.errors import StatelessError
from stateless_pg.integrations.vllm import _id_store

DEFAULT_SECONDS = 300.0


@overload
def connect(
    host: str,
    port: int | str,
    rank: int,
    world_size: int,
    device: Device,
    library_path: LibraryPath = None,
    *,
    timeout: Timeout = DEFAULT_SECONDS,
    bind_host: str | None = None,
    listen_socket: socket.socket | None = None,
) -> PyNcclCommunicator: ...


@overload
def connect(
    *,
    unique_id: bytes | abi.UniqueId,
    rank: int,
    world_size: int,
    device: Device,
    library_path: LibraryPath = None,
    timeout: Timeout = DEFAULT_SECONDS,
) -> PyNcclCommunicator: ...


def connect(
    host: Any = None,
    port: Any = None,
    rank: Any = None,
    world_size: Any = None,
    device: Any = None,
    library_path: LibraryPath = None,
    *,
    unique_id: Any = None,
    timeout: Timeout = DEFAULT_SECONDS,
    bind_host: str | None = None,
    listen_socket: socket.socket | None = None,
) -> PyNcclCommunicator:
    """Join ranks that make vLLM's `PyNcclCommunicator`, and make its warm-up call with them.

    Give the `host` and `port` of their `StatelessProcessGroup.create`, or the `unique_id` of their
    `from_unique_id_bytes`. By store, rank 0 listens until all have joined: on `listen_socket`,
    which it then closes, or else on `bind_host` or `host`. `timeout` bounds each wait.
    """
    size = arguments.world_size(world_size)
    rank = arguments.rank(rank, size)
    setup = Setup(starting.parse_device(device), library_path, to_seconds(timeout))
    if unique_id is not None:
        if any(each is not None for each in (host, port, bind_host, listen_socket)):
            raise TypeError("give unique_id, or host and port, not both")
        raw = _checked_id(unique_id)
        link = Link(rank, size, "a group with vLLM, made from a unique id")
        with Call("connect", link.label):
            return join(setup, link, raw)
    if host is None or port is None:
        raise TypeError("give host and port, or unique_id")
    host, port = parse_host(host), parse_port(port)
    bound = host if bind_host is None else parse_host(bind_host)
    if listen_socket is not None:
        if rank:
            raise ValueError("only rank 0 listens, so only it takes a listen_socket")
        sockets.check_listen_socket(listen_socket)
        port = listen_socket.getsockname()[1]
    elif not port and size > 1:
        raise ValueError("the other ranks cannot learn a port that is 0; pass a listen_socket")
    link = Link(rank, size, f"a group with vLLM at {format_address(host, port)}")
    deadline = Deadline(setup.seconds)
    with Call("connect", link.label):
        made = new_id(setup, rank)
        if made is None:
            return join(setup, link, _id_store.fetch(host, port, size, deadline))
        if listen_socket is None:
            listener = listen(bound, port, deadline)
        else:
            listener = sockets.adopt_listener(listen_socket)
        with contextlib.closing(_id_store.IdStore(listener)) as id_store:
            id_store.post(made, deadline)
            return join(setup, link, made)


def new_id(setup: Setup, rank: int) -> bytes | None:
    """An id for rank 0. On any rank, a missing library or GPU is found before a peer waits."""
    if setup.device.type == "cuda" and (
        problem := starting.gpu_problem(cuda.Gpu(setup.device.index))
    ):
        raise refusal("nccl", problem, [rank])
    library = starting.load_library(setup.device, setup.library_path)
    return None if rank else bytes(library.ncclGetUniqueId())


def join(setup: Setup, link: Link, unique_id: bytes) -> PyNcclCommunicator:
    """From any thread, `link.line.fail` ends this wait, and later the communicator's."""
    started = starting.start_alone(setup, link, abi.UniqueId.from_buffer_copy(unique_id))
    comm = PyNcclCommunicator.__new__(PyNcclCommunicator)._begin(setup, None, *started)
    comm._plan.stock_peers = True
    try:
        comm.all_reduce(torch.zeros(1, dtype=torch.float32, device=setup.device))
        comm.synchronize()
    except BaseException as error:
        comm.destroy()
        if isinstance(error, StatelessError) and link.line.cause:
            raise Failure(link.line.cause) from None
        raise
    return comm


def _checked_id(unique_id: Any) -> bytes:
    try:
        raw = bytes(memoryview(unique_id))
    except TypeError:
        kind = type(unique_id).__name__
        raise TypeError(f"unique_id must be bytes, not a {kind}; decode base64 first") from None
    if len(raw) != abi.UNIQUE_ID_BYTES:
        raise ValueError(f"a unique id has {abi.UNIQUE_ID_BYTES} bytes, not {len(raw)}")
    return raw
