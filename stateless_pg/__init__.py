"""Process groups and NCCL communicators with no global state, on CPUs and GPUs."""

from stateless_pg._codec import register_type
from stateless_pg._comm import PyNcclCommunicator, get_unique_id
from stateless_pg._group import RendezvousServer, StatelessProcessGroup
from stateless_pg._nccl.library import NCCLLibrary
from stateless_pg._nccl.search import host_library_path
from stateless_pg._work import Work
from stateless_pg.errors import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    MismatchError,
    NcclError,
    PeerLostError,
    RendezvousError,
    StatelessError,
)

__all__ = [
    "AbortedError",
    "ClosedError",
    "GroupTimeoutError",
    "MismatchError",
    "NCCLLibrary",
    "NcclError",
    "PeerLostError",
    "PyNcclCommunicator",
    "RendezvousError",
    "RendezvousServer",
    "StatelessError",
    "StatelessProcessGroup",
    "Work",
    "get_unique_id",
    "host_library_path",
    "register_type",
]
