"""The plain values of the standard library and of torch, as one table.

A message only ever chooses a row. Each field's type is checked before a constructor sees it, as
many would iterate over a huge range, or parse a string, if they were given one.
"""

import argparse
import array
import collections
import datetime as dt
import decimal
import fractions
import functools
import ipaddress
import operator
import pathlib
import pickle
import time
import types
import uuid
import zoneinfo
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed import ReduceOp
from torch.torch_version import TorchVersion

from .format import Node, Tag, Unreceivable, Unsendable, require, type_name

#: Reducing a fraction and measuring a range take time quadratic in this.
_MOST_BITS = 1 << 16
_EXACT = decimal.Context(traps=[decimal.InvalidOperation])
#: Their attributes travel beside them. For all but the first, that is all there is.
WITH_ATTRIBUTES = (
    collections.Counter,
    collections.ChainMap,
    collections.UserDict,
    collections.UserList,
    types.SimpleNamespace,
    argparse.Namespace,
)
_FACTORIES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(bool, int, float, complex, str, bytes, bytearray, list, tuple, set, frozenset, dict),
        *(collections.OrderedDict, collections.defaultdict, collections.deque, *WITH_ATTRIBUTES),
        *(decimal.Decimal, fractions.Fraction, dt.timedelta),
    )
}


class _Kind(NamedTuple):
    cls: Any
    #: The type of each field. A list or a dict comes last, and is the value's contents.
    fields: tuple[Any, ...]
    split: Callable[[Any], Iterable[Any]]
    #: By default the class itself.
    build: Callable[..., Any] | None = None


def _text(obj: Any) -> tuple[str]:
    return (str(obj),)


def _bounded(*numbers: Any) -> list[int]:
    whole = [int(number) for number in numbers]
    require(
        max(map(int.bit_length, whole)) <= _MOST_BITS,
        f"a range or a Fraction holds a number of over {_MOST_BITS:,} bits; send it as integers",
    )
    return whole


def _look_up(table: Mapping[str, Any], name: str) -> Any:
    if name not in table:
        raise Unreceivable(f"this process, with torch {torch.__version__}, has no {name[:60]!r}")
    return table[name]


def _constants(cls: type) -> _Kind:
    table = {str(value): value for value in list(vars(torch).values()) if type(value) is cls}
    return _Kind(cls, (str,), _text, functools.partial(_look_up, table))


def _moment(cls: Any, names: str) -> _Kind:
    read = operator.attrgetter("fold", *names.split(), "tzinfo")
    fields = (*[int] * (1 + len(names.split())), dt.tzinfo | None)
    return _Kind(cls, fields, read, lambda fold, *rest: cls(*rest, fold=fold))


_zone_keys = functools.cache(zoneinfo.available_timezones)


def _split_zone(zone: zoneinfo.ZoneInfo) -> tuple[str]:
    try:
        zone.__reduce__()  # raises for one read from a file, whose key need not describe it
        if zone.key in _zone_keys():
            return (zone.key,)
    except pickle.PicklingError:
        pass
    raise Unsendable("a ZoneInfo that is not a standard time zone", "convert it with astimezone()")


def _build_zone(key: str) -> zoneinfo.ZoneInfo:
    if key not in _zone_keys():  # ZoneInfo would open or import whatever the key spells
        raise Unreceivable(f"this process has no time zone {key[:60]!r}; install or update tzdata")
    return zoneinfo.ZoneInfo(key)


def _split_defaultdict(mapping: Any) -> tuple[str | None, dict[Any, Any]]:
    factory = mapping.default_factory
    name = getattr(factory, "__name__", None)
    if _FACTORIES.get(str(name)) is not factory:
        raise Unsendable(
            f"a defaultdict whose factory is {name or type_name(type(factory))}",
            "convert it with dict(), give it a plain type such as list or int as its factory",
        )
    return name, dict(mapping)


def _build_deque(most: int | None, items: list[Any]) -> collections.deque[Any]:
    require(most is None or len(items) <= most, "a deque is longer than its maxlen")
    return collections.deque(items, most)


def _build_reduce_op(op: Any, factor: Any) -> Any:
    require((op.name == "PREMUL_SUM") == (factor is not None), "a ReduceOp has the wrong factor")
    return (
        ReduceOp(op) if factor is None else torch._C._distributed_c10d._make_nccl_premul_sum(factor)
    )


_KINDS = [
    *(
        _Kind(cls, (str,), _text)
        for cls in (
            *(pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath, TorchVersion),
            *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
            *(ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface),
        )
    ),
    _Kind(types.EllipsisType, (), lambda _: ()),
    _Kind(decimal.Decimal, (str,), _text, lambda text: decimal.Decimal(text, _EXACT)),
    _Kind(
        fractions.Fraction,
        (int, int),
        lambda ratio: _bounded(ratio.numerator, ratio.denominator),
        lambda *numbers: fractions.Fraction(*_bounded(*numbers)),
    ),
    _Kind(
        range,
        (int, int, int),
        lambda span: _bounded(span.start, span.stop, span.step),
        lambda *numbers: range(*_bounded(*numbers)),
    ),
    _Kind(
        uuid.UUID,
        (bytes, int | None),
        operator.attrgetter("bytes", "is_safe.value"),
        lambda data, safe: uuid.UUID(bytes=data, is_safe=uuid.SafeUUID(safe)),
    ),
    _Kind(array.array, (str, bytes), lambda items: (items.typecode, items.tobytes())),
    _Kind(dt.date, (int, int, int), operator.attrgetter("year", "month", "day")),
    _moment(dt.time, "hour minute second microsecond"),
    _moment(dt.datetime, "year month day hour minute second microsecond"),
    _Kind(dt.timedelta, (int, int, int), operator.attrgetter("days", "seconds", "microseconds")),
    _Kind(
        dt.timezone,
        (dt.timedelta, str | None),
        lambda zone: (*zone.__getinitargs__(), None)[:2],
        lambda offset, name: dt.timezone(offset) if name is None else dt.timezone(offset, name),
    ),
    _Kind(zoneinfo.ZoneInfo, (str,), _split_zone, _build_zone),
    _Kind(time.struct_time, (tuple, dict), lambda moment: moment.__reduce__()[1]),
    _Kind(slice, (list,), lambda cut: [[cut.start, cut.stop, cut.step]], lambda xs: slice(*xs)),
    _Kind(collections.deque, (int | None, list), lambda xs: (xs.maxlen, list(xs)), _build_deque),
    _Kind(collections.Counter, (dict,), lambda counts: [dict(counts)]),
    _Kind(
        collections.defaultdict,
        (str | None, dict),
        _split_defaultdict,
        lambda name, items: collections.defaultdict(name and _FACTORIES[name], items),
    ),
    *(_Kind(cls, (), lambda _: ()) for cls in WITH_ATTRIBUTES[1:]),
    *map(_constants, (torch.layout, torch.memory_format, torch.qscheme)),
    _Kind(
        ReduceOp.RedOpType,
        (str,),
        lambda op: [op.name],
        functools.partial(_look_up, ReduceOp.RedOpType.__members__),
    ),
    _Kind(
        ReduceOp,
        (ReduceOp.RedOpType, float | torch.Tensor | None),
        lambda op: op.__getstate__(),
        _build_reduce_op,
    ),
    *(_Kind(cls, (list,), lambda xs: [list(xs)]) for cls in torch.return_types.all_return_types),
]
# Not by module, which differs between versions of Python.
_BY_NAME = {kind.cls.__name__: kind for kind in _KINDS}
assert len(_BY_NAME) == len(_KINDS)
TYPES = [kind.cls for kind in _KINDS]


def split(obj: Any) -> Node:
    name = type(obj).__name__
    return Tag.VALUE, name, *_BY_NAME[name].split(obj)


def build(name: Any, *fields: Any) -> Any:
    require(type(name) is str, "a value's kind must be a string")
    kind = _look_up(_BY_NAME, name)
    require(
        len(fields) == len(kind.fields) and all(map(isinstance, fields, kind.fields)),
        f"a {name} has the wrong fields",
    )
    return (kind.build or kind.cls)(*fields)
