"""torch's Gloo backend, by itself, among workers that run it in a process group."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stateless_pg._comm import announced_in, new_gloo, sever
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import printable
from stateless_pg._os import lifetime, threads
from stateless_pg._os.sockets import close_inherited
from stateless_pg._store.hosted import HostedStore, Under
from stateless_pg.integrations.sglang._link import SglangLink

#: Gloo's own timeouts come after ours.
_MARGIN_SECONDS = 5.0
_ADVICE = (
    "the workers and this process must reach each other on any port, and GLOO_SOCKET_IFNAME picks "
    "the interface on each side"
)


class GlooLink(SglangLink):
    backend = "gloo"
    _gloo: Any = None
    _keys: Under | None = None

    def _join(self, store: HostedStore, ip: str) -> None:
        keys = self._keys = Under(self._prefix("cpu"), store)
        size, seconds = self._monitor.world_size, self._options.seconds
        construct = functools.partial(new_gloo, keys, 0, size, ip, seconds + _MARGIN_SECONDS)
        with lifetime.fork_lock:
            lifetime.track_socket(self)
        made = self._wait(construct, f"waiting for the workers to connect; {_ADVICE}")
        if isinstance(made, str):
            raise Failure(Cause("rendezvous", f"Gloo could not connect ({made}); {_ADVICE}"))
        self._gloo = made

    def _broadcast(self, tensors: Sequence[Tensor]) -> None:
        def send() -> None:
            for tensor in tensors:
                self._gloo.broadcast(tensor, 0).wait()

        if problem := self._wait(send, "sending to the workers"):
            raise Failure(Cause("lost", f"a worker has exited or has left the group ({problem})"))

    def _wait(self, work: Callable[[], Any], what: str) -> Any:
        """Its result, or its error's text. If the wait is given up, `close` ends the work."""
        deadline = Deadline(self._options.seconds)

        def attempt() -> Any:
            try:
                return work()
            except RuntimeError as error:  # whose traceback would keep Gloo's sockets open
                return printable(str(error).partition("\n")[0])

        def check() -> None:
            if self._monitor.cause:
                raise Failure(self._monitor.cause)
            if deadline.passed():
                raise Failure(Cause("timeout", f"timed out after {deadline.seconds:g} s {what}"))

        return threads.run_interruptibly("gloo", attempt, check)

    def close(self) -> None:
        gloo, self._gloo = self._gloo, None
        try:
            if gloo:
                sever(gloo)
        finally:
            super().close()

    def disown(self) -> None:
        """A forked child would keep the workers waiting for a trainer that has died."""
        if self._gloo and self._keys:
            lifetime.leak(self._gloo)  # its destructor would join threads that the child lacks
            ends = set(map(announced_in, self._keys.seen))
            close_inherited(lambda s: s.getsockname()[:2] in ends or s.getpeername()[:2] in ends)
