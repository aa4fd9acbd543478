"""The classes that this process has agreed to send and receive, by name."""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from .annotations import Declared
from .format import Unreceivable, require, type_name
from .forms import Form, Pair, form_of, has_pickle_hooks

_Class = TypeVar("_Class", bound=type)
_Function = Callable[[Any], Any]
_LAYOUT_CHARS = 120


class Entry(NamedTuple):
    name: str
    layout: str
    form: Form
    #: Registered only because another class declares it.
    implied: bool


# Every update is one dict operation, so there is no lock for a forked child to inherit.
_by_class: dict[type, Entry] = {}
_by_name: dict[str, Entry] = {}
#: Classes whose annotations name something that was not defined when they were last read.
_unfinished: set[type] = set()


@overload
def register_type(
    cls: _Class,
    *,
    name: str | None = None,
    encode: _Function | None = None,
    decode: _Function | None = None,
) -> _Class: ...
@overload
def register_type(
    *, name: str | None = None, encode: _Function | None = None, decode: _Function | None = None
) -> Callable[[_Class], _Class]: ...
def register_type(
    cls: type | None = None,
    *,
    name: str | None = None,
    encode: _Function | None = None,
    decode: _Function | None = None,
) -> Any:
    """Let instances of `cls` be sent without pickle, and return `cls`. Also a decorator.

    The classes that its fields' annotations declare are registered with it, unless they define
    pickle's hooks. The sender and the receiver must both register the class. Doing so again is
    harmless.

    Args:
        cls: a dataclass, a namedtuple, an enum, a `ctypes.Structure` without pointers, a msgspec
            Struct or a pydantic 2 model; or, with `encode` and `decode`, any class.
        name: what the two sides call it; by default its module and qualified name.
        encode: turns an instance into something that can be sent.
        decode: turns that into an instance again.

    Raises:
        TypeError: `cls` is none of those.
        ValueError: `name` belongs to another class.
    """
    if name is not None and type(name) is not str:
        raise TypeError(f"name must be a str, not {type_name(type(name))}")
    if (encode, decode) != (None, None) and not (callable(encode) and callable(decode)):
        raise TypeError("register_type takes encode= and decode= together, and both are functions")
    if cls is None:
        return lambda cls: register_type(cls, name=name, encode=encode, decode=decode)
    if not isinstance(cls, type):
        raise TypeError(f"register_type takes a class, not an instance of {type_name(type(cls))}")
    known = _by_class.get(cls)
    if encode is not None and decode is not None:
        form: Form = Pair(cls, encode, decode)
    else:
        form = known.form if known else form_of(cls)
    if name is None:
        name = known.name if known else type_name(cls)
    _enter(Entry(name, _shorten(form.layout), form, implied=False))
    _register_declared(cls)
    return cls


def _enter(entry: Entry) -> None:
    cls, name = entry.form.cls, entry.name
    former = _by_name.setdefault(name, entry)
    owner = former.form.cls
    # A class that is defined again, as in a notebook, takes over from its former self. A
    # name that was only implied gives way to one that is asked for, and never the reverse.
    again = type_name(owner) == type_name(cls)
    yields = (again and former.implied) if entry.implied else (again or former.implied)
    if not yields:
        raise ValueError(
            f"cannot register {type_name(cls)} as {name!r}: {type_name(owner)} has that name"
        )
    if not again and _by_class.get(owner) is former:
        del _by_class[owner]  # or its instances would arrive as this class's
    _by_name[name] = _by_class[cls] = entry


def _register_declared(root: type) -> None:
    """Those that cannot be registered are passed over: the sender refuses one if it meets one."""
    queue, namesakes = [root], {_by_class[root].name}
    for cls in queue:
        form = _by_class[cls].form
        declared = Declared(cls, form.fields, form.hints())
        for inner in declared.classes:
            new = inner not in _by_class and type_name(inner) not in namesakes
            if new and not has_pickle_hooks(inner):
                with contextlib.suppress(TypeError, ValueError):
                    form = form_of(inner)
                    _enter(Entry(type_name(inner), _shorten(form.layout), form, implied=True))
            if inner in _by_class and inner not in queue:
                queue.append(inner)
                namesakes.add(_by_class[inner].name)
        if declared.complete:
            _unfinished.discard(cls)
        else:
            _unfinished.add(cls)


def catch_up() -> None:
    """Register the classes that were declared before they were defined."""
    for cls in _unfinished.copy():
        entry = _by_class.get(cls)
        if entry and _by_name[entry.name].form.cls is cls:  # not since defined again
            _register_declared(cls)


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
    if name not in _by_name:
        catch_up()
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
