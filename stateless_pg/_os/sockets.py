"""Sockets that never block for long, and that a forked child does not keep open."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import stat
from collections.abc import Callable, Iterator, Sequence

from stateless_pg._core.deadline import SLICE
from stateless_pg._os import lifetime
from stateless_pg._os.address import Endpoint

#: Called whenever a wait has lasted a slice. It ends the wait by raising.
Check = Callable[[], None]

# Plain ints, as combining enum flags takes microseconds.
AT_ONCE = int(socket.MSG_NOSIGNAL)
#: The kernel holds the data back until the next send, or for a fifth of a second.
WITH_THE_NEXT = AT_ONCE | int(socket.MSG_MORE)

_BACKLOG = 4096


class Socket(socket.socket):
    """A non-blocking TCP socket. A copy in a forked child would hide this process's death."""

    @classmethod
    def open(cls, family: int) -> Socket:
        with lifetime.fork_lock:
            made = cls(family, socket.SOCK_STREAM).track()
        # On outgoing sockets too: one that happens to get a server's port must not keep it out.
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return made

    @classmethod
    def adopt(cls, other: socket.socket) -> Socket:
        with lifetime.fork_lock:
            return cls(fileno=other.detach()).track()

    def track(self) -> Socket:
        lifetime.track_socket(self)
        self.setblocking(False)
        self.set_inheritable(False)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self

    def take_connection(self) -> Socket:
        with lifetime.fork_lock:
            return Socket.adopt(self.accept()[0])

    def close(self) -> None:
        super().close()
        lifetime.forget(self)

    def disown(self) -> None:
        super().close()

    @property
    def local(self) -> Endpoint:
        return Endpoint(self.family, self.getsockname())

    def keep_alive(self, seconds: float) -> None:
        """Fail within `seconds` of the other host's vanishing.

        The kernel starts its timer afresh when we send, so the worst case is a silence that has
        nearly run out, then a message that goes unanswered: each gets under half of the time.
        """
        probe = max(1, int(seconds / 10))
        self.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 330))

    def probe_when_idle(self) -> None:
        """Notice a vanished host in two minutes, but wait for ever on one that only stops reading.

        Connections inherit this from their listener.
        """
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
        self.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 6)

    def ready(self, event: int, seconds: float) -> bool:
        """Not a blocking `recv` with SO_RCVTIMEO, whose timer starts afresh at every signal."""
        poller = select.poll()
        try:
            poller.register(self, event)
        except ValueError:  # another thread closed it; the call that follows says so
            return True
        return bool(poller.poll(seconds * 1000))

    def wait(self, event: int, check: Check) -> None:
        while not self.ready(event, SLICE):
            check()

    def write(self, data: bytes | bytearray | memoryview, check: Check) -> None:
        while data:
            try:
                sent = self.send(data, AT_ONCE)
                data = memoryview(data)[sent:] if sent < len(data) else b""
            except BlockingIOError:
                check()
                self.wait(select.POLLOUT, check)

    def read_into(self, rest: memoryview, check: Check) -> None:
        while rest:
            self.wait(select.POLLIN, check)
            count = self.recv_into(rest)
            if not count:
                raise ConnectionResetError("the other end closed the connection")
            if rest := rest[count:]:
                check()


def is_network_trouble(error: OSError) -> bool:
    """Ours have an errno or are a ConnectionError. A signal handler's TimeoutError is neither."""
    return error.errno not in (None, errno.EMFILE) or isinstance(error, ConnectionError)


def connect(endpoint: Endpoint, check: Check) -> Socket:
    with contextlib.ExitStack() as on_failure:
        made = on_failure.enter_context(Socket.open(endpoint.family))
        code = made.connect_ex(endpoint.sockaddr)
        if code == errno.EINPROGRESS:
            made.wait(select.POLLOUT, check)
            code = made.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        # With nobody listening on a local port, the kernel can connect a socket to itself.
        if not code and made.getsockname() == made.getpeername():
            code = errno.ECONNREFUSED
        if code:
            raise OSError(code, os.strerror(code))
        on_failure.pop_all()
    return made


def listen(endpoints: Sequence[Endpoint]) -> Socket:
    """Listen on the first of a name's addresses that this host has."""
    for endpoint in endpoints[:-1]:
        try:
            return _listen(endpoint)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    return _listen(endpoints[-1])


def _listen(endpoint: Endpoint) -> Socket:
    with contextlib.ExitStack() as on_failure:
        made = on_failure.enter_context(Socket.open(endpoint.family))
        if endpoint.family == socket.AF_INET6:
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        made.bind(endpoint.sockaddr)
        made.listen(_BACKLOG)
        on_failure.pop_all()
    return made


def check_listen_socket(given: socket.socket) -> None:
    if not isinstance(given, socket.socket):
        raise TypeError(f"listen_socket must be a socket.socket, not {given!r}")
    is_tcp = given.family in (socket.AF_INET, socket.AF_INET6) and given.type == socket.SOCK_STREAM
    if not is_tcp or given.fileno() < 0 or given.getsockname()[1] == 0:
        raise ValueError("listen_socket must be an open TCP socket that is bound to a port")


def adopt_listener(given: socket.socket) -> Socket:
    given.listen(_BACKLOG)
    return Socket.adopt(given)


def close_inherited(is_ours: Callable[[socket.socket], bool]) -> None:
    """After a fork, put /dev/null over TCP sockets that torch gives us no handle on."""
    with open(os.devnull, "rb") as null:
        for descriptor in _open_sockets():
            with contextlib.suppress(OSError):
                if _is(is_ours, descriptor):
                    os.dup2(null.fileno(), descriptor, inheritable=False)


def shut_where(is_ours: Callable[[socket.socket], bool]) -> None:
    """End connections that torch may be closing too. A copy's number cannot be used again."""

    def shut(probe: socket.socket) -> bool:
        if is_ours(probe):
            probe.shutdown(socket.SHUT_RDWR)
        return True

    for descriptor in _open_sockets():
        with contextlib.suppress(OSError), lifetime.fork_lock:
            if _is(is_ours, descriptor):
                copy = os.dup(descriptor)
                try:
                    _is(shut, copy)
                finally:
                    os.close(copy)


def _open_sockets() -> Iterator[int]:
    with contextlib.suppress(FileNotFoundError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    yield descriptor


def _is(test: Callable[[socket.socket], bool], descriptor: int) -> bool:
    # SOCK_NONBLOCK keeps Python from changing the mode of a socket that is not ours.
    probe = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        is_tcp = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
        return is_tcp and test(probe)
    finally:
        probe.detach()
