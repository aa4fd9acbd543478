"""torch's TCPStore, hosted for peers that meet through torch's own `tcp://` rendezvous."""

from __future__ import annotations

import socket
import time
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import Store, TCPStore

from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._os import lifetime, threads
from stateless_pg._os.sockets import Check, Socket, close_inherited

_POLL_SECONDS = 0.005


class HostedStore:
    """It serves on a socket that we bound, until it is closed or dropped."""

    def __init__(self, listener: Socket, deadline: Deadline, check: Check) -> None:
        endpoint = self.endpoint = listener.local
        self._store: Store | None = None

        def start() -> Store:
            with lifetime.fork_lock:
                descriptor = listener.detach()
                lifetime.forget(listener)
            return TCPStore(
                endpoint.reachable().numeric_host(),
                endpoint.port,
                is_master=True,
                timeout=timedelta(seconds=30),
                wait_for_workers=False,
                master_listen_fd=descriptor,
            )

        def check_the_time() -> None:
            check()
            if deadline.passed():
                text = (
                    f"timed out after {deadline.seconds:g} s starting the store; torch looks up "
                    "the name of its address, so check that the name server answers"
                )
                raise Failure(Cause("timeout", text))

        with lifetime.fork_lock:
            lifetime.track_socket(self)
        listener.probe_when_idle()
        try:
            self._store = threads.run_interruptibly("store", start, check_the_time)
        except RuntimeError as error:
            text = f"the store could not start: {str(error).partition(chr(10))[0]}"
            raise Failure(Cause("rendezvous", text)) from None

    def set(self, key: str, value: bytes) -> None:
        """It has landed when this returns."""
        store = self._open()
        store.set(key, value)  # type: ignore[arg-type]
        store.check([key])

    def wait_for(self, key: str) -> bytes:
        """Until it is set, or another thread closes the store."""
        while not self._open().check([key]):
            time.sleep(_POLL_SECONDS)
        return self._open().get(key)

    def close(self) -> None:
        self._store = None

    def disown(self) -> None:
        # Its destructor would join a thread that a forked child does not have.
        store, self._store = self._store, None
        if store:
            lifetime.leak(store)
            close_inherited(self._owns)

    def _open(self) -> Store:
        if (store := self._store) is None:
            raise RuntimeError("the store was closed")
        return store

    def _owns(self, probe: socket.socket) -> bool:
        (ip, port, *_), own = probe.getsockname(), self.endpoint
        return probe.family == own.family and port == own.port and (own.is_wildcard or ip == own.ip)


class Under(Store):
    """What a torch backend is given: the keys under a prefix, with waits that closing ends."""

    def __init__(self, prefix: str, hosted: HostedStore) -> None:
        super().__init__()
        #: Every value that has been written or read.
        self.seen: list[bytes] = []
        self._prefix, self._hosted = prefix, hosted

    def set(self, key: str, value: Any) -> None:
        self.seen.append(bytes(value))
        self._hosted.set(self._prefix + key, bytes(value))

    def get(self, key: str) -> bytes:
        self.seen.append(value := self._hosted.wait_for(self._prefix + key))
        return value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._hosted.wait_for(self._prefix + key)
