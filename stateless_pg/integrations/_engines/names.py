"""Refuses what no engine can load, as it may skip that in silence."""

from __future__ import annotations

from collections.abc import Iterator

from torch.nn import Module

from stateless_pg._weights import extra_state, wrappers
from stateless_pg._weights.shards import Value
from stateless_pg._weights.source import Source
from stateless_pg._weights.source_pass import Vet

_Pairs = Iterator[tuple[str, Value]]


def vet_for(source: Source) -> Vet:
    """A module's names have lost their wrappers' prefixes already."""
    return _only_tensors if isinstance(source, Module) else _without_wrappers


def _only_tensors(pairs: _Pairs) -> _Pairs:
    return map(_loadable, pairs)


def _loadable(pair: tuple[str, Value]) -> tuple[str, Value]:
    if type(pair[1]) is extra_state.Encoded:
        raise TypeError(
            f"{pair[0]!r} is extra state that is no tensor, which the server cannot receive; "
            "push the state_dict() without it"
        )
    if pair[0].startswith("base_model.model."):
        raise ValueError(
            f"{pair[0]!r} is a PEFT model's name, which the server does not know; merge the "
            "adapter, and push the weights under the checkpoint's names"
        )
    return pair


def _without_wrappers(pairs: _Pairs) -> _Pairs:
    complaint = f"a wrapper's prefix, which the server does not know; {wrappers.ADVICE}"
    roots = set()
    for name, tensor in _only_tensors(pairs):
        parts = name.split(".")[:-1]
        if wrappers.PREFIXES.intersection(parts) - {"module"}:
            raise ValueError(f"{name!r} has {complaint}")
        roots.update(parts[:1] or [""])
        yield name, tensor
        del tensor
    if roots == {"module"}:  # with others beside it, it is a child's own name
        raise ValueError(f"every name begins with 'module.', {complaint}")
