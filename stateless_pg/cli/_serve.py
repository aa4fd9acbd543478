"""Run a rendezvous server until SIGTERM or Ctrl-C.

It prints its address on stdout and logs on stderr. Set STATELESS_PG_TOKEN to require a token.
"""

from __future__ import annotations

import argparse
import logging
import signal

from stateless_pg import RendezvousServer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to bind (%(default)s)")
    parser.add_argument("--port", default="0", help="where members join; 0, the default, for any")
    parser.add_argument("--store-port", default="0", help="pin the store's port, for a firewall")


def run(options: argparse.Namespace) -> int:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("stateless_pg").setLevel(logging.INFO)
    received: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: received.append(number))
    with RendezvousServer(options.host, options.port, store_port=options.store_port) as server:
        print(f"listening on {server.address}", flush=True)
        while not received:
            if not server._server.runs_for(0.1):
                return 1  # it has logged why
        logging.getLogger("stateless_pg").info("stopping on %s", signal.Signals(received[0]).name)
    return 0
