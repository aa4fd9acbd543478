"""Hosts and ports as people type them."""

from __future__ import annotations

import ipaddress
import operator
import socket
from typing import Any, NamedTuple

from stateless_pg._core.deadline import Deadline
from stateless_pg._os import threads

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Endpoint(NamedTuple):
    """A resolved address."""

    family: int
    sockaddr: tuple[Any, ...]

    @property
    def ip(self) -> str:
        return str(self.sockaddr[0])

    @property
    def port(self) -> int:
        return int(self.sockaddr[1])

    @property
    def is_wildcard(self) -> bool:
        return self.ip in _LOOPBACK_OF_WILDCARD

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.ip).is_loopback

    def with_port(self, port: int) -> Endpoint:
        return Endpoint(self.family, (self.ip, port, *self.sockaddr[2:]))

    def reachable(self) -> Endpoint:
        """Where a client on this host connects: a wildcard stands for loopback."""
        ip = _LOOPBACK_OF_WILDCARD.get(self.ip, self.ip)
        return Endpoint(self.family, (ip, *self.sockaddr[1:]))

    def source(self) -> Endpoint:
        """This host's address on the way there, from the routing table: nothing is sent."""
        with socket.socket(self.family, socket.SOCK_DGRAM) as probe:
            probe.connect(self.sockaddr)
            return Endpoint(self.family, probe.getsockname())

    def numeric_host(self) -> str:
        """The IP address, with its scope if it is link-local."""
        return socket.getnameinfo(self.sockaddr, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]

    def __str__(self) -> str:
        return format_address(self.ip, self.port)


def parse_host(host: str) -> str:
    if not isinstance(host, str):
        raise TypeError(f"a host is a name or an IP address in a string, not {host!r}")
    text = host.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    if text in ("", "*"):
        return "0.0.0.0"
    if text.count(":") == 1 or any(c in "/[]\0" or c.isspace() for c in text):
        raise ValueError(f"{host!r} is not a host name or an IP address; give the port separately")
    try:
        text.encode("idna")
    except UnicodeError:
        raise ValueError(f"{host!r} is not a valid host name") from None
    return text


def parse_port(port: int | str) -> int:
    problem = f"a port is a whole number from 0 to 65535, not {port!r}"
    if isinstance(port, bool):
        raise TypeError(problem)
    try:
        number = int(port) if isinstance(port, str) else operator.index(port)
    except (TypeError, ValueError) as error:
        raise type(error)(problem) from None
    if not 0 <= number <= 65535:
        raise ValueError(problem)
    return number


def parse_address(address: str) -> tuple[str, int]:
    """Split 'host:port', '[::1]:port' or 'tcp://host:port'."""
    if not isinstance(address, str):
        raise TypeError(f"an address is a string such as 'host:29500', not {address!r}")
    host, colon, port = address.strip().removeprefix("tcp://").rstrip("/").rpartition(":")
    try:
        if not colon or (":" in host and not host.startswith("[")) or parse_port(port) == 0:
            raise ValueError
        return parse_host(host), parse_port(port)
    except ValueError:
        raise ValueError(
            f"{address!r} is not an address; write 'host:port', or '[::1]:port' for IPv6, "
            "with a port from 1 to 65535"
        ) from None


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str, port: int, deadline: Deadline) -> list[Endpoint]:
    """Look `host` up, or raise ConnectionError. A silent resolver holds up only a spare thread."""
    try:
        return _look_up(host, port, socket.AI_NUMERICHOST)
    except socket.gaierror:
        pass

    def ask() -> list[Endpoint]:
        try:
            return _look_up(host, port, 0)
        except OSError as error:
            raise ConnectionError(f"the name {host!r} does not resolve ({error})") from None

    def check() -> None:
        if deadline.passed():
            raise ConnectionError(f"the name server gave no answer for {host!r}")

    return threads.run_interruptibly("resolve", ask, check)


def _look_up(host: str, port: int, flags: int) -> list[Endpoint]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags)
    return list(dict.fromkeys(Endpoint(family, address) for family, _, _, _, address in found))
