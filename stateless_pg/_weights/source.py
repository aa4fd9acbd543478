"""Checked `(name, tensor)` pairs from a mapping or an iterable."""

from __future__ import annotations

import functools
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence

from torch import Tensor
from torch.nn import Module

from stateless_pg._weights import extra_state, shards
from stateless_pg._weights.shards import Slice, Value

Given = Tensor | Slice | Sequence[Slice]
Source = Module | Mapping[str, Given] | Iterable[tuple[str, Given]]
Pairs = Iterator[tuple[str, Tensor]]

_EXPECTED = "a module, a mapping of names to tensors, or an iterable of (name, tensor) pairs"
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def is_lazy(source: Source) -> bool:
    """Whether its tensors are unknown until they are asked for, and valid only until the next."""
    return not isinstance(source, Module | Mapping | ItemsView | list | tuple)


def items_of(source: object) -> Iterator[object]:
    if isinstance(source, Mapping):
        source = source.items()
    if isinstance(source, Tensor | str | bytes) or not isinstance(source, Iterable):
        raise TypeError(f"the weights must be {_EXPECTED}, not a {type(source).__name__}")
    return iter(source)


def checked(items: Iterable[object]) -> Iterator[tuple[str, Value]]:
    """The pairs in order, each checked as it is reached.

    The tensors may be on any device and may require grad. No name comes twice. No tensor is held
    while the source makes the next. Extra state that is no tensor is encoded, or if it is None,
    left out.
    """
    return filter(None, map(functools.partial(_checked, set()), items))


def _checked(seen: set[str], item: object) -> tuple[str, Value] | None:
    if not isinstance(item, (tuple, list)) or len(item) != 2:
        hint = "; use named_parameters(), not parameters()" if isinstance(item, Tensor) else ""
        raise TypeError(
            f"item {len(seen)} of the weights is a {type(item).__name__}, "
            f"not a (name, tensor) pair{hint}"
        )
    name, tensor = item
    if not isinstance(name, str):
        raise TypeError(f"the name of item {len(seen)} is a {type(name).__name__}, not a string")
    if name in seen:
        raise ValueError(f"the weights name {name!r} twice")
    seen.add(name)
    if isinstance(tensor, Tensor) and type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH:
        return name, shards.with_values(name, tensor)
    if sharded := shards.describe(name, tensor):
        return name, sharded
    kind = type(tensor).__name__
    if isinstance(tensor, Tensor):
        raise TypeError(f"{name!r} is a {kind}, not a plain tensor or a DTensor")
    if not extra_state.is_named(name):
        raise TypeError(
            f"{name!r} must be a torch.Tensor, a Slice or a list of Slices, not a {kind}"
        )
    return None if tensor is None else (name, extra_state.encode(name, tensor))
