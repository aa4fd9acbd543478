"""The classes that this process has agreed to send and receive, by name."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from .forms import Form, form_of
from .wire import Unreceivable, require, type_name

_Class = TypeVar("_Class", bound=type)
_LAYOUT_CHARS = 120


class Entry(NamedTuple):
    name: str
    layout: str
    form: Form


# Every update is one dict operation, so there is no lock for a forked child to inherit.
_by_class: dict[type, Entry] = {}
_by_name: dict[str, Entry] = {}


@overload
def register_type(cls: _Class, *, name: str | None = None) -> _Class: ...
@overload
def register_type(*, name: str | None = None) -> Callable[[_Class], _Class]: ...
def register_type(cls: type | None = None, *, name: str | None = None) -> Any:
    """Let instances of `cls` be sent without pickle, and return `cls`. Also a decorator.

    The sender and the receiver must both register the class. Doing so again is harmless.

    Args:
        cls: a dataclass, a namedtuple, an enum, or a `ctypes.Structure` without pointers.
        name: what the two sides call it; by default its module and qualified name.

    Raises:
        TypeError: `cls` is none of those.
        ValueError: `name` belongs to another class.
    """
    if name is not None and type(name) is not str:
        raise TypeError(f"name must be a str, not {type_name(type(name))}")
    if cls is None:
        return lambda cls: register_type(cls, name=name)
    form = form_of(cls)
    if name is None:
        name = _by_class[cls].name if cls in _by_class else type_name(cls)
    entry = Entry(name, _shorten(form.layout), form)
    # A class that is defined again, as in a notebook, takes over from its former self.
    owner = type_name(_by_name.setdefault(name, entry).form.cls)
    if owner != type_name(cls):
        raise ValueError(f"cannot register {type_name(cls)} as {name!r}: {owner} has that name")
    _by_name[name] = _by_class[cls] = entry
    return cls


def find(cls: type) -> Entry | None:
    return _by_class.get(cls)


def is_registrable(cls: type) -> bool:
    try:
        form_of(cls)
    except TypeError:
        return False
    return True


def build(name: Any, layout: Any, attributes: Any, *items: Any) -> Any:
    require(type(name) is str and type(layout) is str, "a class's name must be a string")
    require(
        type(attributes) is dict and all(type(key) is str for key in attributes),
        "attributes must be a dict with string keys",
    )
    entry = _by_name.get(name)
    if entry is None:
        raise Unreceivable(
            f"received an instance of {name[:200]!r}, which is not registered in this process: "
            "call stateless_pg.register_type on the class here too, with the same name= on both "
            "sides if they import it from different modules"
        )
    if layout != entry.layout:
        raise Unreceivable(
            f"the fields of {name!r} differ: the sender has {layout[:200]!r} and this process has "
            f"{entry.layout!r}; run the same version of the class on both sides"
        )
    return entry.form.build(items, attributes)


def _shorten(layout: str) -> str:
    """Bound what every instance carries, while any difference still shows."""
    if len(layout) <= _LAYOUT_CHARS:
        return layout
    digest = hashlib.blake2b(layout.encode(errors="replace"), digest_size=8).hexdigest()
    return f"{layout[:_LAYOUT_CHARS]}... #{digest}"
