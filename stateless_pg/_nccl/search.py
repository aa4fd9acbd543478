"""Finding and opening a library with NCCL's ABI."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stateless_pg import _nccl
from stateless_pg.errors import NcclError

_SONAME = "libnccl.so.2"
_HOST_LIBRARY = "libstateless_host.so"


class Candidate(NamedTuple):
    path: str
    why: str
    mode: int = os.RTLD_LOCAL


def host_library_path() -> str:
    """The library that runs NCCL's C ABI on CPU memory. Any NCCL program can load it."""
    # An editable install spreads the package over the source tree and site-packages.
    paths = [Path(folder, _HOST_LIBRARY) for folder in _nccl.__path__]
    for path in paths:
        if path.is_file():
            return str(path)
    raise NcclError(
        f"the host library is missing; tried {', '.join(map(str, paths))}. "
        "It is compiled when the package is installed, so install it with pip"
    )


def open_library(path: str | None) -> tuple[ctypes.CDLL, Candidate]:
    failures = []
    for candidate in _candidates(path):
        try:
            return ctypes.CDLL(candidate.path, mode=candidate.mode), candidate
        except OSError as error:
            reason = "not loaded" if candidate.mode & os.RTLD_NOLOAD else str(error)
            failures.append(f"\n  {candidate.path} ({candidate.why}): {reason}")
    raise NcclError(
        f"cannot load NCCL. Tried:{''.join(failures)}\n"
        "Install a CUDA build of torch or this package's `nccl` extra, or correct library_path"
    )


def _candidates(path: str | None) -> Iterator[Candidate]:
    """A path that was asked for is the only one tried: falling back would hide the mistake."""
    if path is not None:
        yield Candidate(path, "given as library_path")
    elif chosen := os.environ.get("STATELESS_PG_NCCL_PATH"):
        yield Candidate(chosen, "named by STATELESS_PG_NCCL_PATH")
    else:
        yield Candidate(_SONAME, "the copy that this process has loaded", os.RTLD_NOLOAD)
        for folder in sys.path:
            if (wheel := Path(folder, "nvidia", "nccl", "lib", _SONAME)).is_file():
                yield Candidate(str(wheel), "from NVIDIA's wheel")
        yield Candidate(_SONAME, "on the system's library path")


class _DlInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def file_of(function: Any) -> str | None:
    """The file that the dynamic loader took a function from."""
    info = _DlInfo()
    found = ctypes.CDLL(None).dladdr(ctypes.cast(function, ctypes.c_void_p), ctypes.byref(info))
    return os.fsdecode(info.file) if found else None
