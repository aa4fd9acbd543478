"""A client written from docs/protocol.md alone, to say what no member would."""

import contextlib
import hmac
import os
import socket
import struct

import msgpack

from tests.support import DEADLINE

PREAMBLE = b"SPG\0\0\2"
NONCE = bytes(range(16))


def frame(message):
    body = msgpack.packb(message)
    return struct.pack("!I", len(body)) + body


def data_frame(message, payload=b""):
    body = msgpack.packb(message)
    return struct.pack("!II", len(body), len(payload)) + body + payload


def proof(token, role, challenge, nonce=NONCE):
    return hmac.digest(token, role + b"\0" + challenge + nonce, "sha256")


class RawClient(contextlib.AbstractContextManager):
    def __init__(self, address):
        host, _, port = address.rpartition(":")
        self.socket = socket.create_connection((host, int(port)), DEADLINE)
        self._stream = self.socket.makefile("rb")
        assert self._stream.read(len(PREAMBLE)) == PREAMBLE
        kind, self.challenge = self.receive()
        assert kind == "challenge"

    def __exit__(self, *_):
        self._stream.close()
        self.socket.close()

    def hello(self, given_proof=b"", host="raw"):
        about = {"host": host, "pid": 1, "machine": "raw", "process": "raw", "keepalive": 30.0}
        return self._greet(given_proof, about | {"ticket": os.urandom(8), "repeating": False})

    def hello_as_data_of(self, lifeline, given_proof=b""):
        return self._greet(given_proof, {"data_of": lifeline.challenge})

    def _greet(self, given_proof, about):
        self.socket.sendall(PREAMBLE + frame(["hello", given_proof, NONCE, about]))
        return self.receive()

    def ask(self, message, payload=b""):
        """On a data connection: the answer and its payload, or None once the server has hung up."""
        try:
            self.socket.sendall(data_frame(message, payload))
            head = self._stream.read(8)
        except ConnectionError:
            return None
        if not head:
            return None
        length, size = struct.unpack("!II", head)
        return msgpack.unpackb(self._stream.read(length)), self._stream.read(size)

    def send(self, *message):
        self.socket.sendall(frame(list(message)))

    def receive(self):
        """The next message, or None once the server has hung up."""
        try:
            head = self._stream.read(4)
        except ConnectionResetError:
            return None
        return msgpack.unpackb(self._stream.read(int.from_bytes(head, "big"))) if head else None

    def rest(self):
        return list(iter(self.receive, None))
