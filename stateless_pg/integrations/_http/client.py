"""Requests to an engine's server that run beside a collective, and can be given up at any moment.

Each goes straight to the server, whatever proxy the environment names: the tensors have to, and a
proxy would hide both this host's address and the server's death.
"""

from __future__ import annotations

import collections
import contextlib
import http.client
import ipaddress
import json
import math
import re
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from urllib.parse import quote, urlsplit

from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import describe_exception, printable
from stateless_pg._os.address import format_address, parse_host
from stateless_pg._os.dial import Unreachable, dial
from stateless_pg._os.threads import Event, Thread

_PORTS = {"http": 80, "https": 443}
_LONGEST_ANSWER = 16 << 20
_LONGEST_QUOTE = 2000

#: By URL, how many errors of its own a server has answered any client of this process with.
_errors: collections.Counter[str] = collections.Counter()


class Server:
    """Where a server is, and how to speak to it."""

    def __init__(self, url: str, alone: bool) -> None:
        scheme, self.host, self.port, self.prefix = _parse_url(url)
        self.url = f"{scheme}://{format_address(self.host, self.port)}{self.prefix}"
        self.tls = ssl.create_default_context() if scheme == "https" else None
        self._alone = alone

    @property
    def errors(self) -> int:
        return _errors[self.url]

    @property
    def is_named(self) -> bool:
        """Whether its host is a name, by which a proxy could tell it from another."""
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(self.host)
            return False
        return self.host != "localhost"

    def blame(self, cause: Cause) -> Cause:
        """The call's own label names a server that is alone."""
        return cause if self._alone else cause._replace(text=f"at {self.url}, {cause.text}")


@dataclass
class Manners:
    """What all of a client's requests have in common."""

    #: By method, the bearer token.
    keys: dict[str, str | None] = field(repr=False)
    #: Says what to do about an answer with that status and text.
    advise: Callable[[int, str], str | None]
    #: Any thread may set it, to end the waits for the servers.
    hindrance: Cause | None = None

    def check(self) -> None:
        if self.hindrance:
            raise Failure(self.hindrance)


def check_key(key: str | None, name: str) -> str | None:
    if key is not None and not isinstance(key, str):
        raise TypeError(f"{name} must be a string, not a {type(key).__name__}")
    if key is not None and not (key and key.isascii() and key.isprintable()):
        raise ValueError(f"{name} must be printable ASCII, with no line break")
    return key


class Request:
    """Making it connects. `send` then carries it out on a thread of its own.

    A `patient` one waits for the server to start listening. A `plain` one takes any text for an
    answer, where the others want a JSON object.
    """

    def __init__(
        self,
        server: Server,
        manners: Manners,
        method: str,
        route: str,
        deadline: Deadline,
        *,
        patient: bool = False,
        plain: bool = False,
    ) -> None:
        self.server = server
        self.name = f"{method} {server.prefix}{route}"
        self.done = Event()
        self.content: dict[str, Any] = {}
        #: Why it failed, once it has.
        self.cause: Cause | None = None
        self.ended = math.inf
        self._manners = manners
        self._method, self._path = method, server.prefix + route
        self._plain = plain
        self._given_up = False
        self._thread: Thread | None = None
        try:
            self._socket = dial(server.host, server.port, deadline, manners.check, patient)
        except Unreachable as error:
            text = f"timed out after {deadline.seconds:g} s waiting for the server: {error}"
            cause = Cause("timeout", text) if patient else self._loss(str(error))
            raise Failure(server.blame(cause)) from None
        #: The address that the server's name led to, unless it has hung up already.
        self.peer: tuple[str, int] | None = None
        with contextlib.suppress(OSError):
            self.peer = self._socket.getpeername()[:2]
        #: This host's address, as the routing table chose it for that server.
        self.local = self._socket.local

    def send(self, body: object, on_failure: Callable[[Cause], object]) -> None:
        payload = None if body is None else json.dumps(body).encode()
        # The thread has a descriptor of its own, so ours can shut the connection down beneath it.
        copy = socket.fromfd(self._socket.fileno(), self._socket.family, socket.SOCK_STREAM)
        given = copy, payload, on_failure
        self._thread = Thread(target=self._run, args=given, name="stateless-pg-http", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._given_up = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if self._thread and self._thread.is_alive():
            self._thread.join()

    def _run(
        self, plain: socket.socket, payload: bytes | None, on_failure: Callable[[Cause], object]
    ) -> None:
        cause: Cause | None
        try:
            cause = self._judge(*self._converse(plain, payload))
        except ssl.SSLCertVerificationError as error:
            advice = "SSL_CERT_FILE names the authorities to trust"
            cause = _refusal(f"its certificate is not trusted ({error.verify_message}); {advice}")
        except (ssl.SSLError, http.client.BadStatusLine) as error:
            shown = printable(describe_exception(error))[:_LONGEST_QUOTE]
            hung_up = isinstance(error, ssl.SSLEOFError | http.client.RemoteDisconnected)
            text = f"it does not speak that protocol ({shown}); check the URL's scheme and port"
            cause = self._loss(shown) if hung_up else _refusal(text)
        except Exception as error:
            cause = self._loss(describe_exception(error))
        if cause and not self._given_up:
            self.ended, self.cause = monotonic(), self.server.blame(cause)
            on_failure(self.cause)
        self.done.set()

    def _converse(self, plain: socket.socket, payload: bytes | None) -> tuple[int, str, bytes]:
        server = self.server
        # A connection for each request: the server closes idle ones when it likes.
        headers = {"Content-Type": "application/json", "Connection": "close"}
        if key := self._manners.keys[self._method]:
            headers["Authorization"] = f"Bearer {key}"
        with plain, contextlib.closing(http.client.HTTPConnection(server.host, server.port)) as web:
            plain.setblocking(True)
            web.sock = plain
            if server.tls:
                web.sock = server.tls.wrap_socket(plain, server_hostname=server.host)
            web.request(self._method, self._path, payload, headers)
            with web.getresponse() as response:
                content = response.read(_LONGEST_ANSWER)
                if response.length and len(content) < _LONGEST_ANSWER:
                    raise http.client.IncompleteRead(content, response.length)
                return response.status, response.reason, content

    def _judge(self, status: int, reason: str, content: bytes) -> Cause | None:
        try:
            parsed = json.loads(content)
        except (ValueError, RecursionError):
            parsed = None
        if status == 200 and (self._plain or isinstance(parsed, dict)):
            self.content = parsed if isinstance(parsed, dict) else {}
            return None
        if status == 500:
            _errors[self.server.url] += 1
        said = printable(_message_in(parsed) or content.decode(errors="replace").strip())
        said = said[:_LONGEST_QUOTE] or "no text"
        text = f"the server answered {self.name} with {status} {printable(reason)}: {said}"
        advice = self._manners.advise(status, said)
        return Cause("aborted", f"{text}; {advice}" if advice else text, (), said)

    def _loss(self, how: str) -> Cause:
        return Cause("lost", f"the server went away during {self.name}: {how}; see its log")


def _refusal(text: str) -> Cause:
    return Cause("aborted", text, (), text)


def _message_in(parsed: object) -> str | None:
    """The text in the shapes of error that vLLM, SGLang and FastAPI give."""
    match parsed:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"detail": str(text)}:
            return text
        case {"message": str(text)}:
            return text
    return None


def _parse_url(url: str) -> tuple[str, str, int, str]:
    if not isinstance(url, str):
        raise TypeError(f"url must be a string such as 'http://host:8000', not {url!r}")
    text = url.strip()
    # A password may hold a slash, and is then known by a colon that no port follows.
    if re.match(r"[^/]*@|[^/\]]*:(?!\d*/).*@", text.split("://", 1)[-1]):
        raise ValueError("the URL cannot hold a user or a password; pass api_key")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.scheme not in _PORTS or not parts.hostname or parts.port == 0:
            raise ValueError
        if parts.query or parts.fragment:
            raise ValueError
        host, port = parse_host(parts.hostname), parts.port or _PORTS[parts.scheme]
    except ValueError:
        shown = re.sub(r"([?#]).*", r"\1...", url, flags=re.DOTALL)  # a query may hold a key
        raise ValueError(
            f"{shown!r} is not a server's URL; write 'http://host:8000', 'https://host/prefix', "
            "or 'http://[::1]:8000' for IPv6"
        ) from None
    prefix = parts.path.rstrip("/").removesuffix("/v1")  # as an OpenAI client is given it
    return parts.scheme, host, port, quote(prefix, safe="/%:@=+,")
