"""A member's side: public calls, over sockets that play back what a server and its store say."""

import contextlib
import errno
import functools
import socket
import struct
import unittest.mock
from collections import deque

from stateless_pg import StatelessError, StatelessProcessGroup
from stateless_pg._group.client.status import server_status
from stateless_pg._group.protocol import framing
from stateless_pg._os import sockets
from stateless_pg._store.client import GET, PING
from stateless_pg.cli._status import _describe

from . import object_store, script, server
from .conversations import GROUP_ID, NONCE
from .oracle import Target
from .script import How, Step

#: A step's sender. The first step's also chooses between joining and asking for the status.
_COORDINATOR, _STORE, _STATUS = range(3)
_ADDRESS = "127.0.0.1:1"  # never dialled: every socket is a `_Playback`


class _NoMoreServers(Exception):
    """Ends a join that would try again until its deadline."""


class _Playback(sockets.Socket):
    """It is never connected, so that `poll` always finds it ready."""

    def __init__(self, pieces):
        super().__init__(socket.AF_UNIX)
        self.pieces = deque(pieces)

    def connect_ex(self, address):
        if not 0 <= address[1] <= 65535:
            raise OverflowError("connect_ex(): port must be 0-65535.")
        return 0 if address[1] else errno.ECONNREFUSED

    def getpeername(self):
        return "the server"

    def setsockopt(self, *_):
        """TCP's options do not apply."""

    def recv_into(self, buffer):
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Lifeline(_Playback):
    """Gives a piece only to a member that waits for it, as a real answer follows its request."""

    _tries = 0

    def send(self, data, flags):
        self._tries = 0
        return len(data)

    def recv(self, most):
        self._tries += 1
        if self._tries < 4:
            raise BlockingIOError
        self._tries = 0
        return self.pieces.popleft() if self.pieces else b""


class _StoreLine(_Playback):
    _unread = b""

    def send(self, data, flags):
        if data[0] == GET:
            value = self.pieces.popleft() if self.pieces else b""
            self._unread += struct.pack("=Q", len(value)) + value
        elif data[-5:] == bytes([PING]) + b"ping":
            self._unread += b"ping"
        return len(data)

    def recv(self, most):
        data, self._unread = self._unread[:most], self._unread[most:]
        return data


def run(data):
    """Returns what the calls returned, up to the first that failed."""
    steps = script.read(data)
    said = [step._replace(who=0) for step in steps if step.who % 3 != _STORE]
    lines = [
        _Lifeline(piece for _, piece in script.pieces(said)),
        _StoreLine(step.data for step in steps if step.who % 3 == _STORE),
    ]
    unused = deque(lines)

    def open_socket(family):
        if not unused or lines[0].fileno() < 0:
            raise _NoMoreServers
        return unused.popleft()

    results = []
    calls = _ask_status if steps and steps[0].who % 3 == _STATUS else _take_part
    played_back = unittest.mock.patch.object(sockets.Socket, "open", open_socket)
    with played_back, lines[0], lines[1], contextlib.suppress(_NoMoreServers):
        _attempt(calls, results)
    return results


def _attempt(call, *arguments):
    try:
        return call(*arguments)
    except StatelessError as error:
        assert all(type(rank) is int for rank in error.ranks), error.ranks
    except (ValueError, TypeError) as error:
        if "decode" not in _functions(error.__traceback__):
            raise  # only the codec's are documented


def _functions(trace):
    while trace:
        yield trace.tb_frame.f_code.co_name
        trace = trace.tb_next


def _take_part(results):
    with StatelessProcessGroup.join(_ADDRESS, "g", 2, 0, token=None) as group:
        assert 0 <= group.local_rank < group.world_size and 0 <= group.rank < group.world_size
        peer = (group.rank + 1) % group.world_size
        results.append(_attempt(group.barrier))
        results.append(_attempt(group.all_gather_obj, {"rank": 0}))
        if peer != group.rank:
            results.append(_attempt(group.broadcast_obj, None, peer))
            results.append(_attempt(group.send_obj, None, peer))
            results.append(_attempt(group.recv_obj, peer))
            results.append(_attempt(group.recv_obj, None))


def _ask_status(results):
    results += [_describe(group) for group in server_status(_ADDRESS, 60)]


@functools.cache
def seeds():
    """What each client of the real server hears in each of the server's seeds."""
    scripts = {}
    for steps in map(script.read, server.seeds()):
        with server.bench_for(steps) as bench:
            bench.play(steps)
        for client in bench.clients.values():
            messages = [_without_chance(message) for message in client.heard]
            who = _STATUS if any(m[0] == "group" for m in messages) else _COORDINATOR
            said = [
                Step(who, How.RAW, 0, framing.PREAMBLE),
                *(script.say(who, *m) for m in messages),
            ]
            scripts[script.write(said + [Step(_STORE, How.RAW, 0, object_store.single())] * 3)] = (
                None
            )
    full = [Step(_COORDINATOR, How.RAW, 0, framing.PREAMBLE), script.say(_COORDINATOR, "full", 64)]
    return [*scripts, script.write(full)]


def _without_chance(value):
    match value:
        case ["challenge", _]:
            return ["challenge", NONCE]
        case ["welcome", proof, port] if proof:
            return ["welcome", NONCE * 2, port]
        case list():
            return [_without_chance(item) for item in value]
        case dict():
            fixed = {"id": GROUP_ID, "seconds": 1.5}
            return {key: fixed.get(key) or _without_chance(item) for key, item in value.items()}
    return value


# A world of 16,384 may be announced, and a large body's first chunks need somewhere to go.
TARGET = Target(run, seeds, script.mutate, base_bytes=5 << 20)
