"""msgspec's and pydantic's classes, and the classes that a registered one declares."""

import dataclasses
import datetime as dt
import enum
import sys
import types
from typing import (
    NamedTuple,
)

import msgspec
import pydantic
import pytest
import torch

from stateless_pg._codec import decode, encode, register_type
from stateless_pg.testing import run_ranks
from tests.support.classes import (
    Box,
    Config,
    Label,
    Note,
    Request,
    Sampling,
    model_samples,
)
from tests.support.objects import pack, round_trip


def test_a_struct_arrives_as_it_was_and_its_post_init_does_not_run_again():
    sent = model_samples()[0]
    got = round_trip(sent)
    assert type(got) is Request and got == sent and len(got.all_samplings) == got.count == 2
    assert got.seed is msgspec.UNSET and type(got.raw) is msgspec.Raw
    assert msgspec.json.encode(got) == msgspec.json.encode(sent)


def test_a_struct_leaves_its_cached_hash_behind():
    sampling = Sampling("a")
    fresh = pack(sampling)
    assert {sampling: 1}[decode(fresh)] == 1 and pack(sampling) == fresh


def test_a_model_arrives_as_it_was_and_is_not_validated_again():
    for sent in model_samples()[1:]:
        got = round_trip(sent)
        assert type(got) is Config and got.__getstate__() == sent.__getstate__()
        assert got.model_dump_json(exclude_unset=True) == sent.model_dump_json(exclude_unset=True)
    first, second, _ = round_trip(model_samples()[1:])
    assert (first.size, first._note, first.more) == (2, Note("private"), (1,))
    assert type(first.box) is Box[Label] and first.when.utcoffset() == dt.timedelta(hours=2)
    assert (second.secret, second.ids._origin) == ("s", "here")
    assert second.model_fields_set == {"size", "ids", "secret"}


@pytest.mark.parametrize("base", [msgspec.Struct, pydantic.BaseModel])
def test_a_model_whose_fields_differ_is_refused(base):
    def define(field):
        body = {"__annotations__": {field: int}, "__module__": __name__}
        return register_type(type(base)("Versioned", (base,), body))

    message = pack(define("old")(old=1))
    define("new")
    with pytest.raises(TypeError, match="differ"):
        decode(message)


def module_of(source, monkeypatch, name="declaring"):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    vars(module).update(vars(sys.modules["typing"]), __name__=name, register_type=register_type)
    exec("from dataclasses import dataclass\n" + source, vars(module))
    return module


@pytest.mark.parametrize(
    "hint",
    [
        *("Inner", "Optional[Inner]", "int | Inner", "dict[str, list[tuple[Inner, ...]]]"),
        *("Annotated[Inner, Other]", "list['Inner']", "Final[Inner]", "Alias", "Named", "Row"),
        *("Bounded", "Sequence[Middle]", "Holder.Middle", "Literal[Kind.A, 'Other'] | Inner"),
        "tuple[Inner, type[Other], Callable[[Other], None]]",
    ],
)
@pytest.mark.parametrize("quoted", [False, True])
def test_a_class_brings_those_that_it_declares_and_no_other(hint, quoted, monkeypatch):
    source = f"""
import enum
Kind = enum.Enum("Kind", "A")
@dataclass
class Inner: pass
@dataclass
class Other: pass
class Middle(NamedTuple):
    inner: Inner
    outer: "Outer"
class Holder:
    Middle = Middle
class Row(TypedDict):
    inner: Inner
Alias = Union[Inner, list["Alias"]]
Named, Bounded = NewType("Named", Inner), TypeVar("Bounded", bound=Inner)
@dataclass
class Base:
    field: {repr(hint) if quoted else hint}
    shared: ClassVar[Other]
@dataclass
class Outer(Base):
    again: "Outer | OnlyForTypeCheckers[int] | None" = None
"""
    m = module_of(source, monkeypatch)
    sent = register_type(m.Outer)([m.Inner(), *([m.Kind.A] * ("Kind" in hint))], m.Outer(1))
    assert round_trip(sent) == sent
    with pytest.raises(TypeError, match=r"register_type\(Other\)"):
        encode(m.Other())


def test_a_class_may_be_declared_before_it_is_defined(monkeypatch):
    source = """
@register_type
@dataclass
class Outer:
    inner: "Inner"
@dataclass
class Inner:
    size: int
"""

    def member(group):
        m = module_of(source, monkeypatch, "forward")
        sent = m.Outer(m.Inner(1))
        return group.broadcast_obj(sent, 0) == sent

    assert run_ranks(member, 2) == [True, True]


def test_a_functions_own_classes_are_found_by_name():
    class Mode(enum.Enum):
        ON = 1

    class Pair(NamedTuple):
        mode: "Mode"

    @register_type
    class Plan(msgspec.Struct):
        pair: "Pair"
        weights: "torch.Tensor | None" = None

    assert round_trip(Plan(Pair(Mode.ON))) == Plan(Pair(Mode.ON))


@pytest.mark.parametrize("order", [("Inner", "Outer"), ("Outer", "Inner")])
def test_a_declared_class_keeps_a_name_and_a_pair_of_its_own(order, monkeypatch):
    source = "@dataclass\nclass Inner: size: int\n@dataclass\nclass Outer: inner: Inner"

    def member(group):
        m = module_of(source, monkeypatch, f"place{group.rank}")
        pair = {"encode": lambda inner: inner.size + 1, "decode": m.Inner}
        for name in order:
            register_type(getattr(m, name), name=name, **(pair if name == "Inner" else {}))
        return group.all_gather_obj(m.Outer(m.Inner(1)))[1 - group.rank] == m.Outer(m.Inner(2))

    assert run_ranks(member, 2) == [True, True]


def test_a_declared_class_never_passes_for_its_namesake():
    first, second, third = (dataclasses.make_dataclass("Twin", ["a"]) for _ in range(3))
    register_type(dataclasses.make_dataclass("Twins", [("a", first), ("b", second)]))
    assert type(round_trip(first(1))) is first
    heir = register_type(dataclasses.make_dataclass("Heir", ["a"]), name=f"{first.__module__}.Twin")
    register_type(dataclasses.make_dataclass("Late", [("a", third)]))
    assert type(round_trip(heir(1))) is heir
    for twin in (first, second, third):
        with pytest.raises(TypeError, match="register_type"):
            encode(twin(1))


@dataclasses.dataclass
class Guarded:
    size: int
    key: str = ""

    def __getstate__(self):
        return {"size": self.size}


class Rebuilt(pydantic.BaseModel):
    size: int

    def __reduce__(self):
        return int, (self.size,)


class Open(enum.IntEnum):
    KNOWN = 1

    @classmethod
    def _missing_(cls, value):
        member = int.__new__(cls, value)
        member._name_, member._value_ = f"UNKNOWN_{value}", value
        return member


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    size: int


def test_a_declared_class_that_says_how_it_is_pickled_does_not_go_by_value():
    def pickled(obj):
        return decode(b"".join(encode(obj, allow_pickle=True)), allow_pickle=True)

    hint = Guarded | Rebuilt | Open | Slotted
    holder = register_type(dataclasses.make_dataclass("Hooked", [("part", hint)]))
    assert pickled(holder(Guarded(1, "secret"))).part == Guarded(1)
    assert pickled(holder(Rebuilt(size=2))).part == 2
    assert pickled(holder(Open(5))).part.name == "UNKNOWN_5"
    for part in (Open.KNOWN, Slotted(1)):
        assert round_trip(holder(part)) == holder(part)
    with pytest.raises(TypeError, match=r"register_type\(Guarded\)"):
        encode(holder(Guarded(1, "secret")))
