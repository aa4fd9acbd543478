"""Reaching a server, proving the token, and waiting there for a group to form."""

from __future__ import annotations

import contextlib
import hmac
import math
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from stateless_pg._core.deadline import GRACE, SLICE, Deadline, WatchfulDeadline
from stateless_pg._core.failure import EXITING, Cause, Failure, aborted, server_lost
from stateless_pg._core.text import describe_exception
from stateless_pg._group.client import board
from stateless_pg._group.client.data import DataConnection
from stateless_pg._group.client.lifeline import Lifeline, answer_slice
from stateless_pg._group.client.resumable import ResumableLifeline
from stateless_pg._group.protocol import auth, messages
from stateless_pg._group.protocol.framing import Message
from stateless_pg._group.protocol.messages import JOIN_REQUEST, TICKET_BYTES
from stateless_pg._os import descriptors, dial, lifetime, sockets
from stateless_pg._os.address import Endpoint
from stateless_pg._os.sockets import Socket

#: Where to look now, and what to ask there. ConnectionError means "not yet"; a Failure is final.
Locate = Callable[[], tuple[Sequence[Endpoint], Message]]

#: One attempt to connect. The kernel's own lasts minutes, in which nothing else would be noticed.
_CONNECT_SECONDS = 2.0
_HUNG_UP = "the server hung up before the group formed"
_GAVE_UP = Cause("closed", "the attempt to join was given up")


class _ServerFull(Failure):
    def __init__(self, limit: int) -> None:
        super().__init__(descriptors.shortage("the server's", limit, 0))
        self.limit = limit


@dataclass
class _Ticket:
    """The same for every attempt at one join."""

    mark: bytes = field(default_factory=lambda: secrets.token_bytes(TICKET_BYTES))
    was_used: bool = False


class _Joiner:
    """Withdraws at an exit, which a daemon thread's wait to join would otherwise hold up."""

    def __init__(self, lifeline: Lifeline) -> None:
        self._lifeline = lifeline

    def disown(self) -> None:
        """The socket is let go of by itself."""

    def close_at_exit(self) -> None:
        self._lifeline.close(EXITING, "exited")


@dataclass
class Joined:
    """A place in a group that has formed."""

    lifeline: Lifeline
    data: DataConnection
    endpoint: Endpoint
    membership: dict[str, Any]


def join_request(
    name: str, world_size: int, rank: int | None, deadline: Deadline, job: Mapping[str, str]
) -> Message:
    return ["join", name, world_size, rank, deadline.seconds, dict(job)]


def enter(
    locate: Locate,
    token: bytes | None,
    deadline: Deadline,
    hosts: Sequence[int],
    *,
    patient: bool = True,
    parent: Lifeline | None = None,
) -> Joined:
    """`hosts` is blamed if no server appears. Unless `patient`, it must be listening already."""
    pause, deadline = 0.002, WatchfulDeadline(deadline)
    request: Message = []
    ticket = _Ticket()
    board.is_allowed()  # a misspelt setting is refused before any peer counts on this rank
    while True:
        try:
            if lifetime.has_left_behind():
                raise Failure(EXITING)
            endpoints, request = locate()
            return _attempt(endpoints, request, token, deadline, hosts, ticket, parent)
        except _ServerFull as full:
            raise Failure(
                descriptors.shortage("the server's", full.limit, _need(request))
            ) from None
        except OSError as error:
            if descriptors.ran_out(error):
                raise Failure(descriptors.own_shortage(_need(request))) from None
            if not sockets.is_network_trouble(error):
                raise
            if not patient and isinstance(error, ConnectionRefusedError):
                raise Failure(server_lost("the server has closed", hosts)) from None
            if deadline.passed():
                if not patient:
                    locate()  # which raises if the server has gone, as that is then the cause
                text = f"timed out after {deadline.seconds:g} s: {explain(error)}"
                cause = Cause("timeout", text, hosts)
                if isinstance(error, ConnectionRefusedError | ConnectionResetError):
                    cause = _own_fault(cause, deadline, request)
                raise Failure(cause) from None
        time.sleep(min(pause, deadline.remaining()))
        pause = min(2 * pause, SLICE)


def announce_rival(
    endpoints: Sequence[Endpoint], name: str, token: bytes | None, seconds: float
) -> bool:
    """Fail the group `name` if it is forming where this rank 0 wanted to, and say if it was."""
    deadline = Deadline(0.0)  # so that a silent program costs only the grace
    with contextlib.suppress(Failure, OSError), contextlib.ExitStack() as cleanup:
        connected, _ = connect(endpoints, deadline, GRACE)
        lifeline = greet(connected, token, deadline, cleanup)
        lifeline.send(["rival", name, seconds])
        return lifeline.answer(JOIN_REQUEST, Deadline(0.0)) is True
    return False


def _attempt(
    endpoints: Sequence[Endpoint],
    request: Message,
    token: bytes | None,
    deadline: WatchfulDeadline,
    hosts: Sequence[int],
    ticket: _Ticket,
    parent: Lifeline | None,
) -> Joined:
    with contextlib.ExitStack() as on_failure:
        connected, endpoint = connect(endpoints, deadline, _CONNECT_SECONDS)
        lifeline = greet(connected, token, deadline, on_failure, ticket)
        is_behind = parent and (parent.server_id != lifeline.server_id or not parent.is_reachable)
        if parent and parent.resume_within and is_behind:
            raise ConnectionError("the group has yet to resume after a restart of its server")
        if lifeline.resume_within and request[0] == "join":
            _require_claims(request[1], endpoint, lifeline.server_id)
        # Before joining: once the group has formed, its host is free to stop listening.
        data = open_data(lifeline, endpoint, token, deadline)
        on_failure.callback(data.close)
        if lifeline.resume_within:
            lifeline = ResumableLifeline(lifeline)
        joiner = _Joiner(lifeline)
        on_failure.callback(lifetime.forget, joiner)
        try:
            lifetime.track(joiner, lifetime.MEMBERS)
            if lifetime.has_left_behind():
                raise Failure(EXITING)
            ticket.was_used = True
            lifeline.send(request)
            deadline.passed()  # to note any stop, as the wait below does not
            membership = messages.membership(lifeline.answer(JOIN_REQUEST, deadline))
        except Failure as failure:
            may_return = lifeline.resume_within or not lifeline.hosts
            if failure.cause is lifeline.lost is not EXITING and may_return:
                raise ConnectionResetError(_HUNG_UP) from None
            if failure.cause.kind == "timeout":
                cause = failure.cause._replace(ranks=failure.cause.ranks or hosts)
                raise Failure(_own_fault(cause, deadline, request)) from None
            raise
        except BaseException as error:
            # The server adds the rank, which is another if the group has just formed.
            lifeline.send(["fail", aborted(None, describe_exception(error)).to_wire()])
            raise
        finally:
            deadline.excuse_gap()
            lifetime.forget(joiner)
        on_failure.pop_all()
    lifeline.hosts = membership["hosts"]
    if lifeline.lost and lifeline.cause is lifeline.lost is not EXITING:
        lifeline.cause = lifeline.lost = lifeline.server_loss("has closed")
    return Joined(lifeline, data, endpoint, membership)


def _require_claims(name: str, endpoint: Endpoint, server_id: bytes) -> None:
    """Otherwise this join could be paired with another rank's repeat of the one before."""
    for each in lifetime.tracked():
        is_behind = getattr(each, "has_yet_to_claim", None)
        if is_behind and is_behind(name, endpoint, server_id):
            raise ConnectionError("the last group of this name has yet to resume after a restart")


def greet(
    connected: Socket,
    token: bytes | None,
    deadline: Deadline,
    cleanup: contextlib.ExitStack,
    ticket: _Ticket | None = None,
) -> Lifeline:
    lifeline = Lifeline(connected)
    cleanup.callback(lifeline.close, _GAVE_UP, "gave up")
    keepalive = dial.keepalive_seconds()
    connected.keep_alive(keepalive)
    _shake_hands(lifeline, token, deadline, _introduction(keepalive, ticket or _Ticket()))
    return lifeline


def open_data(
    lifeline: Lifeline, endpoint: Endpoint, token: bytes | None, deadline: Deadline
) -> DataConnection:
    connected, _ = connect([endpoint], deadline, _CONNECT_SECONDS)
    try:
        _shake_hands(Lifeline(connected), token, deadline, {"data_of": lifeline.challenge})
    except BaseException as error:
        connected.close()
        if isinstance(error, ConnectionResetError):
            text = f"{_HUNG_UP}; if it always does, the address may lead to several servers"
            raise ConnectionResetError(text) from None
        raise
    return DataConnection(connected)


def _shake_hands(
    line: Lifeline, token: bytes | None, deadline: Deadline, about: dict[str, Any]
) -> None:
    nonce = auth.new_nonce()
    match _next_mail(line, deadline):
        case ["challenge", bytes(challenge)]:
            line.send(["hello", auth.proof(token, "member", challenge, nonce), nonce, about])
        case ["full", int(limit)]:
            raise _ServerFull(limit)
        case _:
            raise _refused("the server's greeting is malformed")
    match _next_mail(line, deadline):
        case ["denied", str(problem)]:
            raise _refused(f"{problem}; give all the same token= or STATELESS_PG_TOKEN")
        case ["welcome", bytes(proof), fields] if hmac.compare_digest(
            proof, auth.proof(token, "server", challenge, nonce)
        ):
            match fields:
                case {"server": bytes(life), "resume": float(seconds)} if 0 <= seconds < math.inf:
                    line.challenge, line.server_id, line.resume_within = challenge, life, seconds
                    return
            raise _refused("the server's greeting is malformed")
    raise _refused("the server could not prove that it has the token")


def connect(
    endpoints: Sequence[Endpoint], deadline: Deadline, each: float
) -> tuple[Socket, Endpoint]:
    return dial.first_of(endpoints, each, deadline.out_of_grace, "; check the address and firewall")


def _next_mail(lifeline: Lifeline, deadline: Deadline) -> Message:
    lifeline.wait(lambda: lifeline.mail or deadline.passed(), deadline.at, answer_slice())
    lifeline.wait(lambda: lifeline.mail or deadline.out_of_grace(), math.inf)
    if lifeline.mail:
        return lifeline.mail.pop(0)
    if lifeline.protocol_error:
        raise _refused(f"what listens on the port cannot be joined: {lifeline.protocol_error}")
    if lifeline.lost:
        raise ConnectionResetError("something accepts connections on the port, but closes them")
    raise ConnectionError(
        "something accepts connections on the port, but stays silent; "
        "it is some other program, or the server's process is frozen"
    )


def _introduction(keepalive: float, ticket: _Ticket) -> dict[str, Any]:
    host, boot = socket.gethostname(), ""
    with contextlib.suppress(OSError):
        boot = lifetime.boot_id()
    return {
        "host": host,
        "pid": os.getpid(),
        "machine": f"{host} {boot}",
        "process": lifetime.identity(),
        "keepalive": keepalive,
        "ticket": ticket.mark,
        "repeating": ticket.was_used,
    }


def _own_fault(timeout: Cause, deadline: WatchfulDeadline, request: Message) -> Cause:
    """A rank that was stopped finds the others gone, because they have given up on it."""
    match request:
        case ["join", _, _, int(rank), *_] if gap := deadline.overslept():
            note = f"; but rank {rank} was itself stopped or held up for {gap:.1f} s of that time"
            return Cause("timeout", timeout.text + note, (rank,))
    return timeout


def _need(request: Message) -> int:
    """The most descriptors that the group which is asked for can take in one process."""
    match request:
        case ["join", _, int(size), *_]:
            return descriptors.PER_MEMBER * size
    return 0  # it is no larger than its parent, and the advice is at least twice the limit


def explain(error: OSError) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "nothing listens there; check that rank 0 or the server is up, and the address"
    return str(error)


def _refused(text: str) -> Failure:
    return Failure(Cause("rendezvous", text))
