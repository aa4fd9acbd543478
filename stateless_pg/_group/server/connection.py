"""The server's end of a new connection, and of a lifeline: its buffers and its handshake."""

from __future__ import annotations

import fcntl
import hmac
import termios

from stateless_pg._core.text import printable
from stateless_pg._group.protocol import auth, framing
from stateless_pg._group.protocol.framing import Message, ProtocolError
from stateless_pg._group.protocol.messages import TICKET_BYTES
from stateless_pg._group.server.coordinator import Peer
from stateless_pg._group.server.data_connection import DataConnection
from stateless_pg._os import lifetime
from stateless_pg._os.sockets import AT_ONCE, Socket

MAX_UNSENT_BYTES = 1 << 24


class Connection:
    def __init__(self, accepted: Socket) -> None:
        self.socket = accepted
        self.parser = framing.Parser(framing.MAX_HANDSHAKE_FRAME_BYTES)
        self.peer: Peer | None = None
        self.data: DataConnection | None = None
        self.nonce = auth.new_nonce()
        self.unsent = bytearray(framing.PREAMBLE + framing.frame(["challenge", self.nonce]))
        self.awaits_room = False

    def greet(
        self, message: Message, token: bytes | None, about: dict[str, object]
    ) -> Peer | bytes:
        """Its peer if it is a lifeline. A data connection gives the challenge of its lifeline."""
        match message:
            case ["hello", bytes(proof), bytes(nonce), dict(fields)] if (
                len(nonce) == auth.NONCE_BYTES
            ):
                purpose = self._purpose(fields)
            case _:
                raise ProtocolError("a client sent a malformed greeting")
        if not hmac.compare_digest(proof, auth.proof(token, "member", self.nonce, nonce)):
            problem = "this process has a token, but the server has none"
            if token:
                problem = "the token is wrong" if proof else "the server requires a token"
            self.queue(["denied", problem])
            raise ProtocolError(f"a client was denied: {problem}")
        self.parser.limit = framing.MAX_FRAME_BYTES
        self.queue(["welcome", auth.proof(token, "server", self.nonce, nonce), about])
        return purpose

    def _purpose(self, fields: dict[str, object]) -> Peer | bytes:
        match fields:
            case {"data_of": bytes(challenge)}:
                # Much may be on its way to a member that is frozen, which must not count as dead.
                self.socket.probe_when_idle()
                return challenge
            case {
                "host": str(host),
                "pid": int(pid),
                "machine": str(machine),
                "process": str(identity),
                "keepalive": float(keepalive),
                "ticket": bytes(ticket),
                "repeating": bool(repeating),
            } if 1 <= keepalive <= 86400 and len(ticket) == TICKET_BYTES:
                self.socket.keep_alive(keepalive)
                hosting = identity == lifetime.identity()
                return Peer(printable(host[:255]), pid, machine, hosting, ticket, repeating)
        raise ProtocolError("a client sent a malformed greeting")

    def turn_away(self, message: Message) -> None:
        """Say this in place of the challenge, and hang up."""
        self.unsent = bytearray(framing.PREAMBLE + framing.frame(message))
        self.flush()
        self.socket.close()

    def queue(self, message: Message) -> None:
        self.unsent += framing.frame(message)

    def send(self, data: bytes) -> bool:
        """Whether it all went at once. What did not is left for `flush`."""
        sent = 0
        if not self.unsent:
            try:
                sent = self.socket.send(data, AT_ONCE)
            except OSError:
                sent = 0
            if sent == len(data):
                return True
        self.unsent += data[sent:]
        return False

    def in_transit(self) -> bool:
        """Whether closing could lose what was sent: a reset discards all that is unacknowledged."""
        if self.unsent:
            return True
        try:
            if self.socket.getsockname()[0] == self.socket.getpeername()[0]:
                return False  # within a host nothing is lost, and acknowledgements are slow
            return any(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)))
        except OSError:
            return False

    def flush(self) -> None:
        """Send what fits. The next read finds any failure, after the peer's last words."""
        try:
            del self.unsent[: self.socket.send(self.unsent, AT_ONCE)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()
