"""An `ncclComm_t`. Its owner sees to it that one thread uses it at a time."""

from __future__ import annotations

import ctypes

from stateless_pg._nccl import abi
from stateless_pg._nccl.library import Binding


class Handle:
    def __init__(self, binding: Binding, world_size: int) -> None:
        self.binding = binding
        #: Holds `pointer`, where C code can read it too.
        self.cell = ctypes.c_void_p()
        self.revoked = False
        self._parent: int | None = None
        self._world_size = world_size
        # NCCL may write these from its own thread, after the call has returned.
        self._first = ctypes.c_void_p()
        self._child = ctypes.c_void_p()
        self._config = abi.Config.new(blocking=False)
        self._child_config = abi.Config.new(blocking=True)
        self._state = ctypes.c_int()
        self._get_state = binding.bind("ncclCommGetAsyncError")

    @property
    def pointer(self) -> int | None:
        """None before `init` and after `release`."""
        return self.cell.value

    @property
    def shares_resources(self) -> bool:
        return self._parent is not None

    def init(self, unique_id: abi.UniqueId, rank: int) -> int:
        """Start a non-blocking communicator: only such a one can be aborted safely at any time."""
        init = self.binding.bind("ncclCommInitRankConfig")
        try:
            return int(init(self._first, self._world_size, unique_id, rank, self._config))
        finally:
            self.cell.value = self._first.value

    def split_blocking(self, rank: int) -> int:
        """Start a blocking communicator of the same ranks. Aborting this one stops that too."""
        split = self.binding.bind("ncclCommSplit")
        return int(split(self.pointer, 0, rank, self._child, self._child_config))

    def become_child(self) -> None:
        """Once the split is done. An abort, unlike a destroy, waits for no peer."""
        # The two then share their abort flag, so the parent has to stay.
        if is_switched_on("NCCL_COMM_SPLIT_SHARE_RESOURCES"):
            self._parent = self.pointer
        else:
            self.release(clean=False)
        self.cell.value = self._child.value

    def state(self) -> int:
        """The result of the last call so far. On the host library, asking carries the work on."""
        return int(self._get_state(self.pointer, self._state) or self._state.value)

    def explain(self, result: int) -> str:
        return self.binding.explain(result, self.pointer)

    def diagnose(self) -> tuple[abi.Diagnosis, list[int]]:
        if self.pointer is None or not self.binding.is_host_library():
            return abi.Diagnosis.Nothing, []
        kind, count, ranks = ctypes.c_int(), ctypes.c_int(), (ctypes.c_int * self._world_size)()
        self.binding.bind("statelessCommDiagnose")(self.pointer, kind, ranks, count)
        return abi.Diagnosis(kind.value), ranks[: count.value]

    def finalize(self) -> int:
        return int(self.binding.bind("ncclCommFinalize")(self.pointer))

    def revoke(self) -> None:
        """End the calls that other threads are in, if this NCCL can do so without freeing."""
        if self.binding.has("ncclCommRevoke"):
            self.revoked = not self.binding.bind("ncclCommRevoke")(self.pointer, 0)

    def release(self, clean: bool) -> None:
        pointers, self.cell.value, self._parent = (self.pointer, self._parent), None, None
        for pointer in filter(None, pointers):
            self.binding.bind("ncclCommDestroy" if clean else "ncclCommAbort")(pointer)


def is_switched_on(name: str) -> bool:
    """Asked of C's environment, which NCCL extends from its own files once it has been used."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return (getenv(name.encode()) or b"").strip() not in (b"", b"0")
