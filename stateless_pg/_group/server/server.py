"""A running server: a TCPStore and a coordinator on one thread, and when they stop."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import socket
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stateless_pg._core.deadline import Deadline, seconds_from_env
from stateless_pg._core.failure import EXITING, Failure, abort_reason
from stateless_pg._group.server.coordinator import Coordinator, Storage
from stateless_pg._group.server.event_loop import EventLoop
from stateless_pg._group.server.monitoring import Monitoring
from stateless_pg._os import descriptors, lifetime, memory, sockets
from stateless_pg._os.address import Endpoint, parse_address
from stateless_pg._os.listening import listen_at
from stateless_pg._os.threads import Event, Thread
from stateless_pg._store.private import PrivateStore

_IDLE_SECONDS = 2.0
_LINGER_SECONDS = 10.0
#: A wait that the caller did not ask for is explained once it has lasted this long.
_EXPLAIN_AFTER_SECONDS = 1.0
_DESCRIPTORS_TO_START = 32
_log = logging.getLogger("stateless_pg.server")


class Service(NamedTuple):
    """The options of a server that belongs to no rank."""

    resume_within: float = 0.0
    http_port: int | None = None


class ServerRef:
    """Keeps a server listening until it is released or collected."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.key = object()

    def release(self) -> None:
        self.server.drop(self.key)


class Server:
    """Runs while somebody holds it or a group uses it, then until its members need it no more.

    Made and launched under the fork lock.
    """

    def __init__(
        self, listener: sockets.Socket, token: bytes | None, service: Service | None = None
    ) -> None:
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(listener)
            #: How long an exit waits for those who still use it, and at most for a delivery.
            self._linger = seconds_from_env("STATELESS_PG_LINGER", _LINGER_SECONDS, least=0)
            self._longest_delivery = seconds_from_env("STATELESS_PG_LINGER", math.inf, least=0)
            #: How long it waits for them after a program that has not ended by an exception.
            self.patient_linger = self._linger
            self._undelivered: list[tuple[str, float]] = []
            self.endpoint = listener.local
            self.token = token
            self.embedded = service is None
            #: Why it could not run, if it could not.
            self.error: Exception | None = None
            self.store = PrivateStore()
            on_failure.callback(self.store.close)
            resume_within, http_port = service or Service()
            monitoring = (
                None if http_port is None else Monitoring(self.endpoint.with_port(http_port))
            )
            self.http_endpoint = monitoring and monitoring.endpoint
            if monitoring:
                on_failure.callback(monitoring.close)
            storage = Storage(self.store.client, _store_limit())
            coordinator = Coordinator(descriptors.limit(), storage, resume_within)
            self._lock = threading.Lock()
            self._refs: dict[object, weakref.ref[ServerRef]] = {}
            self._listening = True
            self._stopping = False
            # Not Thread.join: before Python 3.13, an interrupt in it marks a live thread as ended.
            self._finished = Event()
            self._idle_waiters: set[Event] = set()
            self._commands: deque[Callable[[], object]] = deque()
            #: Taken by whoever is to close it: its thread, or a launch that failed first.
            self._close_owner = threading.Lock()
            self._wakeup_read, self._wakeup_write = map(
                on_failure.enter_context, socket.socketpair()
            )
            self._wakeup_read.setblocking(False)
            self._wakeup_write.setblocking(False)
            wakeup = self._wakeup_read.fileno()
            self._loop = EventLoop(listener, coordinator, self.store, token, wakeup, monitoring)
            on_failure.pop_all()

    def launch(self) -> ServerRef:
        """Start its thread, and return the first reference."""
        try:
            ref = self.acquire()
            assert ref is not None
            self._thread = Thread(target=self._run, name="stateless-pg-server", daemon=True)
            lifetime.track(self, lifetime.SERVERS)
            self._thread.start()
        except BaseException:
            if self._close_owner.acquire(False):
                self._end()
            else:
                self._post(self._refs.clear)
            raise
        return ref

    def acquire(self) -> ServerRef | None:
        """Keep it listening, unless it has stopped already."""
        with self._lock:
            if not self._listening:
                return None
            ref = ServerRef(self)
            key = ref.key
            self._refs[key] = weakref.ref(ref, lambda _: self.drop(key))
            return ref

    def drop(self, key: object) -> None:
        """Safe in a finaliser, as it takes no lock."""
        self._post(lambda: self._refs.pop(key, None))
        # Only now, as this cancels the reference's finaliser, which would swallow an interrupt.
        self._refs.pop(key, None)

    def wait_idle(self) -> None:
        """Wait until it has acted on what it was told, so that any port it gives up is free."""
        deadline, seen = Deadline(_IDLE_SECONDS), Event()
        self._idle_waiters.add(seen)
        try:
            # Posted from a command, the second runs a turn later: after the decision to stop.
            self._post(lambda: self._post(seen.set))
            if not self._stopping:
                seen.wait(deadline.remaining())
        finally:
            self._idle_waiters.discard(seen)
        if self._stopping:
            self.runs_for(deadline.remaining())

    def runs_for(self, seconds: float | None) -> bool:
        """Wait that long for it to end, and say whether it is still running."""
        if not self._finished.wait(seconds):
            return True
        if self._thread.is_alive():  # its launch may have failed
            self._thread.join()
        return False

    def stop(self) -> None:
        """End every group on it now."""
        self._stopping = True
        self._post(lambda: None)
        # Unbounded, but short: the interpreter aborts if it exits with this thread inside torch.
        # The thread may need the fork lock to get to its end, so its holder cannot wait for ever.
        self.runs_for(_IDLE_SECONDS if lifetime.holds_fork_lock() else None)

    def close_at_exit(self) -> None:
        self._post(self._refs.clear)
        if not abort_reason(sys.exc_info()[1] or getattr(sys, "last_value", None)):
            self._linger = self.patient_linger
        try:
            self._outlast_users()
        finally:
            self.stop()

    def _outlast_users(self) -> None:
        began, explained = time.monotonic(), False
        self._post(self._note_undelivered)
        while self.runs_for(_EXPLAIN_AFTER_SECONDS / 10):
            self._post(self._note_undelivered)
            waited, readers = time.monotonic() - began, self._undelivered
            owed = min(max((seconds for _, seconds in readers), default=0), self._longest_delivery)
            who = ", ".join(who for who, _ in readers)
            if waited >= max(self._linger, owed):
                if readers:
                    _log.warning(
                        "exiting after %.0f s, so %s will not get what was sent", waited, who
                    )
                return
            if readers and not explained and waited >= _EXPLAIN_AFTER_SECONDS:
                explained = True
                text = "this process holds the server, so it waits up to %g s to exit, until %s %s"
                _log.warning(text, max(self._linger, owed), who, "can fetch what was sent")
            elif not (readers or explained) and _LINGER_SECONDS <= waited < self._linger:
                explained = True
                text = "this process holds the server, so it waits up to %g s for the other ranks"
                _log.warning(text, self._linger)

    def _note_undelivered(self) -> None:
        self._undelivered = self._loop.coordinator.undelivered()

    def disown(self) -> None:
        self._listening, self._stopping = False, True
        self._refs.clear()
        self._lock = threading.Lock()
        self._finished = Event()
        self._finished.set()
        self.store.disown()
        self._loop.disown()
        self._wakeup_read.close()
        self._wakeup_write.close()

    def _post(self, command: Callable[[], object]) -> None:
        self._commands.append(command)
        with contextlib.suppress(OSError):  # it has stopped, or a wake-up is on its way already
            self._wakeup_write.send(b"!", socket.MSG_NOSIGNAL)

    def _run(self) -> None:
        if not self._close_owner.acquire(False):
            return
        try:
            self.store.start()
            while not self._stopping:
                self._loop.turn()
                if self._commands:
                    self._obey()
                if self._loop.changed or not self._listening:
                    self._loop.changed = False
                    self._review()
        except Exception as error:
            _log.exception("the rendezvous server at %s failed", self.endpoint)
            self.error = error
        finally:
            self._end()

    def _end(self) -> None:
        self._stopping = True
        with self._lock:
            self._listening = False
        try:
            self._refs.clear()
            self._loop.close()
            self.store.close()
            self._wakeup_read.close()
            self._wakeup_write.close()
        finally:
            lifetime.forget(self)
            self._finished.set()
            for seen in self._idle_waiters.copy():
                seen.set()

    def _obey(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wakeup_read.recv(4096)
        for _ in range(len(self._commands)):
            self._commands.popleft()()
        self._loop.changed = True

    def _review(self) -> None:
        with self._lock:
            if self._listening and not self._refs and not self._loop.coordinator.in_use():
                # Under the lock, so that whoever fails to hold it finds its port free.
                self._loop.stop_listening()
                self._listening = False
        if self._listening:
            return
        coordinator = self._loop.coordinator
        if not (coordinator.undelivered() or coordinator.has_transfers() or self._loop.sending()):
            self._stopping = True


def start(
    endpoints: Sequence[Endpoint], token: bytes | None, service: Service | None = None
) -> ServerRef:
    """A reference to a server. An embedded one that this process still runs there is used again."""
    for server in _running():
        if server.endpoint in endpoints:
            server.wait_idle()  # it may be on its way out, since dropping a group does not wait
    with lifetime.fork_lock:  # also makes two threads that start on one port find each other
        for server in _running():
            alike = service is None and server.embedded and server.token == token
            if alike and server.endpoint in endpoints and (ref := server.acquire()):
                return ref
        if lifetime.has_left_behind():
            raise Failure(EXITING)
        _require_descriptors()
        return Server(listen_at(endpoints, "port"), token, service).launch()


def start_on(given: socket.socket, token: bytes | None) -> ServerRef:
    """A reference to a new embedded server that takes over the caller's socket."""
    with lifetime.fork_lock:
        _require_descriptors()
        return Server(sockets.adopt_listener(given), token).launch()


def _store_limit() -> int:
    text = os.environ.get("STATELESS_PG_STORE_MIB", "").strip()
    if not text:
        return memory.limit() // 2
    if not text.isdecimal() or not int(text):
        raise ValueError(f"STATELESS_PG_STORE_MIB must be a whole number of MiB above 0: {text!r}")
    return int(text) << 20


def _require_descriptors() -> None:
    """Asked first, as torch's server can abort the process if it runs out while it starts."""
    if descriptors.free() < _DESCRIPTORS_TO_START:
        raise Failure(descriptors.own_shortage())


def wait_idle_at(endpoint: Endpoint) -> None:
    """For this process's servers that a client of `endpoint` may have reached."""
    for server in _running():
        if server.endpoint.port == endpoint.port:
            server.wait_idle()


def extend_linger(address: str, seconds: float) -> None:
    """For this process's server there, unless the user has set its linger."""
    for server in _running():
        if server.endpoint.port == parse_address(address)[1]:
            longest = max(server.patient_linger, seconds)
            server.patient_linger = seconds_from_env("STATELESS_PG_LINGER", longest, least=0)


def _running() -> list[Server]:
    return [each for each in lifetime.tracked() if isinstance(each, Server)]
