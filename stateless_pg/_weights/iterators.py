"""What can be told of an iterator without drawing on it."""

from __future__ import annotations

import dis
import enum
import gc
import inspect
import itertools
import operator
from collections import OrderedDict
from collections.abc import Collection
from types import GeneratorType
from typing import Any

import torch
from torch.nn import Module

from stateless_pg._weights.stream import WeightStream

_ADAPTERS = (map, zip, filter, enumerate, itertools.starmap, itertools.islice)
_CONTAINERS: tuple[Any, ...] = [], (), {}, {}.values(), {}.items(), OrderedDict()
_OVER_CONTAINERS = {type(iter(each)) for each in _CONTAINERS}
_SETTINGS = (str, int, float, type(None), torch.dtype, torch.device)


class Wear(enum.IntEnum):
    #: It starts at the start of a container or a module, so what it leaves out is meant.
    FRESH = 0
    UNKNOWN = 1
    #: It, or what it draws on, has given some of its items already.
    USED = 2


def wear(iterator: object) -> Wear:
    if isinstance(iterator, GeneratorType):
        return _of_generator(iterator)
    if isinstance(iterator, WeightStream):
        return Wear.USED if iterator._name is not None else Wear.FRESH
    kind = type(iterator)
    if kind in _OVER_CONTAINERS:
        return Wear.FRESH if _left(iterator) == len(_container(iterator)) else Wear.USED
    # These show what they draw on to the garbage collector alone.
    if kind in _ADAPTERS:
        held = gc.get_referents(iterator)
        inner = held[0] if kind in (map, zip) else held[:1]
        return max(map(wear, inner), default=Wear.UNKNOWN)
    if kind is itertools.chain:
        return _of_chain(gc.get_referents(iterator))
    return Wear.UNKNOWN


def lists_a_module(iterator: object) -> bool:
    """Whether it is a module's own `named_parameters()` or `named_buffers()`."""
    return (
        isinstance(iterator, GeneratorType)
        and iterator.gi_code.co_name in ("named_parameters", "named_buffers")
        and isinstance(inspect.getgeneratorlocals(iterator).get("self"), Module)
    )


def _of_generator(generator: GeneratorType[Any, Any, Any]) -> Wear:
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return Wear.USED
    if lists_a_module(generator):
        return Wear.FRESH
    given = inspect.getgeneratorlocals(generator)
    if ".0" in given:  # a generator expression's first iterable
        loops = sum(step.opname == "FOR_ITER" for step in dis.get_instructions(generator.gi_code))
        return max(wear(given[".0"]), Wear.FRESH if loops == 1 else Wear.UNKNOWN)
    # With more inputs than one, another may hold what was taken, as after a look at the first item.
    inputs = [
        each
        for each in given.values()
        if not (isinstance(each, _SETTINGS) or inspect.isroutine(each))
    ]
    return max(wear(inputs[0]), Wear.UNKNOWN) if len(inputs) == 1 else Wear.UNKNOWN


def _of_chain(held: list[Any]) -> Wear:
    if not held or type(held[0]) not in _OVER_CONTAINERS:
        return max(wear(held[0]), Wear.UNKNOWN) if held else Wear.USED
    if wear(held[0]) is Wear.USED:
        return Wear.USED
    parts = _container(held[0])
    parts = parts.values() if isinstance(parts, dict) else parts
    found = [Wear.FRESH if isinstance(part, Collection) else wear(part) for part in parts]
    # A later part may be the rest of an iterator whose first item an earlier part holds.
    return max(found[:1] + [min(each, Wear.UNKNOWN) for each in found], default=Wear.FRESH)


def _container(iterator: object) -> Collection[Any]:
    """An exhausted iterator has let go of its own, and gets one that it cannot have all left of."""
    held = gc.get_referents(iterator)
    return held[0] if held and isinstance(held[0], Collection) else [None]


def _left(iterator: Any) -> int:
    left = operator.length_hint(iterator, -1)
    return len(iterator.__reduce__()[1][0]) if left < 0 else left
