"""Print what a bug report needs, and test two ranks on each backend.

The exit code is 1 if a test fails. A backend that this machine cannot have is skipped.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import resource
import textwrap
from collections.abc import Iterator

import torch

from stateless_pg import (
    NcclError,
    NCCLLibrary,
    PyNcclCommunicator,
    StatelessError,
    StatelessProcessGroup,
    _gpus,
    host_library_path,
)
from stateless_pg._comm import trampoline
from stateless_pg._core.deadline import to_seconds
from stateless_pg._core.text import printable
from stateless_pg._nccl.library import binding_of
from stateless_pg.testing import RankError, run_ranks

_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_", "STATELESS_PG_", "CUDA_VISIBLE_", "CUDA_DEVICE_")
_SECRET_WORDS = ("TOKEN", "SECRET", "PASSWORD", "KEY")
_COUNT = 100_000
_WIDTH = 15

_REMEDIES = {
    "shm": "It needs loopback, /proc, memfd_create and Unix sockets, which a sandbox may forbid. "
    "If the host library did not load, reinstall the package with pip.",
    "gloo": "It needs TCP on loopback and the host library. If GLOO_SOCKET_IFNAME is set, it must "
    "name an interface that is up and has an address.",
    "nccl": "Run this again with NCCL_DEBUG=INFO. Check that the driver is new enough for torch's "
    "CUDA, that NCCL_SOCKET_IFNAME names a real interface, and in a container that /dev/shm is "
    "large enough. If it passes with NCCL_P2P_DISABLE=1, look at PCIe ACS and the IOMMU.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout", type=float, default=120, help="seconds for each test (%(default)s)"
    )


def run(options: argparse.Namespace) -> int:
    seconds, survey = to_seconds(options.timeout), _gpus.survey()
    for title, text in _facts(survey):
        _show(title, text)
    print("\nTwo ranks on this host:", flush=True)
    failed = False
    for backend, remedy in _REMEDIES.items():
        if backend == "nccl" and (reason := _why_no_nccl(survey)):
            _show(backend, f"skipped: {reason}")
        elif problem := _test(backend, len(survey.visible), seconds):
            _show(backend, f"FAILED: {problem}\n" + textwrap.fill(f"To mend it: {remedy}", 80))
            failed = True
        else:
            shared = backend == "nccl" and len(survey.visible) == 1
            _show(backend, "ok, sharing one GPU" if shared else "ok")
    return int(failed)


def _show(title: str, text: str) -> None:
    lines = map(printable, text.splitlines())
    print(title.ljust(_WIDTH) + ("\n" + " " * _WIDTH).join(lines), flush=True)


def _facts(survey: _gpus.Survey) -> Iterator[tuple[str, str]]:
    built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    yield "stateless-pg", importlib.metadata.version("stateless-pg")
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "torch", f"{torch.__version__} ({built_for})"
    try:
        host = NCCLLibrary(host_library_path())
        yield "host library", host.path
        capped = os.environ.get("STATELESS_PG_SIMD", "").strip()
        level = binding_of(host).simd_level()
        yield "SIMD level", level + " (capped by STATELESS_PG_SIMD)" * bool(capped)
    except NcclError as error:
        yield "host library", str(error)
    missing = "not built, so small calls are slower; install Python's headers, then this package"
    yield "shortcut", "built" if trampoline else missing
    yield "CPUs", f"{len(os.sched_getaffinity(0))} allowed, of {os.cpu_count()}"
    try:
        library = NCCLLibrary()
        yield "libnccl", f"{library.ncclGetVersion()} at {library.path} ({binding_of(library).why})"
    except NcclError as error:
        yield "libnccl", str(error)
    yield "driver", survey.driver or f"none ({survey.problem})"
    gpus = [f"cuda:{i}  {gpu.model}  {gpu.names[0]}" for i, gpu in enumerate(survey.visible)]
    yield "GPUs", "\n".join(gpus) or "none visible"
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield "descriptors", f"{soft} (ulimit -n), which can be raised to {hard}"
    yield "variables", "\n".join(_variables()) or "none set"


def _variables() -> Iterator[str]:
    """Reports get pasted in public, so secrets stay out."""
    for name, value in sorted(os.environ.items()):
        if name.startswith(_PREFIXES):
            yield f"{name}={'(hidden)' if any(w in name for w in _SECRET_WORDS) else value}"


def _why_no_nccl(survey: _gpus.Survey) -> str | None:
    if not survey.visible:
        return "no GPU is visible"
    if not torch.version.cuda:
        return "this torch has no CUDA; install a CUDA build of it to use the GPUs"
    return None


def _test(backend: str, gpus: int, seconds: float) -> str | None:
    def variables(rank: int) -> dict[str, str]:
        if backend != "nccl" or gpus > 1:
            return {}
        # NCCL allows one rank for each GPU of a host, so each rank poses as a host.
        interface = os.environ.get("NCCL_SOCKET_IFNAME", "lo")
        return {"NCCL_HOSTID": f"doctor-{rank}", "NCCL_SOCKET_IFNAME": interface}

    method = "spawn" if backend == "nccl" else None
    try:
        right = run_ranks(
            _exercise, 2, backend, gpus, timeout=seconds, start_method=method, env=variables
        )
    except RankError as error:
        return str(error.__cause__ or error)
    except (StatelessError, OSError) as error:
        return str(error)
    return None if all(right) else "the calls returned wrong values"


def _exercise(group: StatelessProcessGroup, backend: str, gpus: int) -> bool:
    device = f"cuda:{group.rank % gpus}" if backend == "nccl" else "cpu"
    with PyNcclCommunicator(group, device, backend=backend) as comm:
        ramp = torch.arange(_COUNT, dtype=torch.float32, device=device)
        summed, copied = ramp + group.rank, ramp * group.rank
        comm.all_reduce(summed)
        comm.broadcast(copied, 1)
        comm.synchronize()
        return torch.equal(summed, 2 * ramp + 1) and torch.equal(copied, ramp)
