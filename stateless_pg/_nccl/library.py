"""`NCCLLibrary`: one loaded library, NVIDIA's or the host one."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from stateless_pg._nccl import abi, search
from stateless_pg.errors import NcclError


class Binding:
    """The functions of one loaded library."""

    def __init__(self, path: str | None) -> None:
        self.dll, found = search.open_library(path)
        self.functions: dict[str, Any] = {}
        self.why = found.why
        self.version = 0
        self.path = found.path
        get_version, version = self.bind("ncclGetVersion"), ctypes.c_int()
        self.path = search.file_of(get_version) or found.path
        self.check(get_version(version), "ncclGetVersion")
        self.version = version.value
        if self.is_host_library():
            self.simd_level()  # a misspelt cap fails here, before any rank waits for this one

    def bind(self, name: str) -> Any:
        """Symbols are looked up on first use, so an old library fails only where it must."""
        if name in self.functions:
            return self.functions[name]
        signature = abi.SIGNATURES.get(name) or abi.EXTENSIONS[name]
        try:
            function = self.dll[name]
        except AttributeError:
            problem = f"{self.path} has no {name}, so it is not NCCL 2.19 or newer"
            if signature.since:
                have = _version_text(self.version)
                problem = f"{name} needs NCCL {signature.since} or newer; {self.path} is {have}"
            raise NcclError(problem) from None
        function.argtypes, function.restype = signature.arguments, signature.result
        return self.functions.setdefault(name, function)

    def has(self, name: str) -> bool:
        return hasattr(self.dll, name)

    def is_host_library(self) -> bool:
        return self.has("statelessCommDiagnose")

    def simd_level(self) -> str:
        """The host library's, under the cap that `STATELESS_PG_SIMD` sets."""
        name = ctypes.c_char_p()
        if self.bind("statelessGetSimdLevel")(name):
            raise NcclError(self.last_error(None).removeprefix("statelessGetSimdLevel: "))
        return _text(name.value)

    def last_error(self, comm: int | None) -> str:
        return _text(self.bind("ncclGetLastError")(comm))

    def explain(self, result: int, comm: int | None = None) -> str:
        detail = self.last_error(comm)
        return _text(self.bind("ncclGetErrorString")(result)) + (f": {detail}" if detail else "")

    def check(self, result: int, name: str) -> None:
        if result:
            raise NcclError(f"{name} failed: {self.explain(result)}")


class NCCLLibrary:
    """A library with NCCL's C ABI.

    With no `path`: `STATELESS_PG_NCCL_PATH`, else the libnccl that torch has loaded, else the one
    in NVIDIA's wheel, else the system's. Raises `NcclError`, with all it tried, if none loads.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._binding = Binding(None if path is None else os.fspath(path))
        #: The file that was loaded.
        self.path = self._binding.path

    def ncclGetRawVersion(self) -> int:
        """The version as NCCL numbers it: 22703 for 2.27.3."""
        return self._binding.version

    def ncclGetVersion(self) -> str:
        return _version_text(self._binding.version)

    def ncclGetErrorString(self, result: int) -> str:
        return _text(self._binding.bind("ncclGetErrorString")(result))

    def ncclGetUniqueId(self) -> abi.UniqueId:
        """A new id, good for one communicator. `bytes(id)` gives its 128 bytes."""
        unique_id = abi.UniqueId()
        self._binding.check(self._binding.bind("ncclGetUniqueId")(unique_id), "ncclGetUniqueId")
        return unique_id

    def __repr__(self) -> str:
        return f"<NCCLLibrary {self.ncclGetVersion()} at {self.path}>"


def binding_of(library: NCCLLibrary) -> Binding:
    return library._binding  # noqa: SLF001


def _version_text(version: int) -> str:
    major, rest = divmod(version, 10000 if version >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace").strip()
