"""Drives a library with NCCL's ABI. The host library and libnccl both go through this code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stateless_pg._comm.backends.base import Backend
from stateless_pg._comm.link import Link
from stateless_pg._comm.plan import Step
from stateless_pg._group.cause import Cause, Failure
from stateless_pg._group.deadline import Deadline
from stateless_pg._nccl.abi import Result
from stateless_pg._nccl.handle import Handle
from stateless_pg._nccl.library import NCCLLibrary

IN_PROGRESS = Result.InProgress.value


class NativeBackend(Backend):
    def __init__(self, link: Link, seconds: float, library: NCCLLibrary) -> None:
        self.handle = Handle(library, link.world_size)
        self.bind = library._bind
        super().__init__(link, seconds)

    def launch(self, steps: Sequence[Step], stream: int | None) -> int:
        if len(steps) == 1:
            return self.issue(steps[0], stream)
        result = self.bind("ncclGroupStart")()
        try:
            for step in steps:
                if result in (0, IN_PROGRESS):
                    result = self.issue(step, stream)
        finally:
            ended = self.bind("ncclGroupEnd")()
        return int(ended if result in (0, IN_PROGRESS) else result)

    def issue(self, step: Step, stream: int | None) -> int:
        name, source, target, count, (_, datatype, scale, op, _), peer = step
        sent = None if source is None else source.data_ptr()
        received = None if target is None else target.data_ptr()
        count *= scale
        comm, bind = self.handle.pointer, self.bind
        if name == "all_reduce":
            result = bind("ncclAllReduce")(sent, received, count, datatype, op, comm, stream)
        elif name == "broadcast":
            result = bind("ncclBroadcast")(sent, received, count, datatype, peer, comm, stream)
        elif name == "all_gather":
            result = bind("ncclAllGather")(sent, received, count, datatype, comm, stream)
        elif name == "reduce_scatter":
            result = bind("ncclReduceScatter")(sent, received, count, datatype, op, comm, stream)
        elif name == "reduce":
            result = bind("ncclReduce")(sent, received, count, datatype, op, peer, comm, stream)
        elif name == "send":
            result = bind("ncclSend")(sent, count, datatype, peer, comm, stream)
        else:
            result = bind("ncclRecv")(received, count, datatype, peer, comm, stream)
        return int(result)

    def settle(
        self,
        call: str,
        result: int,
        trouble: Callable[[], Cause | None],
        deadline: Deadline | None = None,
    ) -> None:
        """See a library call through: poll while it is in progress, and raise if it failed."""

        def finished() -> bool:
            nonlocal result
            result = self.poll()
            return result != IN_PROGRESS

        if result == IN_PROGRESS:
            self.wait(call, finished, trouble, deadline or Deadline(self.seconds))
        if result:
            raise Failure(self.explain(call, result))

    def poll(self) -> int:
        return self.handle.state()

    def explain(self, call: str, result: int) -> Cause:
        text = f"{call} failed in the library on rank {self.link.rank}: "
        return Cause("nccl", text + self.handle.explain(result), (self.link.rank,))
