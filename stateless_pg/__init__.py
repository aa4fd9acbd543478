"""Process groups and NCCL communicators with no global state, on CPUs and GPUs."""

from stateless_pg._codec import register_type
from stateless_pg._comm.communicator import PyNcclCommunicator
from stateless_pg._comm.setup.connect import get_unique_id
from stateless_pg._group.process_group import StatelessProcessGroup
from stateless_pg._group.server.public import RendezvousServer
from stateless_pg._nccl.library import NCCLLibrary
from stateless_pg._nccl.search import host_library_path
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
    "get_unique_id",
    "host_library_path",
    "register_type",
]
