"""How each kind of registered class is taken apart and put together, without its constructor."""

import abc
import contextlib
import ctypes
import dataclasses
import enum
import types
from collections.abc import Sequence
from typing import Any

from .wire import require, type_name

Parts = tuple[Sequence[Any], dict[str, Any]]


class Form(abc.ABC):
    """Maps instances of `cls` to items and attributes. Both sides must agree on `layout`."""

    cls: Any
    layout: str

    @abc.abstractmethod
    def split(self, obj: Any) -> Parts: ...

    @abc.abstractmethod
    def build(self, items: Sequence[Any], attributes: dict[str, Any]) -> Any: ...


def form_of(cls: Any) -> Form:
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not an instance of {type_name(type(cls))}")
    if issubclass(cls, enum.Flag):
        return _Flag(cls)
    if issubclass(cls, enum.Enum):
        return _Enum(cls)
    if issubclass(cls, ctypes.Structure):
        return _Structure(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _NamedTuple(cls)
    if dataclasses.is_dataclass(cls):
        return _Dataclass(cls)
    raise TypeError(
        f"cannot register {type_name(cls)}: it is not a dataclass, a namedtuple, an enum or a "
        "ctypes.Structure"
    )


class _Dataclass(Form):
    """Sends every attribute, not just the fields, since `__post_init__` will not run again."""

    def __init__(self, cls: Any) -> None:
        for base in cls.__mro__[:-1]:
            if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
                raise TypeError(
                    f"cannot register {type_name(cls)}: its base {type_name(base)} keeps state "
                    "outside its attributes"
                )
        fields = dataclasses.fields(cls)
        self.cls = cls
        self.layout = f"dataclass({', '.join(sorted(field.name for field in fields))})"
        self._slots = {
            name: member
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        }
        # A field with a default or a descriptor on the class can be read without being stored.
        self._required = {
            field.name
            for field in fields
            if field.init
            and (field.name in self._slots or not any(field.name in vars(b) for b in cls.__mro__))
        }

    def split(self, obj: Any) -> Parts:
        attributes = _instance_dict(obj)
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):
                attributes[name] = slot.__get__(obj)
        self._check(attributes)
        return (), attributes

    def build(self, items: Sequence[Any], attributes: dict[str, Any]) -> Any:
        require(not items, "a dataclass has no items")
        self._check(attributes)
        obj = object.__new__(self.cls)
        for name, value in attributes.items():
            if name in self._slots:
                self._slots[name].__set__(obj, value)
            else:
                vars(obj)[name] = value
        return obj

    def _check(self, attributes: dict[str, Any]) -> None:
        if missing := self._required.difference(attributes):
            raise ValueError(f"a {type_name(self.cls)} has no value for {sorted(missing)}")


class _NamedTuple(Form):
    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.layout = f"namedtuple({', '.join(cls._fields)})"

    def split(self, obj: Any) -> Parts:
        return tuple.__getitem__(obj, slice(None)), _instance_dict(obj)

    def build(self, items: Sequence[Any], attributes: dict[str, Any]) -> Any:
        require(len(items) == len(self.cls._fields), "a namedtuple has the wrong length")
        obj = tuple.__new__(self.cls, items)
        if attributes:
            vars(obj).update(attributes)
        return obj


class _Enum(Form):
    """Sends the member's name, so that its value may be of any type."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        # Only these types have a repr that is the same in every process.
        members = sorted(
            f"{name}={member._value_!r}"
            if type(member._value_) in (bool, int, float, str, bytes)
            else name
            for name, member in cls.__members__.items()
        )
        self.layout = f"enum({', '.join(members)})"

    def split(self, obj: Any) -> Parts:
        require(self.cls.__members__.get(obj._name_) is obj, "an enum's member must be declared")
        return (obj._name_,), {}

    def build(self, items: Sequence[Any], attributes: dict[str, Any]) -> Any:
        (name,) = items
        return self.cls.__members__[name]


class _Flag(_Enum):
    """Sends the value, because a combination of flags has no name."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        # IntFlag keeps unknown bits, and takes more than linear time to examine a great many.
        self._bits = max([256, *(m._value_.bit_length() + 1 for m in cls.__members__.values())])

    def split(self, obj: Any) -> Parts:
        self._check(obj._value_)
        return (obj._value_,), {}

    def build(self, items: Sequence[Any], attributes: dict[str, Any]) -> Any:
        (value,) = items
        self._check(value)
        flag = self.cls(value)
        require(type(flag) is self.cls, "a flag has unknown bits")
        return flag

    def _check(self, value: Any) -> None:
        require(
            type(value) in (int, bool) and value.bit_length() <= self._bits,
            "a flag's value is far outside its members' range",
        )


class _Structure(Form):
    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.layout = self._describe(cls)

    def split(self, obj: Any) -> Parts:
        # Reading a char array field would stop at its first NUL.
        return (ctypes.string_at(ctypes.addressof(obj), ctypes.sizeof(self.cls)),), {}

    def build(self, items: Sequence[Any], attributes: dict[str, Any]) -> Any:
        (data,) = items
        require(
            type(data) is bytes and len(data) == ctypes.sizeof(self.cls),
            "a structure has the wrong size",
        )
        return self.cls.from_buffer_copy(data)

    def _describe(self, ctype: Any) -> str:
        if issubclass(ctype, ctypes.Structure | ctypes.Union):
            fields = [
                ":".join([name, self._describe(kind), *map(str, bits)])
                + f"@{getattr(base, name).offset}"
                for base in reversed(ctype.__mro__)
                for name, kind, *bits in vars(base).get("_fields_", ())
            ]
            return f"struct{ctypes.sizeof(ctype)}({', '.join(fields)})"
        if issubclass(ctype, ctypes.Array):
            return f"{self._describe(ctype._type_)}[{ctype._length_}]"
        if issubclass(ctype, ctypes._SimpleCData) and ctype._type_ not in "zZPO":
            return memoryview(ctype.from_buffer(bytearray(ctypes.sizeof(ctype)))).format
        raise TypeError(
            f"cannot register {type_name(self.cls)}: it holds a pointer ({ctype.__name__}), which "
            "means nothing in another process"
        )


def _instance_dict(obj: Any) -> dict[str, Any]:
    attributes = dict(getattr(obj, "__dict__", ()))
    attributes.pop("__orig_class__", None)  # typing's record of a call such as Box[int](1)
    return attributes
