"""Python attributes of tensors and plain values. They travel in a node around their owner's."""

from typing import Any

import torch

from . import values
from .format import require

_OWNERS = frozenset(values.WITH_ATTRIBUTES)


def of(obj: Any) -> dict[str, Any]:
    if not _has_attributes(obj):
        return {}
    # A function on a tensor, such as vLLM's `weight_loader`, is a hook, and no part of its value.
    hooks = isinstance(obj, torch.Tensor)
    return {
        name: value
        for name, value in vars(obj).items()
        if _is_callers(obj, name) and not (hooks and callable(value))
    }


def build(obj: Any, attributes: Any) -> Any:
    require(
        _has_attributes(obj)
        and type(attributes) is dict
        and all(_is_callers(obj, name) for name in attributes),
        "an object has attributes that it cannot have",
    )
    vars(obj).update(attributes)
    return obj


def _has_attributes(obj: Any) -> bool:
    return type(obj) in _OWNERS or isinstance(obj, torch.Tensor)


def _is_callers(obj: Any, name: Any) -> bool:
    """torch's own are the compiler's notes, and the parts of a jagged tensor, which are checked."""
    if type(obj) in _OWNERS:
        return True
    return not str.startswith(name, "_" if obj.layout is torch.jagged else "_dynamo")
