"""The HTTP port, which asks for no token. An input is where to cut a request, and the request."""

import contextlib
import unittest.mock

import h11

from stateless_pg._group.server import monitoring

from .oracle import Target
from .server import Listener, new_coordinator

_LINES = [b"GET /metrics", b"GET /healthz/?a=b", b"HEAD /metrics", b"CONNECT h:1", b"PUT /metrics"]
_HEADERS = [
    b"Accept: application/openmetrics-text;version=1.0.0;escaping=allow-utf-8,text/plain;q=0.5",
    b"Content-Length: 3",
    b"Transfer-Encoding: chunked",
    b"Expect: 100-continue",
    b"Connection: Upgrade\r\nUpgrade: h2c",
    b" folded",
]


def run(data):
    """Returns the answer, which must be whole if there is one."""
    listener, coordinator, answer = Listener(), new_coordinator()[0], b""
    with unittest.mock.patch.object(monitoring, "listen_at", lambda *_: listener):
        port = monitoring.Monitoring(None)
    with contextlib.closing(port), listener.connect() as client:
        port.serve(coordinator, 0.0)
        cut, request = sum(data[:1]), data[1:]
        with contextlib.suppress(BlockingIOError, ConnectionError):
            for piece in (request[:cut], request[cut:]):
                with contextlib.suppress(ConnectionError):
                    client.sendall(piece)
                port.serve(coordinator, 0.0)
            answer = client.recv(1 << 16)
    if answer:
        reader = h11.Connection(h11.CLIENT)
        method = "HEAD" if request.startswith(b"HEAD ") else "GET"
        reader.send(h11.Request(method=method, target="/", headers=[("Host", "h")]))
        reader.receive_data(answer)
        assert type(reader.next_event()) is h11.Response
        while type(event := reader.next_event()) is h11.Data:
            pass
        assert type(event) is h11.EndOfMessage and not reader.trailing_data[0]
    return answer


def seeds():
    heads = [b"%b HTTP/1.1\r\nHost: h\r\n%b" % pair for pair in zip(_LINES, _HEADERS, strict=False)]
    return [b"\x09" + head + b"\r\n\r\n" for head in [b"GET /healthz HTTP/1.0", *heads]]


def mutate(data, mutator):
    if mutator.one_in(4):
        line, _, rest = data.partition(b"\r\n")
        return b"\r\n".join([line, mutator.rng.choice(_HEADERS), rest])
    return mutator.flip(data)


TARGET = Target(run, seeds, mutate, base_bytes=1 << 20)
