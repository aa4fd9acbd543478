"""Asking a server about its groups."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from stateless_pg._core.deadline import GRACE, Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.client import join
from stateless_pg._group.protocol import auth, messages
from stateless_pg._group.protocol.messages import JOIN_REQUEST
from stateless_pg._os.address import Endpoint, format_address, parse_address, resolve


def server_status(address: str, seconds: float) -> list[dict[str, Any]]:
    """Every group on the server at `address`, embedded or not."""
    host, port = parse_address(address)
    deadline = Deadline(seconds)
    try:
        return ask_status(resolve(host, port, deadline), auth.find_token(None), deadline)
    except (Failure, OSError) as error:
        cause = error.cause if isinstance(error, Failure) else Cause("rendezvous", str(error))
        raise cause.error("status", format_address(host, port)) from None


def ask_status(endpoints: Sequence[Endpoint], token: bytes | None, deadline: Deadline) -> list[Any]:
    with contextlib.ExitStack() as cleanup:
        try:
            share = (deadline.seconds + GRACE) / len(endpoints)
            connected, _ = join.connect(endpoints, deadline, share)
            lifeline = join.greet(connected, token, deadline, cleanup)
        except OSError as error:
            raise Failure(Cause("rendezvous", join.explain(error))) from None
        lifeline.send(["status"])
        lifeline.answer(JOIN_REQUEST, deadline)
    return messages.status(lifeline.mail)
