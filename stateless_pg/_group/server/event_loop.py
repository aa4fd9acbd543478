"""Carries messages between the server's connections and the coordinator. One thread runs it."""

from __future__ import annotations

import itertools
import logging
import secrets
import select
from collections.abc import Iterator
from time import monotonic

from stateless_pg._core.text import printable
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.framing import Message
from stateless_pg._group.protocol.messages import GO, GO_FRAME
from stateless_pg._group.server.connection import MAX_UNSENT_BYTES, Connection
from stateless_pg._group.server.coordinator import Coordinator, Peer
from stateless_pg._group.server.data_connection import DataConnection, HungUp
from stateless_pg._group.server.monitoring import Monitoring
from stateless_pg._os import descriptors
from stateless_pg._os.sockets import Socket
from stateless_pg._store.private import PrivateStore

#: A member has two under way at once, and after a restart all members come together.
MAX_HANDSHAKES = 4096
HANDSHAKE_SECONDS = 10.0

_RETRY_ACCEPT_SECONDS = 0.1
#: Kept from members, so that the rest of the process has some.
_LAST_DESCRIPTORS = 8
#: Spent keys are deleted together, this long after the first of them.
_TICK_SECONDS = 0.02
_WRITE_BACK_SECONDS = 0.25
_EVENTS_AT_ONCE = 1024
_ROOM = select.EPOLLOUT
_log = logging.getLogger("stateless_pg.server")


class EventLoop:
    def __init__(
        self,
        listener: Socket,
        coordinator: Coordinator,
        store: PrivateStore,
        token: bytes | None,
        wakeup: int,
        monitoring: Monitoring | None,
    ) -> None:
        """`wakeup` is a descriptor that ends `turn` when it becomes readable."""
        limit = descriptors.limit()
        self.coordinator = coordinator
        #: By the first, a member tells a restart from the loss of its own connection.
        self._about = {"server": secrets.token_bytes(8), "resume": float(coordinator.resume_within)}
        # Strangers must not be able to take the descriptors that members need.
        self._most_handshakes = min(MAX_HANDSHAKES, limit // 4)
        #: Set when a peer has come or gone, or may have. The owner clears it.
        self.changed = True
        self._listener = listener
        self._store = store
        self._token = token
        self._poller = select.epoll()
        self._poller.register(wakeup, select.EPOLLIN)
        self._poller.register(listener, select.EPOLLIN)
        self._monitoring = monitoring
        if monitoring:
            self._poller.register(monitoring, select.EPOLLIN)
        self._reserve = descriptors.Reserve()
        self._accept_again_at: float | None = None
        self._delete_at: float | None = None
        self._storage = coordinator.shared.storage
        self._write_back_at: float | None = None
        self._draining = False  # an acknowledgement wakes nobody, so it is polled for
        self._now = monotonic()
        self._last_frame = b""
        self._last_message: Message = []
        self._connections: dict[int, Connection] = {}
        self._of_peer: dict[Peer, Connection] = {}
        # The lifelines that have a data connection, by its descriptor, and those that may get one.
        self._with_data: dict[int, Connection] = {}
        self._by_challenge: dict[bytes, Connection] = {}
        # When each connection that is in no group yet must be gone, oldest first.
        self._handshakes: dict[Connection, float] = {}
        # The messages of each connection from its first `expire` of this turn on.
        self._overdue: list[tuple[Connection, Iterator[Message]]] = []

    def turn(self) -> None:
        """Wait for something to happen, and deal with it."""
        timed = self._handshakes or self._accept_again_at or self._delete_at
        timed = timed or self._write_back_at or self.coordinator.is_restoring
        polled_at = self._now
        ready = self._poller.poll(_TICK_SECONDS if timed or self._draining else -1, _EVENTS_AT_ONCE)
        self._now = monotonic()
        for descriptor, events in ready:
            if connection := self._connections.get(descriptor):
                if events & _ROOM:
                    self._flush(connection)
                if events != _ROOM and descriptor in self._connections:
                    self._read(connection)
            elif connection := self._with_data.get(descriptor):
                self._transfer(connection)
            elif descriptor == self._listener.fileno():
                self._accept()
                self._reserve.refill()
            elif self._monitoring and descriptor == self._monitoring.fileno():
                self._monitoring.serve(self.coordinator, self._now)
        # Last, or a server that was held up would blame ranks whose arrivals it has yet to read.
        while self._overdue:
            self._deliver(*self._overdue.pop(0), may_defer=False)
        if timed:
            self._mind_timers(polled_at)
        if self.coordinator.out.messages:
            self._send_answers()
        if not self._delete_at and self._store.client.spent:
            self._delete_at = self._now + _TICK_SECONDS
        if not self._storage.unwritten:
            self._write_back_at = None
        elif not self._write_back_at:
            self._write_back_at = self._now + _WRITE_BACK_SECONDS

    def sending(self) -> bool:
        """Whether an answer, which may hold an object, has yet to reach a member's host."""
        self._draining = any(each.in_transit() for each in self._connections.values())
        return self._draining

    def stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            if self._accept_again_at is None:
                self._poller.unregister(self._listener)
            self._accept_again_at = None
            self._listener.close()
            for connection in list(self._connections.values()):
                if not (connection.peer and self.coordinator.is_member(connection.peer)):
                    self._hang_up(connection)

    def close(self) -> None:
        self.stop_listening()
        for connection in list(self._connections.values()):
            connection.queue(["closing"])
            self._hang_up(connection)
        self.disown()

    def disown(self) -> None:
        self._poller.close()
        if self._monitoring:
            self._monitoring.close()
        self._reserve.release()

    def _accept(self) -> None:
        try:
            connection = Connection(self._listener.take_connection())
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            self._recover_from(error)
            return
        # Descriptors are given out lowest first, so a high one shows that few are left.
        limit = self.coordinator.descriptor_limit = descriptors.limit()
        if connection.socket.fileno() >= limit - _LAST_DESCRIPTORS or not descriptors.any_free():
            _log.error("turned a client away: %s", descriptors.own_shortage().text)
            connection.turn_away(["full", limit])
            return
        if len(self._handshakes) >= self._most_handshakes:
            self._drop(next(iter(self._handshakes)), "made way for a newer connection")
        self._connections[connection.socket.fileno()] = connection
        self._handshakes[connection] = monotonic() + HANDSHAKE_SECONDS
        self._poller.register(connection.socket, select.EPOLLIN)
        self._flush(connection)

    def _recover_from(self, error: OSError) -> None:
        """Free a descriptor, so that those who wait can at least be told that there are none."""
        if descriptors.ran_out(error):
            if self._handshakes:
                self._drop(next(iter(self._handshakes)), "made way for a newer connection")
                return
            if self._reserve.release():
                self._accept()
                return
        _log.error("cannot accept a connection: %s; raise the limit with ulimit -n", error)
        self._poller.unregister(self._listener)
        self._accept_again_at = monotonic() + _RETRY_ACCEPT_SECONDS

    def _mind_timers(self, now: float) -> None:
        if self._delete_at and now >= self._delete_at:
            self._delete_at = None
            self._store.client.flush()
        if self._write_back_at and now >= self._write_back_at:
            self._storage.write_back()
        self.coordinator.tick(now)
        if self._accept_again_at and now >= self._accept_again_at:
            self._accept_again_at = None
            self._poller.register(self._listener, select.EPOLLIN)
        while self._handshakes and next(iter(self._handshakes.values())) <= now:
            self._drop(next(iter(self._handshakes)), "stalled in its handshake")

    def _read(self, connection: Connection) -> None:
        try:
            data = connection.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except ConnectionResetError:
            data = b""
        except OSError:
            self._drop(connection, "stopped answering, so its host or the network is down")
            return
        if not data:
            self._drop(connection, "died")
            return
        peer, parser = connection.peer, connection.parser
        if peer and connection not in self._handshakes:
            # The members of a group mostly say the same, which need not be parsed each time.
            known = data == self._last_frame and parser.between_frames
            message = self._last_message if known else parser.single(data)
            if message and message[0] not in ("bye", "expire"):
                self._last_frame, self._last_message = data, message
                try:
                    self.coordinator.receive(peer, message, self._now)
                except ValueError as error:
                    self._expel(connection, error)
                return
        self._deliver(connection, parser.feed(data), may_defer=True)

    def _deliver(
        self, connection: Connection, messages: Iterator[Message], may_defer: bool
    ) -> None:
        try:
            for message in messages:
                if message[:1] == ["bye"]:
                    if type(message[-1]) is not str:
                        raise framing.ProtocolError("a client's farewell is malformed")
                    self._drop(connection, printable(message[-1][:1000]))
                    return
                if not connection.peer:
                    if not self._greet(connection, message):
                        return
                elif connection in self._handshakes:
                    self._introduce(connection, connection.peer, message)
                elif may_defer and message[:1] == ["expire"]:
                    self._overdue.append((connection, itertools.chain([message], messages)))
                    return
                else:
                    self.coordinator.receive(connection.peer, message, self._now)
        except ValueError as error:
            self._expel(connection, error)

    def _expel(self, connection: Connection, error: ValueError) -> None:
        _log.info("dropped a connection: %s", error)
        self._drop(connection, "broke the protocol")

    def _greet(self, connection: Connection, message: Message) -> bool:
        """Whether it is a lifeline. Otherwise its socket has passed to one, as data connection."""
        purpose = connection.greet(message, self._token, self._about)
        if isinstance(purpose, Peer):
            connection.peer = purpose
            self._of_peer[purpose] = self._by_challenge[connection.nonce] = connection
            self._flush(connection)
            return True
        if not (lifeline := self._by_challenge.pop(purpose, None)):
            connection.unsent.clear()
            raise framing.ProtocolError("a data connection's lifeline has gone, or is elsewhere")
        connection.flush()  # a new socket has room for a welcome
        descriptor = connection.socket.fileno()
        del self._connections[descriptor], self._handshakes[connection]
        lifeline.data = DataConnection(connection.socket)
        self._with_data[descriptor] = lifeline
        return False

    def _introduce(self, connection: Connection, peer: Peer, message: Message) -> None:
        self.coordinator.receive(peer, message, self._now)
        if self.coordinator.is_placed(peer):
            del self._handshakes[connection]

    def _transfer(self, lifeline: Connection) -> None:
        """One request at a time, so that a member can hold up only one answer."""
        data, peer, coordinator = lifeline.data, lifeline.peer, self.coordinator
        assert data and peer
        was_writing = data.is_writing
        try:
            if was_writing:
                data.flush()
            elif request := data.read(coordinator.largest_payload(peer)):
                data.answer(lambda: coordinator.transfer(peer, *request, self._now))
        except HungUp:
            self._close_data(lifeline)
            return
        except ValueError as error:
            self._expel(lifeline, error)
            return
        if data.is_writing != was_writing:
            self._poller.modify(data.socket, _ROOM if data.is_writing else select.EPOLLIN)

    def _close_data(self, lifeline: Connection) -> None:
        if data := lifeline.data:
            lifeline.data = None
            del self._with_data[data.socket.fileno()]
            self._poller.unregister(data.socket)
            data.socket.close()

    def _send_answers(self) -> None:
        out = self.coordinator.out
        while out.messages:  # dropping a peer that does not read can make more
            messages, out.messages = out.messages, []
            last, framed = GO, GO_FRAME
            for peer, message in messages:
                if not (connection := self._of_peer.get(peer)):
                    continue
                if message is not last:  # the members of a group are mostly told the same
                    last, framed = message, GO_FRAME if message is GO else framing.frame(message)
                if not connection.send(framed):
                    self._flush(connection)
                if message[0] == "error" and not self.coordinator.is_placed(peer):
                    self.changed = True
                    self._handshakes.setdefault(connection, monotonic() + HANDSHAKE_SECONDS)

    def _flush(self, connection: Connection) -> None:
        connection.flush()
        if not connection.unsent and not connection.awaits_room:
            return
        if len(connection.unsent) > MAX_UNSENT_BYTES:
            self._drop(connection, "stopped reading its lifeline")
        elif bool(connection.unsent) != connection.awaits_room:
            connection.awaits_room = not connection.awaits_room
            room = select.EPOLLOUT if connection.awaits_room else 0
            self._poller.modify(connection.socket, select.EPOLLIN | room)

    def _drop(self, connection: Connection, how: str) -> None:
        self._hang_up(connection)
        if connection.peer:
            self.coordinator.leave(connection.peer, how, self._now)
        self.changed = True

    def _hang_up(self, connection: Connection) -> None:
        if self._connections.pop(connection.socket.fileno(), None):
            connection.flush()
            self._poller.unregister(connection.socket)
            self._handshakes.pop(connection, None)
            if connection.peer:
                del self._of_peer[connection.peer]
                self._by_challenge.pop(connection.nonce, None)
            self._close_data(connection)
            connection.socket.close()
