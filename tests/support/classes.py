"""Users' classes of every kind that can be registered, with instances."""

import ctypes
import dataclasses
import datetime as dt
import enum
import operator
import typing
from typing import (
    Annotated,
    Generic,
    TypeVar,
)

import msgspec
import pydantic
import torch

from stateless_pg._codec import register_type

T = TypeVar("T")


class Stop(enum.Enum):
    LENGTH = 1


class Sampling(msgspec.Struct, frozen=True, cache_hash=True, gc=False, array_like=True):
    name: str
    stop: Stop | None = None


@register_type
class Request(msgspec.Struct, dict=True, kw_only=True, rename="camel"):
    all_samplings: list[Sampling]
    seed: int = msgspec.UNSET
    raw: msgspec.Raw = msgspec.Raw(b"1")

    def __post_init__(self):
        self.all_samplings.append(Sampling("added"))
        self.count = len(self.all_samplings)


@dataclasses.dataclass
class Note:
    text: str


@dataclasses.dataclass
class Label:
    text: str


class Box(pydantic.BaseModel, Generic[T]):
    item: T


class Ids(pydantic.RootModel[list[int]]):
    _origin: str = "unknown"


@register_type
class Config(pydantic.BaseModel, extra="allow", frozen=True):
    size: Annotated[int, pydantic.AfterValidator(lambda n: 2 * n), pydantic.Field(alias="n")]
    when: dt.datetime | None = None
    secret: str = pydantic.Field("", exclude=True)
    box: Box[Label] | None = None
    ids: Ids | None = None
    _note: Note | None = None


def model_samples():
    config = Config(n=1, when="2024-01-02T03:04:05+02:00", box={"item": {"text": "a"}}, more=(1,))
    config._note = Note("private")
    ids = Ids([1])
    ids._origin = "here"
    return [
        Request(all_samplings=[Sampling("a", Stop.LENGTH)]),
        *(config, Config(n=2, ids=ids, secret="s"), Config.model_construct(secret="alone")),
    ]


@register_type
@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int
    label: object = dataclasses.field(default=None, kw_only=True)


@register_type(name="scaled")
@dataclasses.dataclass
class Scaled:
    value: int
    factor: dataclasses.InitVar[int]
    double: int = dataclasses.field(init=False)
    never_set: int = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self, factor):
        self.value *= factor
        self.double = 2 * self.value
        self.extra = factor


@register_type
class Point(typing.NamedTuple):
    x: object
    y: object = 0


@register_type
class Color(enum.Enum):
    RED = 1
    ODD = object()


@register_type
class Level(enum.IntEnum):
    LOW = 1


@register_type
class Access(enum.Flag):
    READ = 1
    WRITE = 2


@register_type
class Bits(enum.IntFlag):
    ONE = 1


@register_type
class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 128),)


@register_type
class Packet(ctypes.BigEndianStructure):
    _fields_ = (("kind", ctypes.c_uint16, 3), ("values", ctypes.c_double * 2))


class Money:
    def __init__(self, cents):
        self.cents = operator.index(cents)

    def __eq__(self, other):
        return self.cents == other.cents


register_type(Money, encode=lambda money: money.cents, decode=Money)


def registered_samples():
    return [
        [Money(5), {"a": Money(2**70)}],
        *(Frozen(1, label=Point(torch.ones(2))), Scaled(2, 3), Point(1, (2,)), Color.ODD),
        *(Level.LOW, Access.READ | Access.WRITE, Access(0), Bits(9), Packet(5, (1.0, 2.0))),
        UniqueId.from_buffer_copy(bytes(range(128))),
        {Frozen(1): Color.RED, Point(1): {Level.LOW}, Level.LOW: 1},
    ]
