"""A server in a process of its own, which a test ends and starts again on the same port."""

import signal
import socket
import threading

from stateless_pg import RendezvousServer
from stateless_pg._group.server.connection import Connection
from tests import support
from tests.support import DEADLINE, HOST, await_parent, eventually, tell


def pause():
    tell()
    return await_parent()


def is_resumed():
    """In a child: whether `await_parent` would return at once."""
    return support._to_parent.poll()


def around(children, action):
    """Do `action` while all the children are in `pause`."""
    for child in children:
        child.hear()
    action()
    for child in children:
        child.resume()


def _serve(port, options, prepare):
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    prepare()
    with RendezvousServer(HOST, port, **options):
        tell()
        stop.wait(4 * DEADLINE)


class Service:
    def __init__(self, crowd, resume_within=DEADLINE):
        self._crowd, self._options = crowd, {"resume_within": resume_within}
        # Bound but not listening, so that no connection can be given the port during an outage.
        self._holder = crowd.enter_context(socket.socket())
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind((HOST, 0))
        self.port = self._holder.getsockname()[1]
        self.address = f"{HOST}:{self.port}"

    def start(self, prepare=lambda: None, **options):
        self.child = self._crowd.start(_serve, self.port, self._options | options, prepare)
        self.child.hear()
        return self

    def stop(self, number=signal.SIGKILL):
        self.child.signal(number)
        self.await_end()

    def await_end(self):
        eventually(lambda: self.child.process.exitcode is not None, DEADLINE)

    def restart(self, number=signal.SIGKILL, **options):
        self.stop(number)
        self.start(**options)


def dying_at(is_fatal, count=1):
    """For `Service.start`: it dies just before it sends the `count`-th such frame."""

    def prepare():
        seen, send = [], Connection.send

        def fatal_send(connection, data):
            seen.extend([data] * bool(is_fatal(data)))
            if len(seen) == count:
                signal.raise_signal(signal.SIGKILL)
            return send(connection, data)

        Connection.send = fatal_send

    return prepare
