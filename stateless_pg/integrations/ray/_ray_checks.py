"""The refusals that `ray.util.collective` makes before it calls a backend.

A rank that catches one is a call ahead of its peers, so its group must be told.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

from ray.util.collective import collective

from stateless_pg.errors import StatelessError

_COLLECTIVES = "allreduce", "reduce", "broadcast", "allgather", "reducescatter"
_TRANSFERS = "send", "recv"

_thread = threading.local()


def report_to(kind: type[Any]) -> None:
    """Tell groups of class `kind` of each refusal. Call it once."""
    for name in _COLLECTIVES + _TRANSFERS:
        for form in (name, f"{name}_multigpu"):
            _watch(getattr(collective, form), kind, transfer=name in _TRANSFERS)


def passed() -> None:
    """This thread's call has reached its group, which counts any refusal from here on."""
    _thread.passed = True


def _watch(function: Any, kind: type[Any], transfer: bool) -> None:
    rays = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    signature = function.__signature__ = inspect.signature(function)

    def watched(*args: Any, **kwargs: Any) -> Any:
        _thread.passed = False
        try:
            return rays(*args, **kwargs)
        except Exception as error:
            if not (_thread.passed or isinstance(error, StatelessError)):
                with contextlib.suppress(Exception):  # it names no group
                    name = signature.bind(*args, **kwargs).arguments.get("group_name", "default")
                    # This connects a group that was only declared, as the peers' calls do.
                    if isinstance(group := collective.get_group_handle(name), kind):
                        group.note_refusal(transfer)
            raise

    # The function itself is changed, as a caller may have imported it by name already.
    function.__code__, function.__kwdefaults__ = _forward.__code__, {"_to": watched}


def _forward(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    return _to(*args, **kwargs)
