"""`NCCLLibrary`: one loaded library, NVIDIA's or the host one."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from stateless_pg._nccl import abi, search
from stateless_pg.errors import NcclError


class NCCLLibrary:
    """A library with NCCL's C ABI.

    With no `path`: `STATELESS_PG_NCCL_PATH`, else the libnccl that torch has loaded, else the one
    in NVIDIA's wheel, else the system's. Raises `NcclError`, with all it tried, if none loads.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._dll, found = search.open_library(None if path is None else os.fspath(path))
        self._functions: dict[str, Any] = {}
        self._why = found.why
        self._version = 0
        #: The file that was loaded.
        self.path = found.path
        get_version, version = self._bind("ncclGetVersion"), ctypes.c_int()
        self.path = search.file_of(get_version) or found.path
        self._check(get_version(version), "ncclGetVersion")
        self._version = version.value
        if self._is_host_library():
            self._simd_level()  # a misspelt cap fails here, before any rank waits for this one

    def ncclGetRawVersion(self) -> int:
        """The version as NCCL numbers it: 22703 for 2.27.3."""
        return self._version

    def ncclGetVersion(self) -> str:
        major, rest = divmod(self._version, 10000 if self._version >= 10000 else 1000)
        return f"{major}.{rest // 100}.{rest % 100}"

    def ncclGetErrorString(self, result: int) -> str:
        return _text(self._bind("ncclGetErrorString")(result))

    def ncclGetUniqueId(self) -> abi.UniqueId:
        """A new id, good for one communicator. `bytes(id)` gives its 128 bytes."""
        unique_id = abi.UniqueId()
        self._check(self._bind("ncclGetUniqueId")(unique_id), "ncclGetUniqueId")
        return unique_id

    def __repr__(self) -> str:
        return f"<NCCLLibrary {self.ncclGetVersion()} at {self.path}>"

    def _bind(self, name: str) -> Any:
        """Symbols are looked up on first use, so an old library fails only where it must."""
        if name in self._functions:
            return self._functions[name]
        signature = abi.SIGNATURES.get(name) or abi.EXTENSIONS[name]
        try:
            function = self._dll[name]
        except AttributeError:
            problem = f"{self.path} has no {name}, so it is not NCCL 2.19 or newer"
            if signature.since:
                have = self.ncclGetVersion()
                problem = f"{name} needs NCCL {signature.since} or newer; {self.path} is {have}"
            raise NcclError(problem) from None
        function.argtypes, function.restype = signature.arguments, signature.result
        return self._functions.setdefault(name, function)

    def _has(self, name: str) -> bool:
        return hasattr(self._dll, name)

    def _is_host_library(self) -> bool:
        return self._has("statelessCommDiagnose")

    def _simd_level(self) -> str:
        """The host library's, under the cap that `STATELESS_PG_SIMD` sets."""
        name = ctypes.c_char_p()
        if self._bind("statelessGetSimdLevel")(name):
            raise NcclError(self._last_error(None).removeprefix("statelessGetSimdLevel: "))
        return _text(name.value)

    def _last_error(self, comm: int | None) -> str:
        return _text(self._bind("ncclGetLastError")(comm))

    def _explain(self, result: int, comm: int | None = None) -> str:
        detail = self._last_error(comm)
        return self.ncclGetErrorString(result) + (f": {detail}" if detail else "")

    def _check(self, result: int, name: str) -> None:
        if result:
            raise NcclError(f"{name} failed: {self._explain(result)}")


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace").strip()
