"""The one module that touches torch's TCPStore."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from datetime import timedelta

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from stateless_pg._core.deadline import Deadline, for_torch
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._os import lifetime, threads
from stateless_pg._os.address import format_address
from stateless_pg._os.sockets import Check, Socket, close_inherited

#: An abandoned attempt goes on dialling a dead server, and printing, for this and one more pause.
_ATTEMPT_SECONDS = 20.0


class StoreHost:
    """A TCPStore server on a socket that we bound. Left to itself, it binds every interface."""

    def __init__(self, listener: Socket) -> None:
        listener.probe_when_idle()  # or torch keeps a vanished member's connection for ever
        self._listener = listener
        self.endpoint = listener.local
        self._store: TCPStore | None = None
        self._descriptor = -1

    def start(self) -> None:
        """May stall on torch's reverse DNS look-up, and cannot be closed until that ends."""
        with lifetime.fork_lock:
            descriptor = self._descriptor = self._listener.detach()
            lifetime.forget(self._listener)
        self._store = TCPStore(
            self.endpoint.reachable().numeric_host(),
            self.endpoint.port,
            is_master=True,
            timeout=timedelta(seconds=30),
            wait_for_workers=False,
            master_listen_fd=descriptor,
            use_libuv=True,
        )

    def stop_listening(self) -> None:
        """The connections that it has stay. torch closes whatever has the descriptor's number."""
        with lifetime.fork_lock, open(os.devnull, "rb") as null:
            os.dup2(null.fileno(), self._descriptor, inheritable=False)

    def set(self, key: str, value: bytes) -> None:
        assert self._store is not None
        self._store.set(key, value)  # type: ignore[arg-type]
        self._store.check([key])  # `set` is one-way, and a round trip shows that it has landed

    def close(self) -> None:
        self._listener.close()
        self._store = None

    def disown(self) -> None:
        # Its destructor would join a thread that a forked child does not have, and abort.
        lifetime.leak(self._store)
        close_inherited(self.owns)

    def owns(self, probe: socket.socket) -> bool:
        (ip, port, *_), own = probe.getsockname(), self.endpoint
        return probe.family == own.family and port == own.port and (own.is_wildcard or ip == own.ip)


def open_client(host: str, port: int, seconds: float, check: Check) -> Store:
    """torch's own client, for a server that is known to be up.

    Its constructor cannot be ended while a name server or the store is silent, and aborts the
    process if an abandoned attempt ends just as Python shuts down.
    """

    def attempt() -> Store | None:
        turn = Deadline(_ATTEMPT_SECONDS)
        try:
            timeout = timedelta(seconds=turn.seconds)
            return TCPStore(host, port, timeout=timeout, wait_for_workers=False)
        except RuntimeError as error:
            if turn.passed():
                return None
            reason = str(error).partition("\n")[0]
            text = f"torch's client cannot connect to {format_address(host, port)}: {reason}"
            raise Failure(Cause("rendezvous", text)) from error

    while (client := threads.run_interruptibly("store", attempt, check)) is None:
        check()
    client.set_timeout(for_torch(min(max(seconds, 1.0), 365 * 86400.0)))
    return client


def stalled(deadline: Deadline, what: str, ranks: Sequence[int] = ()) -> Failure:
    text = (
        f"timed out after {deadline.seconds:g} s: {what}; "
        "torch looks up the name of its address, so check that the name server answers"
    )
    return Failure(Cause("timeout", text, ranks))


class ServedStore(Store):
    """One of ours, which like a `TCPStore` is reached at an address."""

    def host_and_port(self) -> tuple[str, int]:
        raise NotImplementedError


def without_prefixes(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store


def tcp_host_of(store: Store) -> tuple[str, int] | None:
    if isinstance(store := without_prefixes(store), ServedStore):
        return store.host_and_port()
    return (store.host, store.port) if isinstance(store, TCPStore) else None
