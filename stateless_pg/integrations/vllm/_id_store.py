"""Passing a unique id through a TCPStore, as vLLM's group does: as its host, or as a guest."""

from __future__ import annotations

import time
from concurrent.futures import Future

from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import describe_exception
from stateless_pg._os import lifetime, sockets, threads
from stateless_pg._os.dial import Unreachable, dial
from stateless_pg._os.sockets import Socket
from stateless_pg._store.client import GuestClient
from stateless_pg._store.torch_store import StoreHost, stalled
from stateless_pg.integrations.vllm import _pickled_id

_ID_KEY = "broadcast_from/0/0"
_LONGEST_PICKLE = 4096
_POLL_SECONDS = 0.01


class IdStore:
    """Rank 0's store. It is needed only until every rank has read the id."""

    def __init__(self, listener: Socket) -> None:
        self._host = StoreHost(listener)
        self._started: Future[None] = Future()
        self.endpoint = self._host.endpoint

    def post(self, unique_id: bytes, deadline: Deadline) -> None:
        def check() -> None:
            if deadline.passed():
                raise stalled(deadline, "the store did not start")

        lifetime.track(self, lifetime.SERVERS)  # only now is its owner sure to close it
        threads.run_interruptibly("store", self._start, check)  # torch may stall in a DNS look-up
        if error := self._started.exception():
            text = f"the store could not start: {describe_exception(error)}"
            raise Failure(Cause("rendezvous", text))
        self._host.set(_ID_KEY, _pickled_id.write(unique_id))

    def close(self) -> None:
        """Now, or as soon as a start that has stalled comes to an end."""
        self._started.cancel()
        self._started.add_done_callback(lambda _: self._stop())

    def close_at_exit(self) -> None:
        """Its owner is a call that is still running, and closes it."""

    def disown(self) -> None:
        self._host.disown()

    def _start(self) -> None:
        started = self._started
        if not started.set_running_or_notify_cancel():
            return
        try:
            self._host.start()
        except Exception as error:
            started.set_exception(error)
        else:
            started.set_result(None)

    def _stop(self) -> None:
        self._host.close()
        lifetime.forget(self)


def fetch(host: str, port: int, world_size: int, deadline: Deadline) -> bytes:
    """Be counted in a stock rank 0's store, and wait for the id that it then posts."""
    waiting_for = "the port accepts connections, but does not answer as a TCPStore does"

    def check() -> None:
        if deadline.passed():
            text = f"timed out after {deadline.seconds:g} s waiting for rank 0: {waiting_for}"
            raise Failure(Cause("timeout", text, [0]))

    try:
        connected = dial(host, port, deadline, check=lambda: None, patient=True)
    except Unreachable as error:
        text = f"timed out after {deadline.seconds:g} s waiting for rank 0: {error}"
        raise Failure(Cause("timeout", text, [0])) from None
    with connected:
        try:
            store = GuestClient(connected, check)
            if store.arrive() > world_size:
                text = (
                    f"its store has counted more than {world_size} ranks: the world sizes differ, "
                    "or the port belongs to an earlier group or to another program"
                )
                raise Failure(Cause("rendezvous", text))
            waiting_for = "it has posted no id, which it does once every rank has connected"
            # Asking for a key that is not there yet would make this kind of store hang up.
            while not store.has(_ID_KEY):
                check()
                time.sleep(_POLL_SECONDS)
            pickled = store.get(_ID_KEY, _LONGEST_PICKLE)
        except OSError as error:
            if not sockets.is_network_trouble(error):
                raise
            text = f"rank 0's store hung up ({error}); it has exited, or is not vLLM's"
            raise Failure(Cause("lost", text, [0])) from None
    unique_id = None if pickled is None else _pickled_id.read(pickled)
    if unique_id is None:
        text = "rank 0's first broadcast is not a unique id; it must make its communicator first"
        raise Failure(Cause("rendezvous", text, [0]))
    return unique_id
