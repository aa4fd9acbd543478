"""The public handle on a server that belongs to no rank."""

from __future__ import annotations

from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.protocol import auth
from stateless_pg._group.server import server
from stateless_pg._os import listening
from stateless_pg._os.address import format_address, parse_host, parse_port

_START_SECONDS = 30.0


class RendezvousServer:
    """Hosts any number of named groups on one port, from a thread of this process.

    Port 0 takes a free port; `address` says which. Members call `StatelessProcessGroup.join`.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int | str = 0,
        *,
        store_port: int | str = 0,
        token: str | bytes | None = None,
    ) -> None:
        host, port, store_port = parse_host(host), parse_port(port), parse_port(store_port)
        secret, deadline = auth.find_token(token), Deadline(_START_SECONDS)
        try:
            endpoints = listening.for_peers(host, port, deadline)
            self._ref = server.start(endpoints, store_port, secret, deadline, embedded=False)
            self._server = self._ref.server
            self._server.wait_idle()
            if self._server.error:
                raise Failure(Cause("rendezvous", f"its store failed: {self._server.error}"))
        except Failure as failure:
            raise failure.cause.error("starting a server", format_address(host, port)) from None
        self._address = format_address(host, self._server.endpoint.port)

    @property
    def address(self) -> str:
        """'host:port', as `StatelessProcessGroup.join` takes it."""
        return self._address

    def close(self) -> None:
        """End every group on the server and free its ports. Calling it again does nothing."""
        self._server.stop()

    def __enter__(self) -> RendezvousServer:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RendezvousServer at {self._address}>"


def server_of(public: RendezvousServer) -> server.Server:
    return public._server  # noqa: SLF001
