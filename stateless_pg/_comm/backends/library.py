"""Drives a library with NCCL's ABI. The host library and libnccl both go through this code."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence

from stateless_pg._comm.backends.base import Backend, FastCalls
from stateless_pg._comm.options import Options
from stateless_pg._comm.plan.steps import Step
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group import Bootstrap, PeerMonitor
from stateless_pg._nccl.abi import Result, UniqueId
from stateless_pg._nccl.handle import Handle
from stateless_pg._nccl.library import NCCLLibrary, binding_of
from stateless_pg.errors import NcclError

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
    def __init__(
        self, monitor: PeerMonitor, options: Options, library: NCCLLibrary, comm_id: int | None
    ) -> None:
        self.handle = Handle(binding_of(library), monitor.world_size)
        self.bind = self.handle.binding.bind
        self.functions = {call: self.bind(name) for call, name in FUNCTIONS.items()}
        super().__init__(monitor, options, library, comm_id)

    def connect(self, bootstrap: Bootstrap, deadline: Deadline) -> None:
        try:
            made = None if self.monitor.rank else self.library.ncclGetUniqueId()
        except NcclError as error:
            raise Failure(self.monitor.fail(Cause("nccl", f"on rank 0, {error}", [0]))) from None
        self.connect_by_id(bootstrap.all_gather_obj(made, deadline)[0], deadline)
        self.finish_connecting(bootstrap, deadline)

    @abc.abstractmethod
    def connect_by_id(self, unique_id: UniqueId, deadline: Deadline) -> None: ...

    def finish_connecting(self, bootstrap: Bootstrap, deadline: Deadline) -> None:
        bootstrap.all_gather_obj(None, deadline)  # nobody may leave while another still connects

    @property
    def comm_pointer(self) -> int | None:
        return self.handle.pointer

    def fast_calls(self) -> FastCalls | None:
        return FastCalls(self.handle.cell, self.functions, self.wait_result)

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
        text = f"{call} failed in the library on rank {self.monitor.rank}: "
        return Cause("nccl", text + self.handle.explain(result), (self.monitor.rank,))


def _arguments(step: Step) -> tuple[int, ...]:
    """Those that come before the communicator."""
    name, source, target, numel, (_, datatype, scale, op, _), peer = step
    buffers = [0 if tensor is None else tensor.data_ptr() for tensor in (source, target)]
    if name in ("send", "recv"):
        return buffers[name == "recv"], numel * scale, datatype, peer
    rest = {"all_gather": (), "broadcast": (peer,), "reduce": (op, peer)}.get(name, (op,))
    return *buffers, numel * scale, datatype, *rest
