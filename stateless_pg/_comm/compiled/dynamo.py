"""Tells Dynamo how to treat a function, by private marks.

Its public decorators import it, which takes seconds, and put a wrapper around every call.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

_WHY = (
    "of stateless_pg's calls, a graph can hold only all_reduce, all_gather, reduce_scatter, "
    "broadcast and all_to_all, given valid arguments and plain tensors on the communicator's "
    "device, with no stream or async_op, and outside grouped()"
)


def opaque(function: _Function) -> _Function:
    """As `torch.compiler.disable`: a call ends the graph."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_WHY)
    _run_untraced(function)
    return function


def trace_instead(method: Callable[..., Any], twin: Callable[..., Any]) -> None:
    """Dynamo guards the twin's defaults by reading the method's, so it may have no others."""
    vars(method)[_Hidden("_torchdynamo_inline")] = twin
    _run_untraced(method)


class _Hidden(str):
    """An attribute's name that one module of Dynamo's cannot find.

    In torch 2.13 that module swaps a bound method for the bare twin, which after a graph break is
    called with no `self`. If it finds no twin, a later step does, and keeps the method bound.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        asker = sys._getframe(1).f_globals.get("__name__")
        return asker != "torch._dynamo.variables.user_defined" and str(self) == other


def _run_untraced(function: Callable[..., Any]) -> None:
    """Dynamo compiles neither its frames nor those below."""
    # A torch that lacks these names compiles more frames than it need, but must still import us.
    with contextlib.suppress(AttributeError, TypeError):
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        strategy = frames._FrameExecStrategy(skip, skip)
        frames.set_code_exec_strategy(inspect.unwrap(function).__code__, strategy)
