"""vLLM's pickle of a unique id, written from a template and read without running it."""

from __future__ import annotations

import pickle
import pickletools

from stateless_pg._nccl.abi import UNIQUE_ID_BYTES

_CLASS = "ncclUniqueId"
_MODULE = "vllm.distributed.device_communicators.pynccl_wrapper"


def write(unique_id: bytes) -> bytes:
    """A ctypes structure pickles as the call `_ctypes._unpickle(cls, ({}, raw))`."""
    return b"".join(
        [
            pickle.PROTO + b"\3",
            pickle.GLOBAL + b"_ctypes\n_unpickle\n",
            pickle.GLOBAL + f"{_MODULE}\n{_CLASS}\n".encode(),
            pickle.EMPTY_DICT,
            pickle.SHORT_BINBYTES + bytes([len(unique_id)]) + unique_id,
            pickle.TUPLE2 + pickle.TUPLE2 + pickle.REDUCE + pickle.STOP,
        ]
    )


def read(pickled: bytes) -> bytes | None:
    """The id, or None if this is something else."""
    try:
        values = [value for _, value, _ in pickletools.genops(pickled)]
    except ValueError:
        return None
    named = any(isinstance(value, str) and value.endswith(_CLASS) for value in values)
    found = [value for value in values if isinstance(value, bytes)]
    return found[0] if named and list(map(len, found)) == [UNIQUE_ID_BYTES] else None
