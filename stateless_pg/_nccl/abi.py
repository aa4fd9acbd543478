"""NCCL's C ABI, as far as we use it. A test compares all of this with NVIDIA's `nccl.h`."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from enum import IntEnum
from typing import Any, NamedTuple


class Result(IntEnum):
    Success = 0
    UnhandledCudaError = 1
    SystemError = 2
    InternalError = 3
    InvalidArgument = 4
    InvalidUsage = 5
    RemoteError = 6
    InProgress = 7
    Timeout = 8


class DataType(IntEnum):
    Int8 = 0
    Uint8 = 1
    Int32 = 2
    Uint32 = 3
    Int64 = 4
    Uint64 = 5
    Float16 = 6
    Float32 = 7
    Float64 = 8
    Bfloat16 = 9
    Float8e4m3 = 10
    Float8e5m2 = 11


class RedOp(IntEnum):
    Sum = 0
    Prod = 1
    Max = 2
    Min = 3
    Avg = 4


class Diagnosis(IntEnum):
    """What the host library's `statelessCommDiagnose` reports."""

    Nothing = 0
    Waiting = 1
    PeerLost = 2
    Mismatch = 3
    Aborted = 4


UNIQUE_ID_BYTES = 128
SUSPEND_MEM = 1
WIN_COLL_SYMMETRIC = 1
API_MAGIC = 0xCAFEBEEF
CONFIG_UNDEF_INT = -(2**31)
FIRST_VERSION_WITH_FP8 = 22400


class UniqueId(ctypes.Structure):
    # Not c_char, whose arrays stop at the first NUL.
    _fields_ = (("internal", ctypes.c_byte * UNIQUE_ID_BYTES),)


class Config(ctypes.Structure):
    """The first 48 bytes of `ncclConfig_t`, which only ever grows, so every version takes them."""

    _fields_ = (
        ("size", c_size_t),
        ("magic", c_uint),
        ("version", c_uint),
        ("blocking", c_int),
        ("cgaClusterSize", c_int),
        ("minCTAs", c_int),
        ("maxCTAs", c_int),
        ("netName", c_char_p),
        ("splitShare", c_int),
        ("trafficClass", c_int),
    )

    @classmethod
    def new(cls, blocking: bool) -> Config:
        unset = CONFIG_UNDEF_INT
        size = ctypes.sizeof(cls)
        return cls(size, API_MAGIC, 21800, int(blocking), unset, unset, unset, None, unset, unset)


class Signature(NamedTuple):
    arguments: tuple[Any, ...]
    result: Any = c_int
    #: The first NCCL version that has it, where that is later than 2.19.
    since: str | None = None


_Comm = _Stream = _Buffer = _Window = c_void_p
_Type = _Op = _Rank = c_int
_Two = (_Buffer, _Buffer, c_size_t, _Type)
_One = (_Buffer, c_size_t, _Type)

SIGNATURES = {
    "ncclGetVersion": Signature((POINTER(c_int),)),
    "ncclGetErrorString": Signature((c_int,), c_char_p),
    "ncclGetLastError": Signature((_Comm,), c_char_p),
    "ncclGetUniqueId": Signature((POINTER(UniqueId),)),
    "ncclCommInitRankConfig": Signature((POINTER(_Comm), c_int, UniqueId, _Rank, POINTER(Config))),
    "ncclCommSplit": Signature((_Comm, c_int, c_int, POINTER(_Comm), POINTER(Config))),
    "ncclCommGetAsyncError": Signature((_Comm, POINTER(c_int))),
    "ncclCommFinalize": Signature((_Comm,)),
    "ncclCommDestroy": Signature((_Comm,)),
    "ncclCommAbort": Signature((_Comm,)),
    "ncclAllReduce": Signature((*_Two, _Op, _Comm, _Stream)),
    "ncclReduce": Signature((*_Two, _Op, _Rank, _Comm, _Stream)),
    "ncclReduceScatter": Signature((*_Two, _Op, _Comm, _Stream)),
    "ncclBroadcast": Signature((*_Two, _Rank, _Comm, _Stream)),
    "ncclAllGather": Signature((*_Two, _Comm, _Stream)),
    "ncclSend": Signature((*_One, _Rank, _Comm, _Stream)),
    "ncclRecv": Signature((*_One, _Rank, _Comm, _Stream)),
    "ncclGroupStart": Signature(()),
    "ncclGroupEnd": Signature(()),
    "ncclCommWindowRegister": Signature(
        (_Comm, _Buffer, c_size_t, POINTER(_Window), c_int), since="2.27"
    ),
    "ncclCommWindowDeregister": Signature((_Comm, _Window), since="2.27"),
    "ncclCommRevoke": Signature((_Comm, c_int), since="2.28"),
    "ncclCommSuspend": Signature((_Comm, c_int), since="2.29.7"),
    "ncclCommResume": Signature((_Comm,), since="2.29.7"),
}

#: What the host library adds, for what NCCL's ABI cannot say. See docs/host-library.md.
EXTENSIONS = {
    "statelessCommDiagnose": Signature((_Comm, POINTER(c_int), POINTER(c_int), POINTER(c_int))),
    "statelessCommLabelNextCall": Signature((_Comm, c_char_p)),
    "statelessCommCompare": Signature((_Comm, c_char_p)),
    "statelessCommBeginBatch": Signature((_Comm,)),
    "statelessCommEndBatch": Signature((_Comm, POINTER(c_int))),
    "statelessCommWake": Signature((_Comm,)),
    "statelessReduce": Signature((_Buffer, POINTER(_Buffer), c_int, c_size_t, _Type, _Op)),
    "statelessWiden": Signature((_Buffer, _Buffer, c_size_t, _Type, c_int)),
    "statelessNarrow": Signature((_Buffer, _Buffer, c_size_t, _Type)),
    "statelessGetSimdLevel": Signature((POINTER(c_char_p),)),
}
