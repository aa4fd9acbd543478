"""Connecting to a host by any of its addresses."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from stateless_pg._core.deadline import SLICE, Deadline, seconds_from_env
from stateless_pg._os import sockets
from stateless_pg._os.address import Endpoint, resolve
from stateless_pg._os.sockets import Check, Socket


class Unreachable(Exception):
    """No connection could be made."""


def keepalive_seconds() -> float:
    return seconds_from_env("STATELESS_PG_KEEPALIVE", 30.0, least=5)


def first_of(
    endpoints: Sequence[Endpoint], seconds: float, give_up: Callable[[], object], advice: str = ""
) -> tuple[Socket, Endpoint]:
    """Each gets `seconds`, so that one which drops packets leaves time for the others."""
    errors = []
    for endpoint in map(Endpoint.reachable, endpoints):
        turn = Deadline(seconds)

        def check(turn: Deadline = turn, endpoint: Endpoint = endpoint) -> None:
            if give_up() or turn.passed():
                raise ConnectionError(f"{endpoint} does not answer{advice}")

        try:
            return sockets.connect(endpoint, check), endpoint
        except OSError as error:
            if not sockets.is_network_trouble(error):
                raise
            errors.append(error)
    raise errors[0]


def dial(host: str, port: int, deadline: Deadline, check: Check, patient: bool) -> Socket:
    """Try each of the host's addresses once or, if `patient`, until the deadline."""
    keepalive = keepalive_seconds()
    while True:
        try:
            endpoints = resolve(host, port, deadline)
            share = min(keepalive, deadline.remaining()) / len(endpoints)
            made, _ = first_of(endpoints, share, check)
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
