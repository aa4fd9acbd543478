"""Checked `(name, tensor)` pairs from a mapping or an iterable."""

from __future__ import annotations

import functools
from collections.abc import ItemsView, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from stateless_pg._core import tensors
from stateless_pg._weights import extra_state

Source = Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]
Pairs = Iterator[tuple[str, Tensor]]

_EXPECTED = "a module, a mapping of names to tensors, or an iterable of (name, tensor) pairs"
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_GATHER = (
    "if it is a shard, call torch's get_model_state_dict(model, options=StateDictOptions("
    "full_state_dict=True, cpu_offload=True)) on every trainer rank, and send rank 0's result"
)


def is_lazy(source: Source) -> bool:
    """Whether its tensors are unknown until they are asked for, and valid only until the next."""
    return not isinstance(source, Module | Mapping | ItemsView | list | tuple)


def items_of(source: object) -> Iterator[object]:
    if isinstance(source, Mapping):
        source = source.items()
    if isinstance(source, Tensor | str | bytes) or not isinstance(source, Iterable):
        raise TypeError(f"the weights must be {_EXPECTED}, not a {type(source).__name__}")
    return iter(source)


def checked(items: Iterable[object], advice: str = _GATHER) -> Pairs:
    """The pairs in order, each checked as it is reached.

    The tensors may be on any device and may require grad. No name comes twice. No tensor is held
    while the source makes the next. Extra state that is no tensor is encoded, or if it is None,
    left out. `advice` says what to do about a tensor that wraps others.
    """
    return filter(None, map(functools.partial(_checked, set(), advice), items))


def _checked(seen: set[str], advice: str, item: object) -> tuple[str, Tensor] | None:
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
    if not isinstance(tensor, Tensor):
        if not extra_state.is_named(name):
            raise TypeError(f"{name!r} must be a torch.Tensor, not a {type(tensor).__name__}")
        return None if tensor is None else (name, extra_state.encode(name, tensor))
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        raise TypeError(f"{name!r} is a {type(tensor).__name__}, not a plain tensor; {advice}")
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{name!r} has no values: it is uninitialised, or on the meta device")
    return name, tensors.check(tensor, repr(name), tensor.device)
