"""NumPy dtypes as plain data.

`np.dtype` reads a rich language that includes object pointers, so it is only ever given strings
that match `_CODE`, and dtypes built from those.
"""

import math
import re
from typing import Any

import numpy as np

from .format import Unreceivable, Unsendable, require, require_shape

_CODE = re.compile(
    r"[<>|](?:[?bBhHiIlLqQefdFD]|[SUV][0-9]{1,10}"
    r"|[mM]8(?:\[(?:[1-9][0-9]{0,9})?(?:[YMWDhms]|[munpfa]s)\])?)"
)
_LONG_DOUBLE_CODES = ("<g", ">g", "<G", ">G")
# x86-64 and aarch64 give the same sixteen bytes different meanings.
_LONG_DOUBLE_BITS = int(np.finfo(np.longdouble).nmant)
_STRING_DTYPE: Any = getattr(getattr(np, "dtypes", None), "StringDType", None)  # NumPy 2


def is_variable_string(dtype: np.dtype[Any]) -> bool:
    return type(dtype) is _STRING_DTYPE


def describe(dtype: np.dtype[Any]) -> Any:
    description = _describe(dtype)
    if type(description) is not str:
        # Structured dtypes have corners, such as fields laid over an integer. What would not
        # come back the same is refused here rather than changed or refused there.
        try:
            rebuilt = build(description)
        except (TypeError, ValueError):
            raise _unsendable(dtype) from None
        if rebuilt != dtype or rebuilt.type is not dtype.type:
            raise _unsendable(dtype)
    return description


def _describe(dtype: Any) -> Any:
    if is_variable_string(dtype):
        return ["string", dtype.coerce, *([dtype.na_object] if hasattr(dtype, "na_object") else [])]
    if dtype.hasobject or dtype.isbuiltin == 2:
        raise _unsendable(dtype)
    description: Any
    if dtype.names is not None:
        fields = [
            [name, _describe(dtype.fields[name][0]), *dtype.fields[name][1:]]
            for name in dtype.names
        ]
        is_record = dtype.type is np.record
        description = ["struct", fields, dtype.itemsize, dtype.isalignedstruct, is_record]
    elif dtype.subdtype is not None:
        description = ["subarray", _describe(dtype.base), list(dtype.shape)]
    else:
        # `str` alone would not tell longlong from int64.
        description = dtype.str if dtype.kind in "SUVmM" else dtype.str[0] + dtype.char
        if description in _LONG_DOUBLE_CODES:
            description = ["longdouble", description, _LONG_DOUBLE_BITS]
        elif not _CODE.fullmatch(description):
            raise _unsendable(dtype)
    if dtype.metadata is not None:
        return ["metadata", description, dict(dtype.metadata)]
    return description


def build(description: Any) -> np.dtype[Any]:
    # The patterns would compare an array with a string, which NumPy 1 warns about.
    kind = description[0] if type(description) is list and description else description
    require(type(kind) is str, "a NumPy dtype is not understood")
    dtype: np.dtype[Any]
    match description:
        case str() if _CODE.fullmatch(description):
            # NumPy 1 lets an item size wrap around.
            dtype = np.dtype(description)
            require(dtype.kind not in "SUV" or dtype.str[1:] == description[1:], "bad item size")
        case ["longdouble", str(code), int(bits)] if code in _LONG_DOUBLE_CODES:
            if bits != _LONG_DOUBLE_BITS:
                raise Unreceivable("the sender's CPU has another longdouble format; send float64")
            dtype = np.dtype(code)
        case ["struct", list(fields), int(itemsize), bool(aligned), bool(is_record)]:
            dtype = _build_struct(fields, itemsize, aligned)
            if is_record:
                dtype = np.dtype((np.record, dtype))
        case ["subarray", base, shape]:
            require_shape(shape)
            dtype = build_flat(base)
            # Subarrays nest, so any allowance would multiply.
            require(
                dtype.itemsize or math.prod(shape) <= 1, "a subarray repeats an item of no size"
            )
            dtype = np.dtype((dtype, tuple(shape)))
        case ["metadata", base, dict(metadata)]:
            dtype = np.dtype(build_flat(base), metadata=metadata)
        case ["string", bool(coerce), *missing] if len(missing) <= 1:
            if not _STRING_DTYPE:
                raise Unreceivable("the message holds a StringDType, which needs NumPy 2")
            require(_is_missing_value(missing[0]) if missing else True, "bad na_object")
            options = {"na_object": missing[0]} if missing else {}
            dtype = _STRING_DTYPE(coerce=coerce, **options)
        case _:
            raise ValueError("a NumPy dtype is not understood")
    return dtype


def build_flat(description: Any) -> np.dtype[Any]:
    """Build a dtype that holds no pointers, so that any bytes are safe in it."""
    dtype = build(description)
    require(not dtype.hasobject, "a NumPy dtype holds pointers")
    return dtype


def _is_missing_value(value: Any) -> bool:
    return value is None or isinstance(value, str | float)


def _build_struct(fields: list[Any], itemsize: int, aligned: bool) -> np.dtype[Any]:
    spec: Any = {"names": [], "formats": [], "offsets": [], "titles": [], "itemsize": itemsize}
    for field in fields:
        require(type(field) is list, "a structured dtype has a bad field")
        name, description, offset, *title = field
        dtype = build_flat(description)
        require(
            all(type(text) is str for text in (name, *title))
            and type(offset) is int
            and 0 <= offset <= itemsize - dtype.itemsize,
            "a structured dtype has a bad field",
        )
        spec["names"].append(name)
        spec["formats"].append(dtype)
        spec["offsets"].append(offset)
        spec["titles"].append(title[0] if title else None)
    require(0 <= itemsize < 2**31, "a structured dtype has a bad size")
    # NumPy 1 divides by the alignment, which is zero when there are no fields to align.
    struct: np.dtype[Any] = np.dtype(spec, align=aligned and bool(fields))
    return struct


def _unsendable(dtype: np.dtype[Any]) -> Unsendable:
    return Unsendable(f"NumPy data of dtype {dtype}", "convert it with .astype() or .tolist()")
