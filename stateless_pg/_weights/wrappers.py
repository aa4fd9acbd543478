"""The names that a module's tensors have without torch's wrappers."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from torch.nn import Module

#: Each wrapper's module and class, and the child that it wraps.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module"),
)
#: What wrappers put into names. Only `module` is also a name that a user might choose.
PREFIXES = frozenset(child for _, _, child in _WRAPPERS)
ADVICE = "pass the module itself, which goes by its names without wrappers"


def unwrapped(module: Module, keys: Iterable[str]) -> list[str]:
    """Keys may have a wrapper's prefix or not, as some wrappers take theirs out of the state."""
    if not any(map(_wrapped_child, module.modules())):
        return list(keys)
    return [_unwrapped(module, key) for key in keys]


def bare(name: str) -> str:
    """A guess from the name alone, so it never decides where a tensor is written."""
    return ".".join(part for part in name.split(".") if part not in PREFIXES)


def differ_by_a_prefix(one: str, other: str) -> bool:
    """A guess too: by a wrapper's anywhere, or by any at the start."""
    short, long = sorted((f".{bare(one)}", f".{bare(other)}"), key=len)
    return long.endswith(short)


def _unwrapped(root: Module, key: str) -> str:
    kept: list[str] = []
    node: Module | None = root
    for part in key.split("."):
        while node is not None and (child := _wrapped_child(node)) and part not in node._modules:
            node = node._modules[child]
        if node is None or part != _wrapped_child(node):
            kept.append(part)
        node = None if node is None else node._modules.get(part)
    return ".".join(kept)


def _wrapped_child(module: Module) -> str | None:
    # A class that nobody has imported has no instances, and some take seconds to import.
    for home, kind, child in _WRAPPERS:
        if child in module._modules and isinstance(
            module, getattr(sys.modules.get(home), kind, ())
        ):
            return child
    return None
