"""What can be told of an iterator without drawing on it.

Use does not show in an iterator of the user's own class, one that is reached through an attribute
or a global, or one that is passed to a generator beside other tensors.
"""

from __future__ import annotations

import dis
import enum
import gc
import inspect
import itertools
import operator
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, ItemsView, Iterator, Mapping
from types import GeneratorType
from typing import Any

from torch import Tensor
from torch.nn import Module

from stateless_pg._weights.stream import WeightStream

_ADAPTERS = (map, zip, filter, enumerate, itertools.starmap, itertools.islice)
_CONTAINERS: tuple[Any, ...] = [], (), {}, {}.values(), {}.items(), OrderedDict()
_OVER_CONTAINERS = {type(iter(each)) for each in _CONTAINERS}


class Wear(enum.IntEnum):
    #: It starts at the start of a container or a module, so what it leaves out is meant.
    FRESH = 0
    UNKNOWN = 1
    #: It draws on a used iterator, but also has tensors that may be what was taken from that.
    PEEKED = 2
    #: It, or what it draws on, has given some of its items already.
    USED = 3


def wear(iterator: object) -> Wear:
    if isinstance(iterator, GeneratorType):
        return _of_generator(iterator)
    if isinstance(iterator, WeightStream):
        return Wear.USED if iterator._name is not None else Wear.FRESH  # noqa: SLF001
    if type(iterator) in _OVER_CONTAINERS:
        return Wear.FRESH if _left(iterator) == len(_container(iterator)) else Wear.USED
    if type(iterator) is itertools.chain:
        return _of_chain(_held(iterator))
    return max(map(wear, _inputs(iterator)), default=Wear.UNKNOWN)


def origin(iterator: object) -> object:
    """The innermost iterator that it is seen to draw on, or itself. None if there are several."""
    inner = [each for each in _inputs(iterator) if isinstance(each, Iterator)]
    return None if inner[1:] else origin(inner[0]) if inner else iterator


def watch(iterator: object) -> Callable[[], bool | None]:
    """Says later whether the rest of it has been taken, or None if that cannot be seen."""
    if not isinstance(iterator, GeneratorType):
        return lambda: None
    if inspect.getgeneratorstate(iterator) != inspect.GEN_SUSPENDED:
        return lambda: False
    held = weakref.ref(iterator)
    return lambda: (live := held()) and live.gi_frame is None


def weakly(iterator: object) -> Callable[[], object]:
    try:
        return weakref.ref(iterator)
    except TypeError:  # holding it would hold its tensors
        return lambda: None


def _of_generator(generator: GeneratorType[Any, Any, Any]) -> Wear:
    if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED:
        return Wear.USED
    given, code = inspect.getgeneratorlocals(generator), generator.gi_code
    if code.co_name in ("named_parameters", "named_buffers") and isinstance(
        given.get("self"), Module
    ):
        return Wear.FRESH
    inputs = _inputs(generator)
    found = max(map(wear, inputs), default=Wear.UNKNOWN)
    if ".0" in given and sum(op.opname == "FOR_ITER" for op in dis.get_instructions(code)) == 1:
        return found
    return _given_back(found, inputs) if found else Wear.UNKNOWN


def _of_chain(held: list[Any]) -> Wear:
    if not held or type(held[0]) not in _OVER_CONTAINERS:
        return max(wear(held[0]), Wear.UNKNOWN) if held else Wear.USED
    if wear(held[0]) is Wear.USED:
        return Wear.USED
    parts = _container(held[0])
    parts = list(parts.values() if isinstance(parts, dict) else parts)
    found = (
        Wear.FRESH if isinstance(part, Collection) else _given_back(wear(part), parts[:index])
        for index, part in enumerate(parts)
    )
    return max(found, default=Wear.FRESH)


def _given_back(found: Wear, beside: list[Any]) -> Wear:
    return Wear.PEEKED if found is Wear.USED and any(map(_has_a_tensor, beside)) else found


def _has_a_tensor(value: object, depth: int = 2) -> bool:
    """Whether it is a tensor, a pair, or a collection or a fresh iterator of pairs."""
    if type(value) in _OVER_CONTAINERS and wear(value) is Wear.FRESH:
        value = _container(value)
    if depth and isinstance(value, list | tuple | deque | ItemsView | Mapping):
        parts = value.values() if isinstance(value, Mapping) else value
        return any(_has_a_tensor(part, depth - 1) for part in parts)
    return isinstance(value, Tensor)


def _inputs(iterator: object) -> list[Any]:
    """A generator expression's first iterable, a generator's variables, or an adapter's sources."""
    if isinstance(iterator, GeneratorType):
        given = inspect.getgeneratorlocals(iterator)
        return [given[".0"]] if ".0" in given else [v for v in given.values() if v is not iterator]
    if type(iterator) in (map, zip):
        return list(_held(iterator)[0])
    return _held(iterator)[:1] if type(iterator) in _ADAPTERS else []


def _held(iterator: object) -> list[Any]:
    """These show it to the garbage collector alone. From Python 3.12, some list their type too."""
    return [each for each in gc.get_referents(iterator) if each is not type(iterator)]


def _container(iterator: object) -> Collection[Any]:
    """An exhausted iterator has let go of its own, and gets one that it cannot have all left of."""
    held = _held(iterator)
    return held[0] if held and isinstance(held[0], Collection) else [None]


def _left(iterator: Any) -> int:
    left = operator.length_hint(iterator, -1)
    return len(iterator.__reduce__()[1][0]) if left < 0 else left
