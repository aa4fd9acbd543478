"""Run a rendezvous server until SIGTERM or Ctrl-C.

It prints its address on stdout and logs on stderr. Set STATELESS_PG_TOKEN to require a token.
"""

from __future__ import annotations

import argparse
import logging
import resource
import signal

from stateless_pg import RendezvousServer
from stateless_pg._group import server_of

_log = logging.getLogger("stateless_pg")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to bind (%(default)s)")
    parser.add_argument("--port", default="0", help="where members join; 0, the default, for any")
    parser.add_argument("--store-port", default="0", help="pin the store's port, for a firewall")


def run(options: argparse.Namespace) -> int:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _log.setLevel(logging.INFO)
    # Each member takes two descriptors, and the usual soft limit is only 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    with RendezvousServer(options.host, options.port, store_port=options.store_port) as server:
        running = server_of(server)
        _log.info("the store is at %s", running.store.endpoint)
        if not running.token and not running.endpoint.is_loopback:
            _log.warning("anyone who reaches this server can use it; set STATELESS_PG_TOKEN")
        print(f"listening on {server.address}", flush=True)
        while not received:
            if not running.runs_for(0.1):
                return 1  # it has logged why
        _log.info("stopping on %s", signal.Signals(received[0]).name)
    return 0
