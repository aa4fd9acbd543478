"""A server's own TCPStore, which nobody else can reach.

torch's store has no authentication, and listens only on TCP. So it is started on loopback, and
once the server has its one connection, the port is closed and every other connection is ended.
"""

from __future__ import annotations

import contextlib
import socket

from stateless_pg._os import sockets
from stateless_pg._os.address import Endpoint
from stateless_pg._os.listening import listen_at
from stateless_pg._store.client import LocalClient
from stateless_pg._store.torch_store import StoreHost

_LOOPBACK = [
    Endpoint(socket.AF_INET, ("127.0.0.1", 0)),
    Endpoint(socket.AF_INET6, ("::1", 0, 0, 0)),
]


class PrivateStore:
    def __init__(self) -> None:
        with contextlib.ExitStack() as on_failure:
            self._host = StoreHost(listen_at(_LOOPBACK, "port"))
            on_failure.callback(self._host.close)
            self.client = LocalClient(self._host.endpoint)
            on_failure.pop_all()
        self.started = False

    def start(self) -> None:
        """May stall on torch's reverse DNS look-up, and cannot be closed until that ends."""
        self._host.start()
        self._host.stop_listening()
        self.client.ping()  # after which torch has accepted whatever it ever will
        sockets.shut_where(self._is_anothers)
        self.started = True

    def close(self) -> None:
        self.client.close()
        self._host.close()

    def disown(self) -> None:
        self._host.disown()

    def _is_anothers(self, probe: socket.socket) -> bool:
        return self._host.owns(probe) and probe.getpeername() != self.client.endpoint.sockaddr
