"""Connecting to a stock peer, which may not be listening yet."""

from __future__ import annotations

import time

from stateless_pg._core.deadline import SLICE, Deadline, seconds_from_env
from stateless_pg._os import sockets
from stateless_pg._os.address import Endpoint, resolve
from stateless_pg._os.sockets import Check, Socket


class Unreachable(Exception):
    """No connection could be made."""


def dial(host: str, port: int, deadline: Deadline, check: Check, patient: bool) -> Socket:
    """Try each of the host's addresses once or, if `patient`, until the deadline."""
    keepalive = seconds_from_env("STATELESS_PG_KEEPALIVE", 30.0, least=5)
    while True:
        try:
            made = _first_of(resolve(host, port, deadline), deadline, keepalive, check)
        except OSError as error:
            if not sockets.is_network_trouble(error):
                raise
            if not patient or deadline.passed():
                raise Unreachable(f"it cannot be reached ({error})") from None
        else:
            made.keep_alive(keepalive)
            return made
        check()
        time.sleep(SLICE)


def _first_of(endpoints: list[Endpoint], deadline: Deadline, most: float, check: Check) -> Socket:
    # One address that drops packets must leave time for the others.
    seconds = min(most, deadline.remaining()) / len(endpoints)
    for endpoint in endpoints[:-1]:
        try:
            return _connect(endpoint, Deadline(seconds), check)
        except OSError as error:
            if not sockets.is_network_trouble(error):
                raise
    return _connect(endpoints[-1], Deadline(seconds), check)


def _connect(endpoint: Endpoint, deadline: Deadline, check: Check) -> Socket:
    def check_time() -> None:
        check()
        if deadline.passed():
            raise ConnectionError(f"{endpoint} does not answer")

    return sockets.connect(endpoint.reachable(), check_time)
