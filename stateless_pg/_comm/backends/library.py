"""Drives a library with NCCL's ABI. The host library and libnccl both go through this code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stateless_pg._comm.backends.base import Backend
from stateless_pg._comm.link import Link
from stateless_pg._comm.plan.steps import Step
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._nccl.abi import Result
from stateless_pg._nccl.handle import Handle
from stateless_pg._nccl.library import NCCLLibrary

IN_PROGRESS = Result.InProgress.value
FUNCTIONS = {
    "all_reduce": "ncclAllReduce",
    "reduce": "ncclReduce",
    "reduce_scatter": "ncclReduceScatter",
    "broadcast": "ncclBroadcast",
    "all_gather": "ncclAllGather",
    "send": "ncclSend",
    "recv": "ncclRecv",
}


class LibraryBackend(Backend):
    def __init__(self, link: Link, seconds: float, library: NCCLLibrary) -> None:
        self.handle = Handle(library, link.world_size)
        self.bind = library._bind
        self.functions = {call: library._bind(name) for call, name in FUNCTIONS.items()}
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
        return int(self.functions[step.name](*_arguments(step), self.handle.pointer, stream))

    def wait_result(
        self,
        call: str,
        result: int,
        peer_failure: Callable[[], Cause | None],
        deadline: Deadline | None = None,
    ) -> None:
        """See a library call through: poll while it is in progress, and raise if it failed."""

        def finished() -> bool:
            nonlocal result
            result = self.poll()
            return result != IN_PROGRESS

        if result == IN_PROGRESS:
            self.wait(call, finished, peer_failure, deadline or Deadline(self.seconds))
        if result:
            raise Failure(self.explain(call, result))

    def poll(self) -> int:
        return self.handle.state()

    def explain(self, call: str, result: int) -> Cause:
        text = f"{call} failed in the library on rank {self.link.rank}: "
        return Cause("nccl", text + self.handle.explain(result), (self.link.rank,))


def _arguments(step: Step) -> tuple[int, ...]:
    """Those that come before the communicator."""
    name, source, target, numel, (_, datatype, scale, op, _), peer = step
    buffers = [0 if tensor is None else tensor.data_ptr() for tensor in (source, target)]
    if name in ("send", "recv"):
        return buffers[name == "recv"], numel * scale, datatype, peer
    rest = {"all_gather": (), "broadcast": (peer,), "reduce": (op, peer)}.get(name, (op,))
    return *buffers, numel * scale, datatype, *rest
