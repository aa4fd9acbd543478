"""From a device and a way to talk, to a connected backend."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from stateless_pg import _codec as codec
from stateless_pg._comm import cuda
from stateless_pg._comm.backends.base import DESTROYED, Backend
from stateless_pg._comm.backends.gloo.backend import GlooBackend
from stateless_pg._comm.backends.nccl.backend import NcclBackend
from stateless_pg._comm.backends.nccl.call_checks import CallChecks
from stateless_pg._comm.backends.shm import ShmBackend
from stateless_pg._comm.link import Exchange, Link, refusal
from stateless_pg._comm.plan import dtypes
from stateless_pg._comm.setup import compatibility
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Failure, aborted
from stateless_pg._core.text import describe_exception
from stateless_pg._group.process_group import StatelessProcessGroup
from stateless_pg._nccl import abi
from stateless_pg._nccl.handle import is_switched_on
from stateless_pg._nccl.library import NCCLLibrary
from stateless_pg._nccl.search import host_library_path
from stateless_pg.errors import NcclError

Device = int | str | torch.device
LibraryPath = str | os.PathLike[str] | None

_BACKENDS = {"cpu": ("shm", "gloo"), "cuda": ("nccl",)}

codec.register_type(abi.UniqueId, name="ncclUniqueId")


def parse_device(device: Device) -> torch.device:
    if isinstance(device, bool) or not isinstance(device, int | str | torch.device):
        raise TypeError(f"device must be a CUDA index, a string or a torch.device, not {device!r}")
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in _BACKENDS:
        raise ValueError(f"device must be 'cpu' or a CUDA device, not {device!r}")
    if parsed.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", cuda.current_index()) if parsed.index is None else parsed


def load_library(device: torch.device, path: LibraryPath) -> NCCLLibrary:
    on_cpu = device.type == "cpu"
    library = NCCLLibrary(host_library_path() if path is None and on_cpu else path)
    if library._is_host_library() != on_cpu:
        raise NcclError(f"{library.path} does not work on {device.type} tensors")
    return library


def get_unique_id(device: Device) -> abi.UniqueId:
    """An id for `PyNcclCommunicator.from_unique_id_bytes`, from the library that `device` uses."""
    return load_library(parse_device(device), None).ncclGetUniqueId()


@dataclass
class Setup:
    """What the caller asked for, checked."""

    device: torch.device
    library_path: LibraryPath
    seconds: float
    backend: str | None = None
    check: bool = False

    def __post_init__(self) -> None:
        allowed = _BACKENDS[self.device.type]
        if self.backend is not None and self.backend not in allowed:
            names = " or ".join(map(repr, allowed))
            raise ValueError(f"on {self.device}, backend must be {names}, not {self.backend!r}")
        if self.library_path is not None:
            self.library_path = os.fspath(self.library_path)


def start(
    setup: Setup,
    link: Link,
    exchange: Exchange,
    group: StatelessProcessGroup | None,
    rendezvous_host: str | None,
) -> tuple[Backend, NCCLLibrary]:
    """Up to the agreement, a failure is the same on every rank and leaves the group usable.

    `rendezvous_host` is the host where the ranks met, if that is known.
    """
    deadline = Deadline(setup.seconds)
    library, card = _prepare(setup)
    cards = exchange(card | compatibility.room(), deadline)
    compatibility.check_descriptors(cards)
    name = compatibility.agree(cards)
    assert library is not None  # or its absence would have been on the card
    with _breaking_on_failure(link):
        made = library.ncclGetUniqueId() if link.rank == 0 and name != "gloo" else None
        unique_id = exchange(made, deadline)[0]
    backend = _new_backend(name, setup, link, library, cards[0]["channel"])
    if not all(card["fp8"] for card in cards):
        backend.natives = dtypes.WITHOUT_FP8
    with _closing_on_failure(backend):
        if isinstance(backend, GlooBackend):
            backend.connect(rendezvous_host, exchange, deadline)
            return backend, library
        backend.connect(unique_id, deadline)
        if group and setup.check and isinstance(backend, NcclBackend):
            backend.checks = CallChecks(group, deadline)
        exchange(None, deadline)  # nobody may leave while another still connects
    return backend, library


def start_alone(setup: Setup, link: Link, unique_id: abi.UniqueId) -> tuple[Backend, NCCLLibrary]:
    """With only an id to go by. It makes no collective call, as its peers may not be ours."""
    library, card = _prepare(setup)
    if library is None or card["problem"]:
        raise refusal("nccl", card["problem"], [link.rank])
    backend = _new_backend(_BACKENDS[setup.device.type][0], setup, link, library, None)
    assert not isinstance(backend, GlooBackend)
    if not card["fp8"]:
        backend.natives = dtypes.WITHOUT_FP8
    with _closing_on_failure(backend):
        backend.connect(unique_id, Deadline(setup.seconds))
    return backend, library


def _prepare(setup: Setup) -> tuple[NCCLLibrary | None, compatibility.Card]:
    card = compatibility.surroundings()
    card |= {"device": setup.device.type, "backend": setup.backend, "check": setup.check}
    card |= {"channel": secrets.randbits(62), "problem": None, "fp8": True}
    gpu = cuda.Gpu(setup.device.index) if setup.device.type == "cuda" else None
    problem = gpu and gpu_problem(gpu)
    try:
        library = load_library(setup.device, setup.library_path)
    except NcclError as error:
        return None, card | {"problem": f"{problem}; and {error}" if problem else str(error)}
    card |= {"version": library.ncclGetVersion(), "raw_version": library.ncclGetRawVersion()}
    if gpu:
        card["backend"], card["problem"] = "nccl", problem
        if not problem:
            card["gpu"] = gpu.uuid()
            card["fp8"] = gpu.reduces_fp8() and card["raw_version"] >= abi.FIRST_VERSION_WITH_FP8
    return library, card


def gpu_problem(gpu: cuda.Gpu) -> str | None:
    if is_switched_on("NCCL_COMM_BLOCKING"):
        return (
            "NCCL_COMM_BLOCKING is set, so a start that a peer never joins could not be ended; "
            "unset it. The communicator's calls use NCCL's blocking mode anyway"
        )
    return gpu.problem()


def _new_backend(
    name: str, setup: Setup, link: Link, library: NCCLLibrary, comm_id: int | None
) -> ShmBackend | NcclBackend | GlooBackend:
    if name == "nccl":
        gpu, all_ours = cuda.Gpu(setup.device.index), comm_id is not None
        return NcclBackend(link, setup.seconds, library, gpu, comm_id or 0, blocking=all_ours)
    if name == "gloo":
        return GlooBackend(link, setup.seconds, library, comm_id or 0)
    return ShmBackend(link, setup.seconds, library)


@contextlib.contextmanager
def _breaking_on_failure(link: Link) -> Iterator[None]:
    try:
        yield
    except NcclError as error:
        cause = refusal("nccl", f"on rank {link.rank}, {error}", [link.rank]).cause
        raise Failure(link.line.fail(cause)) from None
    except BaseException as error:
        if not isinstance(error, Failure):
            link.line.fail(aborted(link.rank, describe_exception(error)), 0)
        raise


@contextlib.contextmanager
def _closing_on_failure(backend: Backend) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        backend.fail(error)
        backend.close(DESTROYED, block=False)
        raise
