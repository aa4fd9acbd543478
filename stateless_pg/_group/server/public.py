"""The public handle on a server that belongs to no rank."""

from __future__ import annotations

from stateless_pg._core.deadline import Deadline, Timeout, to_seconds
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.protocol import auth
from stateless_pg._group.server import server
from stateless_pg._os import listening
from stateless_pg._os.address import format_address, parse_host, parse_port

_START_SECONDS = 30.0
_LONGEST_RESUME_SECONDS = 86400.0


class RendezvousServer:
    """Hosts any number of named groups on one port, from a thread of this process.

    Port 0 takes a free port; `address` says which. Members call `StatelessProcessGroup.join`.
    `http_port` serves /healthz and /metrics. With `resume_within`, the members outlive this server
    by that many seconds, and restore their groups on the next one at the same address.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int | str = 0,
        *,
        token: str | bytes | None = None,
        http_port: int | str | None = None,
        resume_within: Timeout | None = None,
    ) -> None:
        host, port = parse_host(host), parse_port(port)
        seconds = 0.0 if resume_within is None else to_seconds(resume_within)
        if seconds > _LONGEST_RESUME_SECONDS:
            raise ValueError(f"resume_within can be a day at most, not {resume_within!r}")
        service = server.Service(seconds, None if http_port is None else parse_port(http_port))
        secret, deadline = auth.find_token(token), Deadline(_START_SECONDS)
        try:
            endpoints = listening.for_peers(host, port, deadline)
            self._ref = server.start(endpoints, secret, service)
            self._server = self._ref.server
            self._server.wait_idle()
            if self._server.error:
                raise Failure(Cause("rendezvous", f"its store failed: {self._server.error}"))
        except Failure as failure:
            raise failure.cause.error("starting a server", format_address(host, port)) from None
        self._address = format_address(host, self._server.endpoint.port)
        http = self._server.http_endpoint
        self._http_address = format_address(host, http.port) if http else None

    @property
    def address(self) -> str:
        """'host:port', as `StatelessProcessGroup.join` takes it."""
        return self._address

    @property
    def http_address(self) -> str | None:
        """The 'host:port' of /healthz and /metrics, if it was given an `http_port`."""
        return self._http_address

    def close(self) -> None:
        """Free its ports, and end its groups unless they resume. Calling it again does nothing."""
        self._server.stop()

    def __enter__(self) -> RendezvousServer:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<RendezvousServer at {self._address}>"


def server_of(public: RendezvousServer) -> server.Server:
    return public._server  # noqa: SLF001
