"""`torch.compile` of code that calls a communicator. Nothing here imports Dynamo.

Dynamo traces a collective's twin in its place, so a plain call pays nothing. The twin records a
custom op. When the graph runs, the op makes the plain call, which does all the checking. Any other
call ends the graph, and runs with Dynamo off.
"""

from __future__ import annotations

import inspect
from typing import TypeVar

from stateless_pg._comm.compiled import dynamo, ops
from stateless_pg._comm.compiled.ops import register
from stateless_pg._comm.compiled.twins import Twins
from stateless_pg._comm.dispatch import Dispatcher
from stateless_pg._group import StatelessProcessGroup
from stateless_pg._work import Work

__all__ = ["register", "traceable"]

_Class = TypeVar("_Class", bound=type)


def traceable(cls: _Class) -> _Class:
    """Give the communicator's class its twins, and keep Dynamo out of every other call."""
    for owner in (cls, Dispatcher, Work, *StatelessProcessGroup.__mro__[:-1]):
        for name, member in vars(owner).items():
            function = getattr(member, "__func__", member)
            if not inspect.isfunction(function) or (name[0] == "_" and not name.endswith("__")):
                continue
            if owner is cls and inspect.isfunction(twin := vars(Twins).get(name)):
                ops.methods[name] = function
                dynamo.trace_instead(function, twin)
            else:
                dynamo.opaque(function)
    return cls
