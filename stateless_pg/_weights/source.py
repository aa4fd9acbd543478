"""Checked `(name, tensor)` pairs from a module, a mapping or a lazy iterable."""

from __future__ import annotations

import functools
import inspect
from collections.abc import ItemsView, Iterable, Iterator, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from stateless_pg._comm import tensors

Source = Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_EXPECTED = "a module, a mapping of names to tensors, or an iterable of (name, tensor) pairs"


def is_lazy(source: Source) -> bool:
    """Whether its tensors are unknown until they are asked for, and valid only until the next."""
    return not isinstance(source, Module | Mapping | ItemsView | list | tuple)


def named_tensors(source: Source) -> Iterator[tuple[str, Tensor]]:
    """The pairs in order, each checked as it is reached. A module gives its `state_dict()`.

    The tensors may be on any device and may require grad. No name comes twice. No tensor is held
    while the source makes the next.
    """
    if isinstance(source, Module):
        source = source.state_dict()
    if isinstance(source, Mapping):
        source = source.items()
    if isinstance(source, Tensor | str | bytes) or not isinstance(source, Iterable):
        raise TypeError(f"the weights must be {_EXPECTED}, not a {type(source).__name__}")
    return map(functools.partial(_checked, set()), source)


def check_unspent(source: Source) -> None:
    if inspect.isgenerator(source) and inspect.getgeneratorstate(source) == inspect.GEN_CLOSED:
        raise ValueError("this generator has been used, so it has no weights left; make a new one")


def spend(source: Source) -> None:
    """After a failure. Another try would send the rest of a generator as if it were the whole."""
    if inspect.isgenerator(source) and inspect.getgeneratorstate(source) == inspect.GEN_SUSPENDED:
        source.close()


def _checked(seen: set[str], item: object) -> tuple[str, Tensor]:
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
        raise TypeError(f"{name!r} must be a torch.Tensor, not a {type(tensor).__name__}")
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{name!r} has no values: it is uninitialised, or on the meta device")
    return name, tensors.check(tensor, repr(name), tensor.device)
