"""Our communicator, among ranks that run vLLM's."""

from __future__ import annotations

import contextlib
import socket
from typing import Any, overload

import torch

from stateless_pg._comm import (
    Device,
    LibraryPath,
    Options,
    PyNcclCommunicator,
    communicator_from_id,
    parse_device,
    parse_unique_id,
    require_library,
)
from stateless_pg._core import arguments
from stateless_pg._core.call import Call
from stateless_pg._core.deadline import DEFAULT_TIMEOUT, Deadline, Timeout, to_seconds
from stateless_pg._core.failure import Failure
from stateless_pg._group import PeerMonitor
from stateless_pg._nccl import abi
from stateless_pg._os import sockets
from stateless_pg._os.address import format_address, parse_host, parse_port
from stateless_pg._os.listening import listen
from stateless_pg.errors import StatelessError
from stateless_pg.integrations.vllm import _id_store


@overload
def connect(
    host: str,
    port: int | str,
    rank: int,
    world_size: int,
    device: Device,
    library_path: LibraryPath = None,
    *,
    timeout: Timeout = DEFAULT_TIMEOUT,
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
    timeout: Timeout = DEFAULT_TIMEOUT,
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
    timeout: Timeout = DEFAULT_TIMEOUT,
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
    options = Options(parse_device(device), library_path, to_seconds(timeout))
    if unique_id is not None:
        if any(each is not None for each in (host, port, bind_host, listen_socket)):
            raise TypeError("give unique_id, or host and port, not both")
        try:
            raw = bytes(memoryview(unique_id))
        except TypeError:
            kind = type(unique_id).__name__
            raise TypeError(f"unique_id must be bytes, not a {kind}; decode base64 first") from None
        monitor = PeerMonitor(rank, size, "a group with vLLM, made from a unique id")
        with Call("connect", monitor.label):
            return join(options, monitor, raw)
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
    monitor = PeerMonitor(rank, size, f"a group with vLLM at {format_address(host, port)}")
    deadline = Deadline(options.seconds)
    with Call("connect", monitor.label):
        library = require_library(options, rank)
        if rank:
            return join(options, monitor, _id_store.fetch(host, port, size, deadline))
        made = bytes(library.ncclGetUniqueId())
        if listen_socket is None:
            listener = listen(bound, port, deadline)
        else:
            listener = sockets.adopt_listener(listen_socket)
        with contextlib.closing(_id_store.IdStore(listener)) as id_store:
            id_store.post(made, deadline)
            return join(options, monitor, made)


def join(options: Options, monitor: PeerMonitor, unique_id: bytes) -> PyNcclCommunicator:
    comm = communicator_from_id(options, monitor, parse_unique_id(unique_id))
    try:
        comm.all_reduce(torch.zeros(1, dtype=torch.float32, device=options.device))
        comm.synchronize()
    except BaseException as error:
        comm.destroy()
        if isinstance(error, StatelessError) and monitor.cause:
            raise Failure(monitor.cause) from None
        raise
    return comm
