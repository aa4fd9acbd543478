"""Requests to an engine's server that run beside a collective, and can be given up at any moment.

Each goes straight to the server, whatever proxy the environment names: the tensors have to, and a
proxy would hide both this host's address and the server's death.
"""

from __future__ import annotations

import collections
import contextlib
import http.client
import json
import socket
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, urlsplit

from stateless_pg._core.deadline import SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import describe_exception, printable
from stateless_pg._os.address import format_address, parse_host
from stateless_pg._os.dial import Unreachable, dial
from stateless_pg._os.threads import Event, Thread

_PORTS = {"http": 80, "https": 443}
_LONGEST_ANSWER = 1 << 20
_LONGEST_QUOTE = 2000

#: By URL, how many errors of its own a server has answered any client of this process with.
_errors: collections.Counter[str] = collections.Counter()


class Server:
    """Where a server is, and how to speak to it."""

    def __init__(
        self, url: str, api_key: str | None, advise: Callable[[int, str], str | None]
    ) -> None:
        """`advise` says what to do about an answer with that status and text."""
        self.advise = advise
        scheme, self.host, self.port, self.prefix = _parse_url(url)
        self.url = f"{scheme}://{format_address(self.host, self.port)}{self.prefix}"
        #: Any thread may set it, to end the waits for this server.
        self.hindrance: Cause | None = None
        self.tls = ssl.create_default_context() if scheme == "https" else None
        # A connection for each request: the server closes idle ones when it likes.
        self.headers = {"Content-Type": "application/json", "Connection": "close"}
        if api_key is not None:
            if not isinstance(api_key, str):
                raise TypeError(f"api_key must be a string, not a {type(api_key).__name__}")
            if not (api_key and api_key.isascii() and api_key.isprintable()):
                raise ValueError("api_key must be printable ASCII, with no line break")
            self.headers["Authorization"] = f"Bearer {api_key}"

    @property
    def errors(self) -> int:
        return _errors[self.url]

    def check(self) -> None:
        if self.hindrance:
            raise Failure(self.hindrance)

    def post(self, route: str, seconds: float, body: object = None) -> dict[str, Any]:
        return Request(self, "POST", route, seconds, body).answer()

    def ask(self, route: str, seconds: float) -> dict[str, Any]:
        """Gives nothing if the server will not say."""
        try:
            return Request(self, "GET", route, seconds).answer()
        except Failure as failure:
            if failure.cause.kind != "aborted":
                raise
            return {}


class Request:
    """It is sent at once, from its own thread, which tells `on_failure` if it goes wrong.

    A `patient` one waits for the server to start listening.
    """

    def __init__(
        self,
        server: Server,
        method: str,
        route: str,
        seconds: float,
        body: object = None,
        *,
        on_failure: Callable[[Cause], object] = lambda cause: None,
        patient: bool = False,
    ) -> None:
        self._server = server
        self._name = f"{method} {server.prefix}{route}"
        self._seconds = seconds
        self._on_failure = on_failure
        self._given_up = False
        self._content: dict[str, Any] = {}
        self._done = Event()
        #: Why it failed, once it has.
        self.cause: Cause | None = None
        payload = None if body is None else json.dumps(body).encode()
        try:
            self._socket = dial(server.host, server.port, Deadline(seconds), server.check, patient)
        except Unreachable as error:
            if patient:
                text = f"timed out after {seconds:g} s waiting for the server: {error}"
                raise Failure(Cause("timeout", text)) from None
            raise Failure(self._loss(str(error))) from None
        #: This host's address, as the routing table chose it for that server.
        self.local = self._socket.local
        # The thread has a descriptor of its own, so ours can shut the connection down beneath it.
        copy = socket.fromfd(self._socket.fileno(), self._socket.family, socket.SOCK_STREAM)
        given = copy, method, server.prefix + route, payload
        self._thread = Thread(target=self._run, args=given, name="stateless-pg-http")
        self._thread.daemon = True
        try:
            self._thread.start()
        except BaseException:
            self.close()
            raise

    def answer(self) -> dict[str, Any]:
        """The clock starts now: until the caller has done its part, the server cannot answer."""
        deadline = Deadline(self._seconds)
        try:
            while not self._done.wait(SLICE):
                self._server.check()
                if deadline.passed():
                    text = (
                        f"the server did not answer {self._name} in {self._seconds:g} s; it is "
                        "slow, frozen, or stuck in an earlier transfer, so look at its log"
                    )
                    raise Failure(Cause("timeout", text))
        finally:
            self.close()
        if self.cause:
            raise Failure(self.cause)
        return self._content

    def failure_within(self, seconds: float) -> Cause | None:
        self._done.wait(seconds)
        return self.cause

    def close(self) -> None:
        self._given_up = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self, plain: socket.socket, method: str, path: str, payload: bytes | None) -> None:
        cause: Cause | None
        try:
            cause = self._judge(*self._converse(plain, method, path, payload))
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
            self.cause = cause
            self._on_failure(cause)
        self._done.set()

    def _converse(
        self, plain: socket.socket, method: str, path: str, payload: bytes | None
    ) -> tuple[int, str, bytes]:
        server = self._server
        with plain, contextlib.closing(http.client.HTTPConnection(server.host, server.port)) as web:
            plain.setblocking(True)
            web.sock = plain
            if server.tls:
                web.sock = server.tls.wrap_socket(plain, server_hostname=server.host)
            web.request(method, path, payload, server.headers)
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
        if status == 200 and isinstance(parsed, dict):
            self._content = parsed
            return None
        if status == 500:
            _errors[self._server.url] += 1
        said = printable(_message_in(parsed) or content.decode(errors="replace").strip())
        said = said[:_LONGEST_QUOTE] or "no text"
        text = f"the server answered {self._name} with {status} {printable(reason)}: {said}"
        advice = self._server.advise(status, said)
        return Cause("aborted", f"{text}; {advice}" if advice else text, (), said)

    def _loss(self, how: str) -> Cause:
        return Cause("lost", f"the server went away during {self._name}: {how}; see its log")


def _refusal(text: str) -> Cause:
    return Cause("aborted", text, (), text)


def _message_in(parsed: object) -> str | None:
    """The text in the shapes of error that vLLM and FastAPI give."""
    match parsed:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"detail": str(text)}:
            return text
    return None


def _parse_url(url: str) -> tuple[str, str, int, str]:
    if not isinstance(url, str):
        raise TypeError(f"url must be a string such as 'http://host:8000', not {url!r}")
    text = url.strip()
    if "@" in text.partition("://")[2 if "://" in text else 0].partition("/")[0]:
        raise ValueError("the URL cannot hold a user or a password; pass api_key")
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        if parts.scheme not in _PORTS or not parts.hostname or parts.port == 0:
            raise ValueError
        if parts.query or parts.fragment:
            raise ValueError
        host, port = parse_host(parts.hostname), parts.port or _PORTS[parts.scheme]
    except ValueError:
        raise ValueError(
            f"{url!r} is not a server's URL; write 'http://host:8000', 'https://host/prefix', "
            "or 'http://[::1]:8000' for IPv6"
        ) from None
    return parts.scheme, host, port, quote(parts.path.rstrip("/"), safe="/%:@=+,")
