"""The ranks of one host, as a communicator of the host library. Ranks have the group's numbers."""

from __future__ import annotations

import re
from collections.abc import Callable

from torch import Tensor

from stateless_pg._comm.backends.gloo.hosts import Hosts
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure, timed_out
from stateless_pg._core.text import name_ranks
from stateless_pg._group import Bootstrap
from stateless_pg._nccl.abi import DataType, Diagnosis, Result
from stateless_pg._nccl.handle import Handle
from stateless_pg._nccl.library import NCCLLibrary, binding_of

_IN_PROGRESS = Result.InProgress.value
_BYTES = DataType.Uint8.value


class Neighbours:
    """Once connected it is the collectives' worker's, and its calls block until `stop`."""

    def __init__(self, hosts: Hosts, library: NCCLLibrary) -> None:
        #: Those that a slow call is waiting for.
        self.awaited: list[int] = []
        self._hosts, self._library = hosts, library
        self._handle = Handle(binding_of(library), len(hosts.own))
        self._bind = self._handle.binding.bind
        self._place = {rank: place for place, rank in enumerate(hosts.own)}
        self._stopped = False

    def connect(
        self, bootstrap: Bootstrap, deadline: Deadline, peer_failure: Callable[[], Cause | None]
    ) -> None:
        hosts = self._hosts
        made = self._library.ncclGetUniqueId() if hosts.leads else None
        unique_id = bootstrap.all_gather_obj(made, deadline)[hosts.leader]
        result = self._handle.init(unique_id, self._place[hosts.rank])
        while result == _IN_PROGRESS:
            bootstrap.monitor.poll()
            if cause := peer_failure():
                raise Failure(cause)
            if deadline.passed():
                late = self._diagnose()[1]
                raise Failure(timed_out(hosts.rank, "PyNcclCommunicator()", deadline.seconds, late))
            result = self._handle.state()
        self.finish(result)

    def begin_comparing(self, description: str) -> int:
        """It returns within milliseconds: 0 if all have come and agree, or else for `finish`."""
        result = int(self._bind("statelessCommCompare")(self._handle.pointer, description.encode()))
        if result != _IN_PROGRESS:
            self.finish(result)
        return result

    def barrier(self) -> None:
        self._call("ncclBroadcast", None, None, 0, _BYTES, 0)

    def broadcast(self, source: Tensor, target: Tensor, root: int) -> None:
        buffers = source.data_ptr(), target.data_ptr()
        self._call("ncclBroadcast", *buffers, target.numel(), _BYTES, self._place[root])

    def all_gather(self, source: Tensor, target: Tensor) -> None:
        self._call("ncclAllGather", source.data_ptr(), target.data_ptr(), source.numel(), _BYTES)

    def reduce(
        self, source: Tensor, target: Tensor | None, count: int, datatype: int, op: int
    ) -> None:
        """To the leader."""
        address = None if target is None else target.data_ptr()
        self._call("ncclReduce", source.data_ptr(), address, count, datatype, op, 0)

    def send(self, data: Tensor, peer: int) -> None:
        self._call("ncclSend", data.data_ptr(), data.numel(), _BYTES, self._place[peer])

    def recv(self, room: Tensor, peer: int) -> None:
        self._call("ncclRecv", room.data_ptr(), room.numel(), _BYTES, self._place[peer])

    def finish(self, result: int) -> None:
        """See a call through. The library touches its buffers only while it is being asked."""
        if not result:
            return
        while result == _IN_PROGRESS:
            self._go_on()
            self.awaited = self._diagnose()[1]
            result = self._handle.state()
        self.awaited = []
        if result:
            raise Failure(self._explain(result))

    def stop(self) -> None:
        """From any thread: a call that is waiting raises within a slice, and later ones at once."""
        self._stopped = True

    def release(self, clean: bool) -> None:
        """Once no thread is in a call."""
        self._handle.release(clean)

    def _call(self, name: str, *arguments: int | None) -> None:
        self._go_on()  # the slowest rank never waits, and would write the rest of its tensor
        self.finish(self._bind(name)(*arguments, self._handle.pointer, None))

    def _go_on(self) -> None:
        if self._stopped:
            raise Failure(Cause("closed", "the communicator has been released"))

    def _diagnose(self) -> tuple[Diagnosis, list[int]]:
        diagnosis, places = self._handle.diagnose()
        return diagnosis, [self._hosts.own[place] for place in places]

    def _explain(self, result: int) -> Cause:
        (diagnosis, ranks), own = self._diagnose(), self._hosts.own
        if diagnosis is Diagnosis.Mismatch:
            text = self._handle.binding.last_error(self._handle.pointer)
            text = re.sub(r"\brank (\d+) called", lambda at: f"rank {own[int(at[1])]} called", text)
            return Cause("mismatch", f"{text}; the ranks' calls must agree", ranks)
        if diagnosis in (Diagnosis.PeerLost, Diagnosis.Aborted):
            text = f"{name_ranks(ranks)} exited, failed or destroyed the communicator"
            return Cause("lost", f"{text}; see the log there", ranks)
        rank = self._hosts.rank
        text = f"shared memory failed on rank {rank}, which backend='gloo' does without: "
        return Cause("nccl", text + self._handle.explain(result), (rank,))
