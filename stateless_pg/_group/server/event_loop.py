"""Carries messages between the lifelines and the coordinator. One thread runs it."""

from __future__ import annotations

import itertools
import logging
import select
from collections import deque
from collections.abc import Iterator
from time import monotonic

from stateless_pg._core.text import printable
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.framing import Message
from stateless_pg._group.protocol.messages import GO, GO_FRAME
from stateless_pg._group.server.connection import MAX_UNSENT_BYTES, Connection
from stateless_pg._group.server.coordinator import Coordinator, Peer
from stateless_pg._os import descriptors
from stateless_pg._os.sockets import Socket
from stateless_pg._store.torch_store import StoreHost

MAX_HANDSHAKES = 1024
HANDSHAKE_SECONDS = 10.0

_RETRY_ACCEPT_SECONDS = 0.1
#: Kept from lifelines, so that the store has some.
_LAST_DESCRIPTORS = 8
#: Spent keys are deleted together, this long after the first of them.
_TICK_SECONDS = 0.02
#: A write can reach the store after its member's departure has reached the coordinator. So the
#: keys of a group that ended untidily are searched for again, this much later.
_SECOND_SEARCH_SECONDS = 1.0
_EVENTS_AT_ONCE = 1024
_ROOM = select.EPOLLOUT
_log = logging.getLogger("stateless_pg.server")


class EventLoop:
    def __init__(
        self, listener: Socket, store: StoreHost, token: bytes | None, wakeup: int
    ) -> None:
        """`wakeup` is a descriptor that ends `turn` when it becomes readable."""
        limit = descriptors.limit()
        self.coordinator = Coordinator(limit, store.fetch)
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
        self._reserve = descriptors.Reserve()
        self._accept_again_at: float | None = None
        self._delete_at: float | None = None
        self._searches: deque[tuple[float, tuple[str, ...]]] = deque()
        self._draining = False  # an acknowledgement wakes nobody, so it is polled for
        self._now = monotonic()
        self._last_frame = b""
        self._last_message: Message = []
        self._connections: dict[int, Connection] = {}
        self._of_peer: dict[Peer, Connection] = {}
        # When each connection that is in no group yet must be gone, oldest first.
        self._handshakes: dict[Connection, float] = {}
        # The messages of each connection from its first `expire` of this turn on.
        self._overdue: list[tuple[Connection, Iterator[Message]]] = []

    def turn(self) -> None:
        """Wait for something to happen, and deal with it."""
        timed = self._handshakes or self._accept_again_at or self._delete_at or self._searches
        polled_at = self._now
        ready = self._poller.poll(_TICK_SECONDS if timed or self._draining else -1, _EVENTS_AT_ONCE)
        self._now = monotonic()
        for descriptor, events in ready:
            if connection := self._connections.get(descriptor):
                if events & _ROOM:
                    self._flush(connection)
                if events != _ROOM and descriptor in self._connections:
                    self._read(connection)
            elif descriptor == self._listener.fileno():
                self._accept()
                self._reserve.refill()
        # Last, or a server that was held up would blame ranks whose arrivals it has yet to read.
        while self._overdue:
            self._deliver(*self._overdue.pop(0), may_defer=False)
        if self._handshakes or self._accept_again_at:
            self._mind_timers(polled_at)
        out = self.coordinator.out
        if out.messages:
            self._send_answers()
        if out.spent_prefixes or (out.spent_keys and self._now >= (self._delete_at or 0)):
            self._delete_spent()
        if self._searches and self._now >= self._searches[0][0]:
            self._store.delete_under(self._searches.popleft()[1])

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
            # These go first, or the store would take the reserve for one of them.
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
                if not connection.peer or connection in self._handshakes:
                    self._introduce(connection, message)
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

    def _introduce(self, connection: Connection, message: Message) -> None:
        if connection.peer is None:
            peer = connection.greet(message, self._token, self._store.endpoint.port)
            self._of_peer[peer] = connection
            self._flush(connection)
            return
        self.coordinator.receive(connection.peer, message, self._now)
        if self.coordinator.is_placed(connection.peer):
            del self._handshakes[connection]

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

    def _delete_spent(self) -> None:
        out = self.coordinator.out
        if out.spent_prefixes:
            prefixes = tuple(out.spent_prefixes)
            self._store.delete_under(prefixes)
            self._searches.append((self._now + _SECOND_SEARCH_SECONDS, prefixes))
            out.spent_prefixes.clear()
            while out.spent_queues:
                self._store.empty_queue(out.spent_queues.pop())
        if out.spent_keys and not self._delete_at:
            self._delete_at = self._now + _TICK_SECONDS
        elif self._delete_at and self._now >= self._delete_at:
            self._delete_at = None
            self._store.delete(out.spent_keys)
            out.spent_keys.clear()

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
            self.coordinator.leave(connection.peer, how)
        self.changed = True

    def _hang_up(self, connection: Connection) -> None:
        if self._connections.pop(connection.socket.fileno(), None):
            connection.flush()
            self._poller.unregister(connection.socket)
            self._handshakes.pop(connection, None)
            if connection.peer:
                del self._of_peer[connection.peer]
            connection.socket.close()
