"""From a device and a way to talk, to a connected backend."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from stateless_pg import _codec as codec
from stateless_pg._comm import cuda
from stateless_pg._comm.backends.base import DESTROYED, Backend
from stateless_pg._comm.backends.gloo.backend import GlooBackend
from stateless_pg._comm.backends.nccl.backend import NcclBackend
from stateless_pg._comm.backends.shm import ShmBackend
from stateless_pg._comm.options import Device, LibraryPath, Options, parse_device
from stateless_pg._comm.plan import dtypes
from stateless_pg._comm.setup import compatibility
from stateless_pg._comm.setup.compatibility import RankInfo
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group import Bootstrap, PeerMonitor
from stateless_pg._nccl import abi
from stateless_pg._nccl.handle import is_switched_on
from stateless_pg._nccl.library import NCCLLibrary, binding_of
from stateless_pg._nccl.search import host_library_path
from stateless_pg.errors import NcclError

_CLASSES: dict[str, type[Backend]] = {"shm": ShmBackend, "gloo": GlooBackend, "nccl": NcclBackend}

codec.register_type(abi.UniqueId, name="ncclUniqueId")


def load_library(device: torch.device, path: LibraryPath) -> NCCLLibrary:
    on_cpu = device.type == "cpu"
    library = NCCLLibrary(host_library_path() if path is None and on_cpu else path)
    if binding_of(library).is_host_library() != on_cpu:
        raise NcclError(f"{library.path} does not work on {device.type} tensors")
    return library


def get_unique_id(device: Device) -> abi.UniqueId:
    """An id for `PyNcclCommunicator.from_unique_id_bytes`, from the library that `device` uses."""
    return load_library(parse_device(device), None).ncclGetUniqueId()


def parse_unique_id(given: Any) -> abi.UniqueId:
    raw = bytes(memoryview(given))
    if len(raw) != abi.UNIQUE_ID_BYTES:
        raise ValueError(f"a unique id has {abi.UNIQUE_ID_BYTES} bytes, not {len(raw)}")
    return abi.UniqueId.from_buffer_copy(raw)


def require_library(options: Options, rank: int) -> NCCLLibrary:
    """For ranks that cannot compare: find a missing library or GPU before a peer waits."""
    if options.device.type == "cuda" and (problem := _gpu_problem(cuda.Gpu(options.device.index))):
        raise Failure(Cause("nccl", problem, [rank]))
    return load_library(options.device, options.library_path)


def start(options: Options, bootstrap: Bootstrap) -> Backend:
    """Up to the agreement, a failure is the same on every rank and leaves the group usable."""
    deadline = Deadline(options.seconds)
    library, own = _prepare(options)
    infos = compatibility.parse(bootstrap.all_gather_obj(vars(own), deadline))
    compatibility.check_descriptors(infos)
    kind = _CLASSES[compatibility.agree(infos)]
    assert library is not None  # or its absence would have been this rank's problem
    backend = kind(bootstrap.monitor, options, library, infos[0].comm_id)
    with _connecting(backend, fp8=all(info.fp8 for info in infos)):
        if isinstance(backend, GlooBackend) and options.backend is None:
            backend.share_memory([info.memory for info in infos])
        backend.connect(bootstrap, deadline)
    return backend


def start_by_id(options: Options, monitor: PeerMonitor, unique_id: abi.UniqueId) -> Backend:
    """It makes no collective call, as its peers may not be ours."""
    library, own = _prepare(options)
    if library is None or own.problem:
        raise Failure(Cause("nccl", str(own.problem), [monitor.rank]))
    backend = (NcclBackend if own.device == "cuda" else ShmBackend)(monitor, options, library, None)
    with _connecting(backend, own.fp8):
        backend.connect_by_id(unique_id, Deadline(options.seconds))
    return backend


def _prepare(options: Options) -> tuple[NCCLLibrary | None, RankInfo]:
    own = RankInfo.local(options)
    gpu = cuda.Gpu(options.device.index) if own.device == "cuda" else None
    if gpu:
        own.backend, own.problem = "nccl", _gpu_problem(gpu)
    try:
        library = load_library(options.device, options.library_path)
    except NcclError as error:
        own.problem = f"{own.problem}; and {error}" if own.problem else str(error)
        return None, own
    own.version, own.raw_version = library.ncclGetVersion(), library.ncclGetRawVersion()
    if gpu and not own.problem:
        own.gpu = gpu.uuid()
        own.fp8 = gpu.reduces_fp8() and own.raw_version >= abi.FIRST_VERSION_WITH_FP8
    return library, own


def _gpu_problem(gpu: cuda.Gpu) -> str | None:
    if is_switched_on("NCCL_COMM_BLOCKING"):
        return (
            "NCCL_COMM_BLOCKING is set, so a start that a peer never joins could not be ended; "
            "unset it. The communicator's calls use NCCL's blocking mode anyway"
        )
    return gpu.problem()


@contextlib.contextmanager
def _connecting(backend: Backend, fp8: bool) -> Iterator[None]:
    try:
        if not fp8:
            backend.natives = dtypes.WITHOUT_FP8
        yield
    except BaseException as error:
        backend.fail(error)
        backend.close(DESTROYED, block=False)
        raise
