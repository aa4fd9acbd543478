"""The sending half: lowers an object to a tree that msgpack packs faithfully, and packs it.

msgpack cannot be given the object itself, even with `strict_types`: it would send a bytearray or
a memoryview as bytes, copy large buffers, and know nothing of the size until it was too late.
"""

import contextlib
import importlib
import pickle
import reprlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import msgpack
import numpy as np
import torch

from . import arrays, attributes, dtypes, forms, registry, tensors, torch_values, values
from .format import (
    MAX_DEPTH,
    OUT_OF_BAND_BYTES,
    PLAIN,
    TAGGED,
    TAGGED_HEADER,
    UNICODE_ERRORS,
    Buffer,
    Node,
    Payload,
    Tag,
    Unsendable,
    require_fit,
    type_name,
)

_MARKERS = {tag: msgpack.ExtType(int(tag), b"") for tag in Tag}
_PLAIN_HEADER = bytes([PLAIN])
_NUMBERS = frozenset({type(None), bool, int, float})
_COLLECTIONS: dict[type, Tag] = {tuple: Tag.TUPLE, set: Tag.SET, frozenset: Tag.FROZENSET}
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_ITEM_BYTES = 9  # the most that msgpack spends on a number or on a length prefix
_REMEMBER_BYTES = 1024

_SPLITTERS: dict[type, Callable[[Any], Node]] = {
    complex: lambda number: (Tag.COMPLEX, number.real, number.imag),
    str: lambda text: (Tag.STR, Payload.of(text.encode("utf-8", UNICODE_ERRORS))),
    bytes: lambda data: (Tag.BYTES, Payload.of(data)),
    bytearray: lambda data: (Tag.BYTEARRAY, Payload(len(data), lambda: memoryview(data))),
    np.ndarray: arrays.split_array,
    **dict.fromkeys(arrays.SCALAR_TYPES, arrays.split_scalar),
    torch.dtype: torch_values.split_dtype,
    torch.Size: torch_values.split_size,
    torch.device: torch_values.split_device,
    **dict.fromkeys(values.TYPES, values.split),
}


class _Packing(threading.local):
    """Making a packer costs more than packing a small object, and threads cannot share one."""

    def __init__(self) -> None:
        self.pack = msgpack.Packer(strict_types=True, unicode_errors=UNICODE_ERRORS).pack


_packing = _Packing()
_is_small_and_plain: Callable[[object], bool] = lambda _: False  # noqa: E731
with contextlib.suppress(ImportError):  # it is built only where Python's headers are installed
    _is_small_and_plain = importlib.import_module("stateless_pg._codec._plain").is_small_and_plain


def encode(obj: Any, *, allow_pickle: bool = False) -> list[Buffer]:
    """Return flat byte buffers whose concatenation is the message for `obj`.

    Large buffers are views of `obj`'s memory: do not change or resize it while they are in use.

    Raises:
        TypeError: part of `obj` is of a type that cannot be sent.
        ValueError: `obj` is too large, too deeply nested or cyclic.
    """
    if _is_small_and_plain(obj):
        return [_PLAIN_HEADER + _packing.pack(obj)]
    try:
        return _Encoder(allow_pickle).encode(obj)
    except Unsendable as error:
        where = f" at obj{''.join(reversed(error.path))}" if error.path else ""
        raise TypeError(f"cannot send {error.what}{where}: {error.advice}") from error.__cause__
    except RecursionError:
        raise ValueError("the object is nested too deeply for Python's recursion limit") from None


class _Encoder:
    __slots__ = (
        "_allow_pickle",
        "_buffers",
        "_done",
        "_ints",
        "_open",
        "_size",
        "_sought",
        "_tagged",
    )

    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self._tagged = False
        self._sought = False
        self._size = 0
        self._buffers: list[Buffer] = []
        self._open: set[int] = set()
        # Forty lists that each hold the one before twice describe a terabyte. Remembering the
        # large parts finds that out without walking it. An entry holds its object, so that the
        # id is not reused.
        self._done: dict[tuple[int, int], tuple[Any, int, object]] = {}
        self._ints: dict[int, Payload] = {}

    def encode(self, obj: Any) -> list[Buffer]:
        tree = self._lower(obj, 0)
        require_fit(self._size)
        body: bytes = msgpack.Packer(
            default=self._pack_late, strict_types=True, unicode_errors=UNICODE_ERRORS
        ).pack(tree)
        header = TAGGED_HEADER.pack(TAGGED, len(body)) if self._tagged else _PLAIN_HEADER
        if len(body) < OUT_OF_BAND_BYTES and not self._buffers:
            return [header + body]
        message = [header, body, *self._buffers]
        require_fit(sum(map(len, message)))
        return message

    def _lower(self, obj: Any, depth: int) -> Any:
        cls = type(obj)
        if cls in _NUMBERS:
            return obj
        if (cls is str or cls is bytes) and len(obj) < OUT_OF_BAND_BYTES:
            self._size += len(obj)
            return obj
        if cls is Payload:
            self._size += obj.nbytes
            return obj

        identity = id(obj)
        if self._done and (known := self._done.get((identity, depth))):
            self._size += known[1]
            require_fit(self._size)
            return known[0]
        if identity in self._open:
            raise ValueError(f"cannot send a cyclic object: a {type_name(cls)} contains itself")

        self._open.add(identity)
        before = self._size
        tree: Any
        if cls is dict:
            tree = self._lower_dict(obj, depth)
        elif cls is list:
            tree = self._lower_items(obj, depth)
        elif cls in _COLLECTIONS:
            tree = self._node(_COLLECTIONS[cls], self._lower_items(obj, depth))
        else:
            tree = self._lower_other(obj, depth)
        self._open.remove(identity)

        if self._size - before >= _REMEMBER_BYTES:
            require_fit(self._size)
            self._done[identity, depth] = (tree, self._size - before, obj)
        return tree

    def _lower_items(self, items: Collection[Any], depth: int) -> list[Any]:
        if depth >= MAX_DEPTH:
            raise _too_deep()
        self._size += _ITEM_BYTES * len(items)
        if _NUMBERS.issuperset(map(type, items)):
            return items if type(items) is list else list(items)
        lowered: list[Any] = []
        try:
            for item in items:
                lowered.append(self._lower(item, depth + 1))
        except Unsendable as error:
            unordered = isinstance(items, set | frozenset)
            error.path.append("{a member}" if unordered else f"[{len(lowered)}]")
            raise
        return lowered

    def _lower_dict(self, mapping: dict[Any, Any], depth: int, dotted: bool = False) -> Any:
        if depth >= MAX_DEPTH:
            raise _too_deep()
        size = 2 * _ITEM_BYTES * len(mapping)
        for key in mapping:
            if type(key) is str and len(key) < OUT_OF_BAND_BYTES:
                size += len(key)
            elif type(key) not in _NUMBERS:
                # A lowered key is a list, which a dict cannot hold.
                return self._node(Tag.DICT, self._lower_pairs(mapping, depth))
        lowered = mapping.copy()
        try:
            for key, value in mapping.items():
                cls = type(value)
                # Repeats the start of _lower, because the calls would dominate a small message.
                if cls is str and len(value) < OUT_OF_BAND_BYTES:
                    size += len(value)
                elif cls not in _NUMBERS:
                    lowered[key] = self._lower(value, depth + 1)
        except Unsendable as error:
            error.path.append(f".{key}" if dotted else f"[{reprlib.repr(key)}]")
            raise
        self._size += size
        return lowered

    def _lower_pairs(self, mapping: dict[Any, Any], depth: int) -> list[Any]:
        if depth >= MAX_DEPTH:
            raise _too_deep()
        self._size += 2 * _ITEM_BYTES * len(mapping)
        lowered: list[Any] = []
        try:
            for key, value in mapping.items():
                lowered.append(self._lower(key, depth + 1))
                lowered.append(self._lower(value, depth + 1))
        except Unsendable as error:
            error.path.append(f"[{reprlib.repr(key)}]" if len(lowered) % 2 else "{a key}")
            raise
        return lowered

    def _lower_other(self, obj: Any, depth: int) -> list[Any]:
        cls = type(obj)
        if cls is OrderedDict:
            # A state_dict keeps its modules' versions in an attribute.
            named = self._lower_dict(vars(obj), depth, dotted=True)
            return self._node(Tag.ORDERED_DICT, [named, *self._lower_pairs(obj, depth)])
        if not (registry.find(cls) or self._sought or cls in _SPLITTERS or cls in _TENSORS):
            self._sought = True
            registry.catch_up()
        entry = registry.find(cls)
        if entry and not (self._allow_pickle and entry.implied and forms.is_pseudo_member(obj)):
            items, named = entry.form.split(obj)
            self._size += len(entry.name) + len(entry.layout)
            lowered = self._lower_dict(named, depth, dotted=True)
            return self._node(
                Tag.REGISTERED,
                [entry.name, entry.layout, lowered, *self._lower_items(items, depth)],
            )
        try:
            tag, *fields = _split(obj)
        except Unsendable as error:
            if not self._allow_pickle:
                error.advice += ", or create the group with allow_pickle=True on both sides"
                raise
            return self._lower_fields(*_split_by_pickle(obj))
        contents = fields.pop() if tag is Tag.VALUE and type(fields[-1]) in (list, dict) else None
        node = self._lower_fields(tag, *fields)
        if contents is not None:
            lower: Any = self._lower_items if type(contents) is list else self._lower_dict
            node.append(lower(contents, depth))
        if named := attributes.of(obj):
            try:
                return self._node(
                    Tag.ATTRIBUTES, [node, self._lower_dict(named, depth, dotted=True)]
                )
            except Unsendable as error:
                if isinstance(obj, torch.Tensor):
                    error.advice = (
                        f"send the tensor's .detach(), which has no attributes; or {error.advice}"
                    )
                raise
        return node

    def _lower_fields(self, tag: Tag, *fields: Any) -> list[Any]:
        """The inside of a tensor or a date is not nesting that its sender can see."""
        try:
            return self._node(tag, self._lower_items(fields, 0))
        except Unsendable as error:
            error.path.pop()
            raise

    def _node(self, tag: Tag, fields: Iterable[Any]) -> list[Any]:
        self._tagged = True
        return [_MARKERS[tag], *fields]

    def _pack_late(self, obj: Payload | int) -> Any:
        """msgpack's hook for what it cannot pack: payloads, and integers past 64 bits."""
        if isinstance(obj, int):
            if (payload := self._ints.get(id(obj))) is None:
                data = obj.to_bytes(obj.bit_length() // 8 + 1, "little", signed=True)
                payload = self._ints[id(obj)] = Payload.of(data)
            self._size += payload.nbytes
            require_fit(self._size)
            return self._node(Tag.INT, [payload])
        buffer = obj.read()
        if len(buffer) < OUT_OF_BAND_BYTES:
            return buffer
        self._buffers.append(buffer)
        return len(buffer)


def _split(obj: Any) -> Node:
    cls = type(obj)
    if splitter := _SPLITTERS.get(cls):
        return splitter(obj)
    if issubclass(cls, torch.Tensor):
        return tensors.split_tensor(obj)
    if issubclass(cls, np.dtype):
        return Tag.NUMPY_DTYPE, dtypes.describe(obj)
    if registry.is_registrable(cls):
        advice = f"call stateless_pg.register_type({cls.__name__}) on both sides"
    else:
        advice = "convert it, give register_type its class with encode= and decode= on both sides"
    raise Unsendable(f"an object of type {type_name(cls)}", advice)


def _split_by_pickle(obj: Any) -> Node:
    try:
        return Tag.PICKLE, Payload.of(pickle.dumps(obj, protocol=5))
    except (RecursionError, MemoryError):
        raise
    except Exception as error:
        raise Unsendable(
            f"an object of type {type_name(type(obj))}", f"pickle refuses it too ({error})"
        ) from error


def _too_deep() -> ValueError:
    return ValueError(f"the object is nested too deeply to send: the limit is {MAX_DEPTH} levels")
