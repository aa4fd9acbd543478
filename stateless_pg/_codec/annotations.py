"""Finds the classes that a class's fields declare.

`typing.get_type_hints` gives up on a whole class over one name that is imported only for a type
checker or is defined further down. So strings are parsed, and each name is looked up on its own.
"""

import ast
import builtins
import collections.abc
import contextlib
import enum
import functools
import inspect
import sys
import typing
from collections.abc import Collection, Iterator
from typing import Any

# From Python 3.14 annotations are evaluated on demand. This format tolerates unknown names.
_FORWARD_REFS: dict[str, Any] = {"format": 3} if sys.version_info >= (3, 14) else {}


class Declared:
    """The `classes` in `hints`, and in the annotations of `fields` on `cls` and its bases."""

    def __init__(self, cls: type, fields: Collection[str], hints: Collection[Any]) -> None:
        self.classes: list[type] = []
        #: False if a name is not defined yet.
        self.complete = True
        self._seen: dict[tuple[int, type], Any] = {}  # holds each hint, so no id is reused
        self._visit_fields(cls, fields)
        for hint in hints:
            self._visit(hint, cls)

    def _visit_fields(self, cls: type, fields: Collection[str]) -> None:
        for base in cls.__mro__:
            for name, hint in inspect.get_annotations(base, **_FORWARD_REFS).items():
                if name in fields:
                    self._visit(hint, base)
            for generic in vars(base).get("__orig_bases__", ()):
                self._visit(typing.get_args(generic), base)

    def _visit(self, hint: Any, owner: type) -> None:
        if (id(hint), owner) in self._seen:
            return
        self._seen[id(hint), owner] = hint
        for inner in self._inside(hint, owner):
            self._visit(inner, owner)

    def _inside(self, hint: Any, owner: type) -> Iterator[Any]:
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if isinstance(hint, enum.Enum):
            yield type(hint)
        elif isinstance(hint, str | typing.ForwardRef):
            text = hint if isinstance(hint, str) else hint.__forward_arg__
            # Python 3.14 keeps here the parts that it could evaluate.
            yield from (getattr(hint, "__extra_names__", None) or {}).values()
            for name in _names(ast.Constant(text)):
                try:
                    yield _resolve(name, owner)
                except Exception:  # a lazy module may raise anything
                    self.complete = False
        elif isinstance(hint, tuple):
            yield from hint
        elif origin is typing.Annotated:
            yield arguments[0]
        elif origin is typing.Literal:
            yield from map(type, arguments)
        elif origin:
            if origin not in (type, collections.abc.Callable):
                yield from (origin, *arguments)
        elif not isinstance(hint, type):  # an alias, a NewType or a TypeVar
            for link in ("__value__", "__supertype__", "__bound__", "__constraints__"):
                try:
                    yield getattr(hint, link, None)
                except NameError:
                    self.complete = False
        elif issubclass(hint, dict) and hasattr(hint, "__required_keys__"):  # a TypedDict
            self._visit_fields(hint, hint.__required_keys__ | vars(hint)["__optional_keys__"])
        else:
            self.classes.append(hint)


def _names(node: ast.AST) -> Iterator[str]:
    """The dotted names that stand for types in an annotation."""
    match node:
        case ast.Name() | ast.Attribute():
            yield ast.unparse(node)
        case ast.Constant(str(text)):
            with contextlib.suppress(SyntaxError, ValueError):
                yield from _names(ast.parse(f"({text})", mode="eval"))
        case ast.Subscript(head, inside):
            form = ast.unparse(head).rpartition(".")[2]
            parts = inside.elts if isinstance(inside, ast.Tuple) else [inside]
            if form == "Literal":
                parts = [part for part in parts if not isinstance(part, ast.Constant)]
            if form not in ("type", "Type", "Callable"):
                for part in (head, *(parts[:1] if form == "Annotated" else parts)):
                    yield from _names(part)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _names(child)


def _resolve(name: str, owner: type) -> Any:
    first, *rest = name.split(".")
    for scope in _scopes(owner):
        if first in scope:
            return functools.reduce(getattr, rest, scope[first])
    raise KeyError(name)


def _scopes(owner: type) -> Iterator[collections.abc.Mapping[str, Any]]:
    # Only classes, since a field's default may have the name of its type.
    yield {name: value for name, value in vars(owner).items() if isinstance(value, type)}
    frame = inspect.currentframe() if "<locals>" in owner.__qualname__ else None
    while frame := frame and frame.f_back:  # the function that defined it may still be running
        defines = f"{frame.f_code.co_name}.<locals>." in owner.__qualname__
        if defines and frame.f_globals.get("__name__") == owner.__module__:
            yield frame.f_locals
    yield getattr(sys.modules.get(owner.__module__), "__dict__", {})
    yield vars(builtins)
