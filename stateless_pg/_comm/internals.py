"""What the layers above need of a communicator, beyond its public calls.

Outside the class itself, only this module reads a communicator's private state.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from stateless_pg._comm.communicator import PyNcclCommunicator
from stateless_pg._comm.options import Options
from stateless_pg._comm.setup import connect
from stateless_pg._group import PeerMonitor
from stateless_pg._nccl.abi import UniqueId


class Internals:
    def __init__(self, comm: PyNcclCommunicator) -> None:
        self._comm, self._backend = comm, comm._backend
        self.gpu, self.monitor = self._backend.gpu, self._backend.monitor
        self.announce_root = self._backend.announce_root
        self.awaiting_root = self._backend.awaiting_root
        self.root_comes = self._backend.root_comes
        self.is_in_a_call = self._backend.lock.locked
        #: For a collective, or a `transfer`, that a layer above has refused by itself.
        self.note_refusal = comm._calls.refusals.note

    def ensure_ready(self, call: str) -> None:
        """Raise, without touching CUDA, unless `call` can make calls of its own now.

        It then comes after every asynchronous call, as it may copy tensors that those still use.
        """
        self._comm._calls.refuse_in_group(call)
        self._comm._calls.refuse_if_suspended(call)
        if closed := self._backend.closed:
            raise closed.error(call, self.monitor.label)
        with self._comm._after_all(call):
            pass

    @contextlib.contextmanager
    def doing(self, call: str) -> Iterator[None]:
        """So that `status` shows the user's call, and not the collective inside it."""
        self._backend.doing = call
        try:
            yield
        finally:
            self._backend.doing = None

    def own_group(self) -> None:
        """Have `destroy` close the group too."""
        self._comm._owns_group = True


def internals_of(comm: PyNcclCommunicator) -> Internals:
    if not isinstance(comm, PyNcclCommunicator):
        raise TypeError(f"comm must be a PyNcclCommunicator, not a {type(comm).__name__}")
    return Internals(comm)


def communicator_from_id(
    options: Options, monitor: PeerMonitor, unique_id: UniqueId
) -> PyNcclCommunicator:
    """Among ranks that run another project's. From any thread, `monitor.fail` ends its waits."""
    comm = PyNcclCommunicator._of(options, connect.start_by_id(options, monitor, unique_id))
    comm._plan.stock_peers = True
    return comm
