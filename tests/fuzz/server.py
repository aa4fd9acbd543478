"""The server's side of both connections: the real event loop and coordinator, over socket pairs."""

import contextlib
import functools
import json
import math
import os
import socket
import types

from stateless_pg._group.protocol import auth, framing
from stateless_pg._group.server.coordinator import Coordinator, Storage
from stateless_pg._group.server.event_loop import EventLoop

from . import conversations, script
from .conversations import CHALLENGE, DATA, GROUP_ID, NONCE, PROOF, RESUMABLE, WITH_TOKEN
from .oracle import Target

_STORE_BYTES = 1 << 13
_TOKEN = b"token"


class _Accepted(socket.socket):
    def keep_alive(self, seconds):
        assert 1 <= seconds <= 86400  # what TCP's options can hold

    def probe_when_idle(self):
        """TCP's options do not apply."""


class Listener:
    local = None

    def __init__(self):
        self._descriptor = os.eventfd(0)

    def connect(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.latest = _Accepted(fileno=theirs.detach())
        os.eventfd_write(self._descriptor, 1)
        return ours

    def take_connection(self):
        os.eventfd_read(self._descriptor)
        return self.latest

    def fileno(self):
        return self._descriptor

    def close(self):
        os.close(self._descriptor)
        self._descriptor = -1


class _Store(dict):
    spent = ()

    def append(self, key, data):
        assert 0 <= key < 1 << 64
        self[key] = self.setdefault(key, b"") + bytes(data)

    def get(self, key, size):
        assert len(self[key]) == size
        return self[key]

    expect = get

    def delete(self, key, size):
        assert len(self.pop(key)) == size


def new_coordinator(resume_within=0):
    store = _Store()
    return Coordinator(1 << 16, Storage(store, _STORE_BYTES), resume_within), store


class _Client:
    def __init__(self, connected, accepted):
        self.socket, self.accepted = connected, accepted
        self.heard = []
        #: Once it is a data connection, each answer with its payload.
        self.answers = None
        self._parser = framing.Parser()
        self._unparsed = b""

    def listen(self):
        """Whatever a client sends, no other may be sent what a member's parser would refuse."""
        with contextlib.suppress(BlockingIOError, ConnectionResetError):
            while data := self.socket.recv(1 << 16):
                if self.answers is None:
                    self.heard += self._parser.feed(data)
                    continue
                self._unparsed += data
                begun = framing.split_data(self._unparsed)
                if begun and begun[1] == len(begun[2]):
                    self.answers.append((begun[0], begun[2]))
                    self._unparsed = b""


class Bench:
    """A server that takes a turn only when it is told to."""

    def __init__(self, token, resume_within):
        self.clients = {}
        self._token = token
        self._listener = Listener()
        self._wakeup_read = os.eventfd(1)  # rings for ever, so that a turn never waits
        self.coordinator, self.store = new_coordinator(resume_within)
        private = types.SimpleNamespace(client=self.store)
        self._loop = EventLoop(
            self._listener, self.coordinator, private, token, self._wakeup_read, None
        )

    def play(self, steps):
        for who, data in script.pieces(each._replace(who=each.who % (2 * DATA)) for each in steps):
            if data:
                self._send(who, data)
            else:
                self.hang_up(who)
        for client in self.clients.values():
            client.listen()

    def status(self):
        """What `stateless-pg status` would be told."""
        steps = [*conversations.hello(0, PROOF if self._token else b""), script.say(0, "status")]
        for _, data in script.pieces(steps):
            self._send("status", data)
        client = self.clients["status"]
        for _ in range(100):
            client.listen()
            if client.heard[-1] == ["ok", 0, None]:
                self.hang_up("status")
                return [fields for kind, fields, *_ in client.heard if kind in ("group", "member")]
            self._loop.turn()
        raise AssertionError(f"the server does not answer: {client.heard}")

    def hang_up(self, who):
        if client := self.clients.pop(who, None):
            client.listen()
            client.socket.close()
            self._loop.turn()

    def group_id(self):
        for client in self.clients.values():
            client.listen()
        heard = [message for client in self.clients.values() for message in client.heard]
        told = [m[2] for m in heard if m[:2] == ["ok", 0] and type(m[2]) is dict]
        return told[-1]["id"] if told else GROUP_ID

    def close(self):
        self._loop.close()
        os.close(self._wakeup_read)
        for client in self.clients.values():
            client.listen()
            client.socket.close()

    def _send(self, who, data):
        if who not in self.clients:
            self.clients[who] = _Client(self._listener.connect(), self._listener.latest)
            self._loop.turn()
        client = self.clients[who]
        if GROUP_ID.encode() in data:
            data = data.replace(GROUP_ID.encode(), self.group_id().encode())
        if PROOF in data and self._token:
            client.listen()
            data = data.replace(PROOF, auth.proof(self._token, "member", client.heard[0][1], NONCE))
        if CHALLENGE in data and (lifeline := self.clients.get(who % DATA)):
            lifeline.listen()
            data = data.replace(CHALLENGE, lifeline.heard[0][1])
        with contextlib.suppress(ConnectionError):
            client.socket.sendall(data)
        self._loop.turn()
        client.listen()
        if client.answers is None and client.accepted.fileno() in self._loop._with_data:
            client.answers = []


def bench_for(steps):
    options = steps[0].cut if steps else 0
    token = _TOKEN if options & WITH_TOKEN else None
    return contextlib.closing(Bench(token, 60 if options & RESUMABLE else 0))


def run(data):
    steps = script.read(data)
    with bench_for(steps) as bench:
        bench.play(steps)
        json.dumps(bench.status(), allow_nan=False)
        for who in list(bench.clients):
            bench.hang_up(who)
        bench.coordinator.tick(math.inf)  # a group that is being restored waits for its time
        assert bench.status() == [], "a group outlived its members"
        assert not (bench.store or bench.coordinator.shared.storage.used), "a value outlived them"


@functools.cache
def seeds():
    return list(map(script.write, conversations.all_conversations()))


# A few bytes may ask for a group of 16,384, whose missing ranks each peer and the status then list.
TARGET = Target(run, seeds, script.mutate, base_bytes=16 << 20)
