"""The one module that touches torch's TCPStore."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from datetime import timedelta

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from stateless_pg._core.deadline import Deadline, for_torch
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._os import lifetime, threads
from stateless_pg._os.address import format_address
from stateless_pg._os.sockets import Check, Socket, close_inherited
from stateless_pg._store.client import LocalClient

#: An abandoned attempt goes on dialling a dead server, and printing, for this and one more pause.
_ATTEMPT_SECONDS = 20.0


class StoreHost:
    """A TCPStore server on a socket that we bound. Left to itself, it binds every interface."""

    def __init__(self, listener: Socket) -> None:
        listener.probe_when_idle()  # or torch keeps a vanished member's connection for ever
        self._listener = listener
        self.endpoint = listener.local
        self._store: TCPStore | None = None
        self._client: LocalClient | None = None

    def start(self) -> None:
        """May stall on torch's reverse DNS look-up, and cannot be closed until that ends."""
        with lifetime.fork_lock:
            descriptor = self._listener.detach()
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
        self._client = LocalClient(self.endpoint.reachable())

    @property
    def started(self) -> bool:
        return self._client is not None

    def fetch(self, key: str, size: int) -> bytes | None:
        assert self._client is not None
        return self._client.fetch(key, size)

    def delete(self, keys: Sequence[str]) -> None:
        assert self._client is not None
        self._client.delete([key.encode() for key in keys])

    def delete_under(self, prefixes: tuple[str, ...]) -> None:
        """Also finds keys that nobody told us of. torch can list keys from version 2.10."""
        assert self._client is not None
        if hasattr(self._store, "list_keys"):  # which itself fails on a key that is not UTF-8
            starts = tuple(prefix.encode() for prefix in prefixes)
            self._client.delete([key for key in self._client.list_keys() if key.startswith(starts)])

    def empty_queue(self, name: bytes) -> None:
        assert self._client is not None
        self._client.empty_queue(name)

    def close(self) -> None:
        self._listener.close()
        if self._client:
            self._client.close()
        self._store = None

    def disown(self) -> None:
        # Its destructor would join a thread that a forked child does not have, and abort.
        lifetime.leak(self._store)
        close_inherited(self._owns)

    def _owns(self, probe: socket.socket) -> bool:
        (ip, port, *_), own = probe.getsockname(), self.endpoint
        return probe.family == own.family and port == own.port and (own.is_wildcard or ip == own.ip)


class GroupStore(PrefixStore):
    """`group.store`. torch cannot list queues, so this names each before it fills it.

    One that is filled through a caller's own `PrefixStore` is not seen, and so is never emptied.
    """

    def __init__(self, prefix: str, client: Store, note_queue: Callable[[bytes], None]) -> None:
        super().__init__(prefix, client)
        self._prefix = prefix
        self._note_queue = note_queue
        self._queues: set[str | bytes] = set()

    def queue_push(self, key: str, value: bytes | str) -> None:
        if isinstance(key, str | bytes) and key not in self._queues:
            self._note_queue(key.encode() if isinstance(key, str) else key)
            self._queues.add(key)
        super().queue_push(key, value)

    def clone(self) -> GroupStore:
        client = self.underlying_store.clone()  # type: ignore[attr-defined]
        return GroupStore(self._prefix, client, self._note_queue)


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


def tcp_host_of(store: Store) -> tuple[str, int] | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return (store.host, store.port) if isinstance(store, TCPStore) else None
