"""Run a rendezvous server until SIGTERM or Ctrl-C.

It prints its address on stdout and logs on stderr. Set STATELESS_PG_TOKEN, or give --token-file,
to require a token.
"""

from __future__ import annotations

import argparse
import logging
import resource
import signal
from pathlib import Path

from stateless_pg import RendezvousServer
from stateless_pg._group import server_of

_log = logging.getLogger("stateless_pg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to bind (%(default)s)")
    parser.add_argument("--port", default="0", help="where members join; 0, the default, for any")
    parser.add_argument("--token-file", type=Path, help="read the token from this file")
    parser.add_argument("--http-port", help="serve /healthz and /metrics on this port")
    parser.add_argument(
        "--resume-within",
        type=float,
        metavar="SECONDS",
        help="let groups outlive a restart that takes no longer than this",
    )


def _read_token(path: Path) -> str:
    try:
        token = path.read_text("utf-8-sig").strip()
    except OSError as error:
        raise ValueError(f"cannot read the token from {path}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"the token in {path} must be UTF-8 text") from None
    if not token:
        raise ValueError(f"{path} holds no token")
    return token


def run(options: argparse.Namespace) -> int:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _log.setLevel(logging.INFO)
    # Each member takes two descriptors, and the usual soft limit is only 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    with RendezvousServer(
        options.host,
        options.port,
        token=options.token_file and _read_token(options.token_file),
        http_port=options.http_port,
        resume_within=options.resume_within,
    ) as server:
        running = server_of(server)
        if server.http_address:
            _log.info("/healthz and /metrics are at %s", server.http_address)
        if not running.token and not running.endpoint.is_loopback:
            _log.warning("anyone who reaches this server can use it; set STATELESS_PG_TOKEN")
        print(f"listening on {server.address}", flush=True)
        while not received:
            if not running.runs_for(0.1):
                return 1  # it has logged why
        _log.info("stopping on %s", signal.Signals(received[0]).name)
    return 0
