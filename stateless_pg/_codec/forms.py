"""How each kind of registered class is taken apart and put together, without its constructor."""

import abc
import contextlib
import copyreg
import ctypes
import dataclasses
import enum
import inspect
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from .format import Unreceivable, Unsendable, require, type_name

Parts = tuple[Sequence[Any], dict[str, Any]]

#: The encoder does not look these up.
_BUILT_IN = (
    type(None),
    bool,
    int,
    float,
    str,
    bytes,
    list,
    tuple,
    set,
    frozenset,
    dict,
    OrderedDict,
)
#: What those libraries put in their models unasked, with the arguments that make each again.
_HELPERS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "msgspec.UnsetType": lambda unset: (),
    "msgspec.Raw": lambda raw: (bytes(raw),),
    "pydantic_core._pydantic_core.TzInfo": lambda zone: zone.__reduce__()[1],
}
_PICKLE_HOOKS = [
    f"__{name}__"
    for name in ("getstate", "setstate", "reduce", "reduce_ex", "getnewargs", "getnewargs_ex")
]
#: These give such hooks to classes of their kinds, and the forms do as those hooks do.
_STOCK_HOOKS = ("collections", "dataclasses", "enum", "pydantic")
_allocate = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_ssize_t)(
    ("PyType_GenericAlloc", ctypes.pythonapi)
)


class Form(abc.ABC):
    """Maps instances of `cls` to items and attributes. Both sides must agree on `layout`."""

    cls: Any
    layout: str
    #: The names whose annotations say what an instance may hold.
    fields: Collection[str] = ()

    @abc.abstractmethod
    def split(self, obj: Any) -> Parts: ...

    @abc.abstractmethod
    def build(self, items: Sequence[Any], attributes: dict[str, Any]) -> Any: ...

    def hints(self) -> list[Any]:
        """What else it may hold."""
        return []


def has_pickle_hooks(cls: type) -> bool:
    """Whether its author has said how it is pickled, which may leave out or rebuild some of it."""
    hooks = (vars(base).get(name) for base in cls.__mro__ for name in _PICKLE_HOOKS)
    return cls in copyreg.dispatch_table or any(
        inspect.isfunction(hook) and str(hook.__module__).partition(".")[0] not in _STOCK_HOOKS
        for hook in hooks
    )


def is_pseudo_member(obj: Any) -> bool:
    """Whether an enum's `_missing_` made it up."""
    named = isinstance(obj, enum.Enum) and not isinstance(obj, enum.Flag)
    return named and type(obj).__members__.get(getattr(obj, "_name_", "")) is not obj


def form_of(cls: Any) -> Form:
    """Other libraries' classes are known by name, so that none is imported."""
    if issubclass(cls, enum.Flag):
        return _Flag(cls)
    if issubclass(cls, enum.Enum):
        return _Enum(cls)
    if issubclass(cls, ctypes.Structure):
        return _Structure(cls)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _NamedTuple(cls)
    bases = set(map(type_name, cls.__mro__))
    if "msgspec.Struct" in bases:
        return _Struct(cls)
    if "pydantic.main.BaseModel" in bases and hasattr(cls, "model_fields"):
        return _Model(cls)
    if dataclasses.is_dataclass(cls):
        return _Dataclass(cls)
    if arguments_of := _HELPERS.get(type_name(cls)):
        return Pair(cls, arguments_of, lambda arguments: cls(*tuple.__iter__(arguments)))
    raise TypeError(
        f"cannot register {type_name(cls)} without encode= and decode=: it is not a dataclass, a "
        "namedtuple, an enum, a ctypes.Structure, a msgspec Struct or a pydantic 2 model"
    )


class Pair(Form):
    """A caller's own functions. Whatever they raise is about one object, and breaks no group."""

    layout = "encode= and decode="

    def __init__(
        self, cls: Any, encode: Callable[[Any], Any], decode: Callable[[Any], Any]
    ) -> None:
        if cls in _BUILT_IN:
            raise TypeError(f"cannot register {type_name(cls)}: it always travels as it is")
        self.cls, self._encode, self._decode = cls, encode, decode

    def split(self, obj: Any) -> Parts:
        try:
            return (), {"encode()": self._encode(obj)}
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            what = f"an object of type {type_name(self.cls)}"
            raise Unsendable(what, f"its encode= raised {error!r}") from error

    def build(self, items: Sequence[Any], attributes: dict[str, Any]) -> Any:
        require(not items and len(attributes) == 1, "an encoded object is one value")
        state, whose = attributes["encode()"], f"the decode= of {type_name(self.cls)}"
        try:
            obj = self._decode(state)
        except MemoryError:
            raise
        except Exception as error:
            raise Unreceivable(f"{whose} raised {repr(error)[:300]}") from error
        if not isinstance(obj, self.cls):
            raise Unreceivable(f"{whose} returned a {type_name(type(obj))}, not an instance")
        return obj


class _Record(Form):
    """Sends every attribute, not just the fields, since `__post_init__` will not run again."""

    _required: frozenset[str]

    def __init__(self, cls: Any, kind: str, fields: Collection[str]) -> None:
        for base in cls.__mro__[:-1]:
            if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType):
                raise TypeError(
                    f"cannot register {type_name(cls)} without encode= and decode=: its base "
                    f"{type_name(base)} keeps state outside its attributes"
                )
        self.cls, self.fields = cls, fields
        self.layout = f"{kind}({', '.join(sorted(fields))})"
        # A slot that a subclass hides behind a default is dead: the value is in `__dict__`.
        self._slots = {
            name: member
            for base in reversed(cls.__mro__)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
            and inspect.isdatadescriptor(_class_attribute(cls, name))
        }

    def split(self, obj: Any) -> Parts:
        attributes = _instance_dict(obj)
        for name, slot in self._slots.items():
            with contextlib.suppress(AttributeError):
                attributes[name] = slot.__get__(obj)
        self._check(attributes)
        return (), attributes

    def build(self, items: Sequence[Any], attributes: dict[str, Any]) -> Any:
        require(not items, "a record has no items")
        self._check(attributes)
        obj = self._blank()
        for name, value in attributes.items():
            if name in self._slots:
                self._slots[name].__set__(obj, value)
            else:
                vars(obj)[name] = value
        return obj

    def _blank(self) -> Any:
        return object.__new__(self.cls)

    def _check(self, attributes: dict[str, Any]) -> None:
        if missing := self._required.difference(attributes):
            raise ValueError(f"a {type_name(self.cls)} has no value for {sorted(missing)}")


class _Dataclass(_Record):
    def __init__(self, cls: Any) -> None:
        fields = dataclasses.fields(cls)
        super().__init__(cls, "dataclass", [field.name for field in fields])
        # A field with a default or a descriptor on the class can be read without being stored.
        self._required = frozenset(
            field.name
            for field in fields
            if field.init
            and (field.name in self._slots or not any(field.name in vars(b) for b in cls.__mro__))
        )

    def hints(self) -> list[Any]:
        return _pydantic_helpers() if hasattr(self.cls, "__pydantic_fields__") else []


class _Struct(_Record):
    def __init__(self, cls: Any) -> None:
        super().__init__(cls, "msgspec", cls.__struct_fields__)
        self._required = frozenset(self.fields)
        self._slots.pop("__msgspec_cached_hash__", None)  # hashes differ between processes

    def hints(self) -> list[Any]:
        return [type(sys.modules["msgspec"].UNSET)]

    def _blank(self) -> Any:
        # A Struct has no `__new__`, and each of msgspec's ways to make one runs `__post_init__`.
        return _allocate(self.cls, 0)


class _Model(_Record):
    """pydantic keeps the extra fields, the private attributes and the fields set in slots."""

    _required = frozenset({"__pydantic_fields_set__"})  # `model_construct` may omit any field

    def __init__(self, cls: Any) -> None:
        super().__init__(cls, "pydantic", [*cls.model_fields, *cls.__private_attributes__])
        self.fields = [*self.fields, "__pydantic_extra__"]

    def hints(self) -> list[Any]:
        # These have a generic model's parameters filled in.
        return [
            *(field.annotation for field in self.cls.model_fields.values()),
            *_pydantic_helpers(),
        ]


class _NamedTuple(Form):
    def __init__(self, cls: Any) -> None:
        self.cls, self.fields = cls, cls._fields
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
        require(not is_pseudo_member(obj), "an enum's member must be declared")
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
        return (ctypes.string_at(ctypes.addressof(obj), ctypes.sizeof(self.cls)),), _instance_dict(
            obj
        )

    def build(self, items: Sequence[Any], attributes: dict[str, Any]) -> Any:
        (data,) = items
        require(
            type(data) is bytes and len(data) == ctypes.sizeof(self.cls),
            "a structure has the wrong size",
        )
        obj = self.cls.from_buffer_copy(data)
        if attributes:
            vars(obj).update(attributes)
        return obj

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


def _pydantic_helpers() -> list[Any]:
    """The class of the time zone in each datetime that it parses."""
    return [getattr(sys.modules["pydantic_core"], "TzInfo", None)]


def _class_attribute(cls: type, name: str) -> Any:
    return next(vars(base)[name] for base in cls.__mro__ if name in vars(base))


def _instance_dict(obj: Any) -> dict[str, Any]:
    attributes = dict(getattr(obj, "__dict__", ()))
    attributes.pop("__orig_class__", None)  # typing's record of a call such as Box[int](1)
    return attributes
