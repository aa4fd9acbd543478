"""A member's side: public calls, over sockets that play back what a server says."""

import contextlib
import errno
import functools
import socket
import unittest.mock
from collections import deque

from stateless_pg import StatelessError, StatelessProcessGroup
from stateless_pg._group.client.keeper import Keeper
from stateless_pg._group.client.lifeline import Lifeline
from stateless_pg._group.client.resumable import ResumableLifeline
from stateless_pg._group.client.status import server_status
from stateless_pg._group.protocol import framing
from stateless_pg._os import sockets
from stateless_pg.cli._status import _describe

from . import script, server
from .conversations import DATA, GROUP_ID, NONCE
from .mutator import unpack
from .oracle import Target
from .script import How, Step

#: A step's sender. The first step's also chooses between joining and asking for the status.
_COORDINATOR, _DATA, _STATUS = range(3)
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


class _DataLine(_Lifeline):
    """After its handshake, what it has is there at once."""

    _is_greeted = False

    def sendmsg(self, parts, *_):
        self._is_greeted = True
        return sum(map(len, parts))

    def recv(self, most):
        if not self._is_greeted:
            return super().recv(most)
        data = self.pieces.popleft() if self.pieces else b""
        if data[most:]:
            self.pieces.appendleft(data[most:])
        return data[:most]


@contextlib.contextmanager
def _with_no_restart():
    """A member that could resume still remembers what it hears, but has no thread to do so."""
    patch = unittest.mock.patch.object
    with patch(Keeper, "start", lambda _: None), patch(ResumableLifeline, "_end", Lifeline._end):
        yield


def run(data):
    """Returns what the calls returned, up to the first that failed."""
    steps = script.read(data)
    lines = []
    for kind in (_Lifeline, _DataLine):
        own = [s._replace(who=0) for s in steps if (s.who % 3 == _DATA) == (kind is _DataLine)]
        lines.append(kind(piece for _, piece in script.pieces(own)))
    unused = deque(lines)

    def open_socket(family):
        if not unused or lines[0].fileno() < 0:
            raise _NoMoreServers
        return unused.popleft()

    results = []
    calls = _ask_status if steps and steps[0].who % 3 == _STATUS else _take_part
    played_back = unittest.mock.patch.object(sockets.Socket, "open", open_socket)
    with played_back, _with_no_restart(), lines[0], lines[1], contextlib.suppress(_NoMoreServers):
        _attempt(calls, results)
    return results


def _attempt(call, *arguments):
    try:
        return call(*arguments)
    except StatelessError as error:
        assert all(type(rank) is int for rank in error.ranks), error.ranks
    except (ValueError, TypeError) as error:
        functions = list(_functions(error.__traceback__))
        if "decode" not in functions and functions[-1] != "add":
            raise  # only the codec's are documented, and that of adding to what is no number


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
        results.append(_attempt(_use_store, group))
        if (line := group._member.lifeline).resume_within:
            facts = line.memory.report()[1]
            for message in (line.memory.request(0.0), *facts, *line.memory.replay()):
                framing.frame(message)


def _use_store(group):
    store = group.store
    results = [store.get("a"), store.add("a", 2), store.compare_set("a", "3", "4")]
    results += [store.list_keys(), store.queue_pop("jobs"), store.num_keys()]
    assert all(map(isinstance, results, [bytes, int, bytes, list, bytes, int])), results
    return results


def _ask_status(results):
    results += [_describe(group) for group in server_status(_ADDRESS, 60)]


@functools.cache
def seeds():
    """What each client of the real server hears in each of the server's seeds."""
    scripts = {}
    for steps in map(script.read, server.seeds()):
        with server.bench_for(steps) as bench:
            bench.play(steps)
        for number, client in bench.clients.items():
            if number < DATA:
                who = _STATUS if any(m[0] == "group" for m in client.heard) else _COORDINATOR
                said = _said(who, client.heard)
                data = bench.clients.get(DATA + number)
                said += _said(_DATA, (data or client).heard[:2])
                for answer, payload in (data and data.answers) or ():
                    (value,) = unpack(payload) or [None]
                    said.append(script.transfer(_DATA, answer, value or payload))
                scripts[script.write(said)] = None
    full = [Step(_COORDINATOR, How.RAW, 0, framing.PREAMBLE), script.say(_COORDINATOR, "full", 64)]
    return [*scripts, script.write(full)]


def _said(who, messages):
    steps = (script.say(who, *_without_chance(message)) for message in messages)
    return [Step(who, How.RAW, 0, framing.PREAMBLE), *steps]


def _without_chance(value):
    match value:
        case ["challenge", _]:
            return ["challenge", NONCE]
        case ["welcome", proof, about] if proof:
            return ["welcome", NONCE * 2, _without_chance(about)]
        case list():
            return [_without_chance(item) for item in value]
        case dict():
            fixed = {"id": GROUP_ID, "seconds": 1.5, "server": bytes(8), "replaces": ["older"]}
            return {key: fixed.get(key) or _without_chance(item) for key, item in value.items()}
    return value


# A world of 16,384 may be announced, and a large body's first chunks need somewhere to go.
TARGET = Target(run, seeds, script.mutate, base_bytes=5 << 20)
