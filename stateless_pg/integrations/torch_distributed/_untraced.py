"""Keeps `torch.compile` out of the methods that torch's C++ calls from compiled code."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def untraced(cls: _Class) -> _Class:
    """As `torch.compiler.disable` on each method, but that imports Dynamo and slows every call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for method in filter(inspect.isfunction, vars(cls).values()):
        frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
        method.__dict__["_torchdynamo_disable"] = True
    return cls
