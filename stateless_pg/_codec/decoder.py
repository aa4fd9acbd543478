"""The receiving half: unpacks a message, building each node as msgpack completes it."""

import os
import pickle
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import msgpack

from stateless_pg._core.failure import Malformed
from stateless_pg._core.unpack import UNCHECKED_BYTES, require_items

from . import (
    arrays,
    attributes,
    dense,
    dtypes,
    nested,
    quantized,
    registry,
    sparse,
    tensors,
    torch_values,
    values,
)
from .format import (
    MAX_MESSAGE_BYTES,
    PLAIN,
    TAGGED,
    TAGGED_HEADER,
    UNICODE_ERRORS,
    Tag,
    Unreceivable,
    require,
)

_TAGS = {int(tag): tag for tag in Tag}
_MOST_AT_ONCE = 256
# With the first byte of a plain message after it, this is a msgpack integer that no sender knows.
_SEAL = b"\xcf" + os.urandom(7)
_SEALED_PLAIN = int.from_bytes(_SEAL[1:] + bytes([PLAIN]), "big")


def decode(data: bytes | bytearray | memoryview, *, allow_pickle: bool = False) -> Any:
    """Return the object that `data` encodes. It shares no memory with `data`.

    Raises:
        TypeError: the message may be sound, but cannot be received here: it needs pickle or a
            class that is not registered as it was sent, say, or a caller's `decode` raised.
        ValueError: the message is malformed.
    """
    if type(data) is bytes and 0 < len(data) <= UNCHECKED_BYTES and data[0] == PLAIN:
        try:  # the usual small message, of which an all-gather decodes one for every rank
            return msgpack.unpackb(
                data[1:], ext_hook=_refuse_marker, max_ext_len=0, strict_map_key=False
            )
        except (ValueError, TypeError, msgpack.UnpackException):
            pass  # a lone surrogate, or something for the code below to explain
    view = memoryview(data)
    try:
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        require(0 < len(view) <= MAX_MESSAGE_BYTES, "it is empty or too large")
        if view[0] == PLAIN:
            return _unpack(view[1:], _refuse_marker, None)
        require(view[0] == TAGGED, "its format is unknown")
        end = TAGGED_HEADER.size + TAGGED_HEADER.unpack_from(view)[1]
        require(end <= len(view), "it is cut short")
        return _Decoder(view[end:], allow_pickle).decode(view[TAGGED_HEADER.size : end])
    except Unreceivable as error:
        raise TypeError(str(error)) from error.__cause__
    except MemoryError:
        raise  # sizes are checked against the input first, so the machine really has run out
    except Exception as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)[:200]:
            raise MemoryError(str(error)) from None  # torch's word for the same
        problem = str(error)[:300] or type(error).__name__  # the text may quote the message
        raise Malformed(f"malformed message: {problem}") from error


def decode_all(messages: Sequence[bytes | bytearray | memoryview], allow_pickle: bool) -> list[Any]:
    """`decode` of each. Small plain messages, as an all-gather's mostly are, take one pass."""
    count = len(messages)
    if 1 < count <= _MOST_AT_ONCE and max(map(len, messages)) <= UNCHECKED_BYTES:
        # End to end they are an array of seals and values. If every seal is in its place, then no
        # malformed message has swallowed a neighbour's bytes or made up for another's.
        array = _SEAL.join([b"\xdc" + (2 * count).to_bytes(2, "big"), *messages])
        try:
            if len(array) > UNCHECKED_BYTES:
                require_items(array)
            items = msgpack.unpackb(
                array, ext_hook=_refuse_marker, max_ext_len=0, strict_map_key=False
            )
            if items[::2] == [_SEALED_PLAIN] * count:
                return list(items[1::2])
        except (ValueError, TypeError, msgpack.UnpackException):
            pass
    return [decode(message, allow_pickle=allow_pickle) for message in messages]


def _unpack(
    body: memoryview,
    on_marker: Callable[[int, bytes], Any],
    on_list: Callable[[list[Any]], Any] | None,
) -> Any:
    if len(body) > UNCHECKED_BYTES:
        require_items(body)
    return msgpack.unpackb(
        body,
        ext_hook=on_marker,
        list_hook=on_list,
        max_ext_len=0,  # also shuts out timestamps, which bypass the hook
        strict_map_key=False,
        unicode_errors=UNICODE_ERRORS,
    )


def _refuse_marker(code: int, data: bytes) -> None:
    raise ValueError("a plain message holds a tag")


class _Decoder:
    __slots__ = ("_allow_pickle", "_loose_tags", "_payloads")

    def __init__(self, payloads: memoryview, allow_pickle: bool) -> None:
        self._payloads = payloads
        self._allow_pickle = allow_pickle
        self._loose_tags = 0

    def decode(self, body: memoryview) -> Any:
        obj = _unpack(body, self._on_marker, self._on_list)
        require(not self._loose_tags, "a tag is not at the head of a list")
        require(not self._payloads, "bytes are left over")
        return obj

    def _on_marker(self, code: int, data: bytes) -> Tag:
        require(code in _TAGS, "a tag is unknown")
        self._loose_tags += 1
        return _TAGS[code]

    def _on_list(self, items: list[Any]) -> Any:
        if not items or type(items[0]) is not Tag:
            return items
        self._loose_tags -= 1
        tag = items.pop(0)
        if collect := _COLLECTIONS.get(tag):
            return collect(items)
        if build := _BUILDERS.get(tag):
            return build(*items)
        if tag is Tag.PICKLE and not self._allow_pickle:
            raise Unreceivable(
                "the message holds a pickle, and loading one can run any code; if you trust "
                "everyone who can reach the group, create it with allow_pickle=True here too"
            )
        payload = self._take(items.pop())
        return _PAYLOAD_BUILDERS[tag](*items, payload)

    def _take(self, field: Any) -> memoryview:
        if type(field) is bytes:
            return memoryview(field)
        require(type(field) is int and 0 <= field <= len(self._payloads), "it is cut short")
        payload, self._payloads = self._payloads[:field], self._payloads[field:]
        return payload


def _build_dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _build_ordered_dict(items: list[Any]) -> OrderedDict[Any, Any]:
    result = OrderedDict(zip(items[1::2], items[2::2], strict=True))
    require(
        type(items[0]) is dict and all(type(name) is str for name in items[0]),
        "attributes must be a dict with string keys",
    )
    vars(result).update(items[0])
    return result


def _build_complex(real: Any, imag: Any) -> complex:
    require(type(real) is float and type(imag) is float, "a complex number must be two floats")
    return complex(real, imag)


def _build_by_pickle(payload: memoryview) -> Any:
    try:
        return pickle.loads(payload)
    except (ImportError, AttributeError) as error:
        raise Unreceivable(f"a pickle needs code that this process lacks: {error}") from error


_COLLECTIONS: dict[Tag, Callable[[list[Any]], Any]] = {
    Tag.TUPLE: tuple,
    Tag.SET: set,
    Tag.FROZENSET: frozenset,
    Tag.DICT: _build_dict,
    Tag.ORDERED_DICT: _build_ordered_dict,
}

_BUILDERS: dict[Tag, Callable[..., Any]] = {
    Tag.COMPLEX: _build_complex,
    Tag.REGISTERED: registry.build,
    Tag.VALUE: values.build,
    Tag.ATTRIBUTES: attributes.build,
    Tag.NUMPY_DTYPE: dtypes.build,
    Tag.NUMPY_STRING_ARRAY: arrays.build_string_array,
    Tag.NUMPY_STR: arrays.build_str,
    Tag.TORCH_DTYPE: torch_values.build_dtype,
    Tag.TORCH_SIZE: torch_values.build_size,
    Tag.TORCH_DEVICE: torch_values.build_device,
    Tag.COO: sparse.build_coo,
    Tag.COMPRESSED: sparse.build_compressed,
    Tag.MKLDNN: tensors.build_mkldnn,
    Tag.NESTED: nested.build_nested,
    Tag.JAGGED: nested.build_jagged,
    Tag.REQUIRES_GRAD: tensors.build_requires_grad,
    Tag.PARAMETER: tensors.build_parameter,
}

_PAYLOAD_BUILDERS: dict[Tag, Callable[..., Any]] = {
    Tag.INT: lambda payload: int.from_bytes(payload, "little", signed=True),
    Tag.STR: lambda payload: str(payload, "utf-8", UNICODE_ERRORS),
    Tag.BYTES: lambda payload: bytes(payload),
    Tag.BYTEARRAY: lambda payload: bytearray(payload),
    Tag.PICKLE: _build_by_pickle,
    Tag.NUMPY_ARRAY: arrays.build_array,
    Tag.NUMPY_SCALAR: arrays.build_scalar,
    Tag.NUMPY_BYTES: arrays.build_bytes,
    Tag.DENSE: dense.build,
    Tag.QUANTIZED: quantized.build,
}
