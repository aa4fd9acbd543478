"""The server's side of lifelines: the real switchboard and coordinator, over socket pairs."""

import contextlib
import functools
import json
import os
import socket
import types

from stateless_pg._group.protocol import auth, framing
from stateless_pg._group.server.event_loop import EventLoop

from . import conversations, object_store, script
from .conversations import GROUP_ID, NONCE, PROOF, WITH_TOKEN
from .oracle import Target

_PEERS = 6
_TOKEN = b"token"


class _Accepted(socket.socket):
    def keep_alive(self, seconds):
        assert 1 <= seconds <= 86400  # what TCP's options can hold


class _Listener:
    def __init__(self):
        self._descriptor = os.eventfd(0)

    def connect(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._waiting = _Accepted(fileno=theirs.detach())
        os.eventfd_write(self._descriptor, 1)
        return ours

    def take_connection(self):
        os.eventfd_read(self._descriptor)
        return self._waiting

    def fileno(self):
        return self._descriptor

    def close(self):
        os.close(self._descriptor)
        self._descriptor = -1


class _Store:
    endpoint = types.SimpleNamespace(port=1)

    def fetch(self, key, size):
        return object_store.gathered() if size == len(object_store.gathered()) else None

    def delete(self, keys):
        assert all(key.encode().find(b"/") == len(GROUP_ID) for key in keys)

    delete_under = delete

    def empty_queue(self, name):
        assert name.find(b"/") == len(GROUP_ID)


class _Client:
    def __init__(self, connected):
        self.socket = connected
        self.heard = []
        self._parser = framing.Parser()

    def listen(self):
        """Whatever a client sends, no other may be sent what a member's parser would refuse."""
        with contextlib.suppress(BlockingIOError, ConnectionResetError):
            while data := self.socket.recv(1 << 16):
                self.heard += self._parser.feed(data)


class Bench:
    """A server that takes a turn only when it is told to."""

    def __init__(self, token):
        self.clients = {}
        self._token = token
        self._listener = _Listener()
        self._wakeup_read = os.eventfd(1)  # rings for ever, so that a turn never waits
        self._loop = EventLoop(self._listener, _Store(), token, self._wakeup_read)

    def play(self, steps):
        for who, data in script.pieces(each._replace(who=each.who % _PEERS) for each in steps):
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
        told = [
            m[2] for client in self.clients.values() for m in client.heard if m[:2] == ["ok", 0]
        ]
        return next((terms["id"] for terms in reversed(told) if terms), GROUP_ID)

    def close(self):
        self._loop.close()
        os.close(self._wakeup_read)
        for client in self.clients.values():
            client.listen()
            client.socket.close()

    def _send(self, who, data):
        if who not in self.clients:
            self.clients[who] = _Client(self._listener.connect())
            self._loop.turn()
        client = self.clients[who]
        if GROUP_ID.encode() in data:
            data = data.replace(GROUP_ID.encode(), self.group_id().encode())
        if PROOF in data and self._token:
            client.listen()
            data = data.replace(PROOF, auth.proof(self._token, "member", client.heard[0][1], NONCE))
        with contextlib.suppress(BrokenPipeError):
            client.socket.sendall(data)
        self._loop.turn()


def bench_for(steps):
    return contextlib.closing(Bench(_TOKEN if steps and steps[0].cut & WITH_TOKEN else None))


def run(data):
    steps = script.read(data)
    with bench_for(steps) as bench:
        bench.play(steps)
        json.dumps(bench.status(), allow_nan=False)
        for who in list(bench.clients):
            bench.hang_up(who)
        assert bench.status() == [], "a group outlived its members"


@functools.cache
def seeds():
    return [script.write(s) for s in conversations.all_conversations(len(object_store.gathered()))]


# A few bytes may ask for a group of 16,384, whose missing ranks each peer and the status then list.
TARGET = Target(run, seeds, script.mutate, base_bytes=16 << 20)
