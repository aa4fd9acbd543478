"""The fast path for the usual call: plain tensors of a type that NCCL has, outside any group.

At small sizes, Python and ctypes are nine tenths of a call. So a small extension module,
csrc/python, checks such tensors and calls the function pointers that ctypes found. It declines,
having done nothing, whatever it cannot see to be one valid step. The planner then takes the call,
so it alone refuses calls and words the reasons, and it serves for all where the module is missing.
"""

from __future__ import annotations

import ctypes
import importlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.distributed import ReduceOp

from stateless_pg._comm.backends.base import Backend
from stateless_pg._comm.backends.library import FUNCTIONS
from stateless_pg._comm.dispatch import Dispatcher
from stateless_pg._core.call import public_error
from stateless_pg._core.failure import Failure
from stateless_pg._core.reduce_op import NAMES

#: (kind, source, target, op, peer, stream), with None for whatever the call does not have.
#: Returns whether it made the call.
Attempt = Callable[[int, object, object, object, object, object], bool]

ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, SEND, RECV = range(len(FUNCTIONS))

_CALLS = tuple(FUNCTIONS)
# Twice over in NCCL's order.
_OPS = (
    *(ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MAX, ReduceOp.MIN, ReduceOp.AVG),
    *NAMES,
)

try:
    trampoline: Any = importlib.import_module("stateless_pg._comm._trampoline")
except ImportError:  # it is built only where Python's headers are installed
    trampoline = None

#: A quicker way to look at a tensor, in recent versions of torch.
dlpack = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)


def decline(
    kind: int, source: object, target: object, op: object, peer: object, stream: object
) -> bool:
    return False


def route(backend: Backend, calls: Dispatcher, device: torch.device) -> Attempt:
    direct = backend.fast_calls()
    if trampoline is None or direct is None:
        return decline
    cell, functions, wait_result, ledger, news = direct

    # The module holds the backend's lock around these two, as `Backend.guard` would.
    def finish(kind: int, result: int) -> None:
        wait_result(_CALLS[kind], result, backend.known_failure)
        if backend.overlap:
            raise Failure(backend.overlap)
        if backend.closed:
            backend.release(clean=True)

    def failed(kind: int, error: BaseException) -> NoReturn:
        error = backend.fail(error)
        if backend.closed:
            backend.release(clean=True)
        if isinstance(error, Failure):
            error = public_error(error.cause, _CALLS[kind], backend.monitor.label)
        try:
            raise error from None
        finally:
            del error  # or it and this frame would keep each other, and the callers' tensors

    def interrupted(kind: int, error: BaseException) -> NoReturn:
        raise calls.public(_CALLS[kind], error)

    blockers: list[tuple[object, str]] = [(backend, "closed"), (backend, "failure")]
    blockers += [(calls, "suspended"), (backend.monitor, "cause"), *news]
    fields = SimpleNamespace(
        tensor_type=torch.Tensor,
        parameter_type=torch.nn.Parameter,
        sample=torch.empty(0, device="cpu"),
        dlpack=dlpack,
        natives=dict(backend.natives),
        gpu=device.index if device.type == "cuda" else -1,
        ops=_OPS,
        rank=backend.monitor.rank,
        world_size=backend.monitor.world_size,
        cell=cell,
        cell_address=ctypes.addressof(cell),
        functions=tuple(ctypes.cast(functions[c], ctypes.c_void_p).value for c in _CALLS),
        blockers=tuple(
            each for owner, name in blockers for each in (vars(owner), sys.intern(name))
        ),
        batches=calls.batches,
        jobs=calls.background.pending,
        claims=backend.claims,
        untold=calls.refusals.untold,
        counters=(backend.fast_lane, backend.calls, backend.last_thread),
        thread_address=ctypes.addressof(backend.last_thread),
        calls_address=ctypes.addressof(backend.calls),
        lane_address=ctypes.addressof(backend.fast_lane),
        lifeline=-1 if ledger else backend.monitor.fileno(),  # on a GPU, the watchdog reads it
        acquire=backend.lock.acquire,
        lock=backend.lock,
        ledger=ledger,
        finish=finish,
        failed=failed,
        interrupted=interrupted,
    )
    attempt: Attempt = trampoline.Route(fields).attempt
    return attempt
