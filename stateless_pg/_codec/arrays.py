"""NumPy arrays and scalars."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import dtypes
from .format import MAX_EMPTY_ITEMS, Buffer, Node, Payload, Tag, require, require_fit, require_shape

SCALAR_TYPES = (np.record, *(np.dtype(code).type for code in "?bBhHiIlLqQefdgFDGSUVmM"))


def flat_bytes(array: NDArray[Any]) -> Buffer:
    """The array's bytes in C order: a view if it is contiguous, else a copy."""
    if not array.nbytes:
        return b""
    if array.dtype.names is not None:
        # Copying field by field would leave the padding uninitialised, and then send it.
        array = array.view(f"V{array.itemsize}")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def fill(array: NDArray[Any], payload: memoryview) -> None:
    """Copy into a C-contiguous array. NumPy releases the GIL for it, as a memoryview would not."""
    if payload:
        np.copyto(array.reshape(-1).view(np.uint8), np.frombuffer(payload, np.uint8))


def split_array(array: NDArray[Any]) -> Node:
    dtype, shape = dtypes.describe(array.dtype), list(array.shape)
    fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    ordered = array.T if fortran else array
    if dtypes.is_variable_string(array.dtype):
        require_fit(array.nbytes)
        return Tag.NUMPY_STRING_ARRAY, dtype, shape, fortran, ordered.reshape(-1).tolist()
    _check_count(array.dtype, shape)
    payload = Payload(array.nbytes, lambda: flat_bytes(ordered))
    return Tag.NUMPY_ARRAY, dtype, shape, fortran, payload


def build_array(description: Any, shape: Any, fortran: Any, payload: memoryview) -> NDArray[Any]:
    dtype = dtypes.build_flat(description)
    require_shape(shape)
    require(dtype.subdtype is None, "an array cannot have a subarray dtype")
    require(math.prod(shape) * dtype.itemsize == len(payload), "an array has the wrong size")
    _check_count(dtype, shape)
    # np.empty would widen a string dtype of size zero.
    array: NDArray[Any] = np.ndarray(shape, dtype, order="F" if fortran is True else "C")
    fill(array.T if fortran is True else array, payload)
    return array


def _check_count(dtype: np.dtype[Any], shape: list[int]) -> None:
    require(
        dtype.itemsize or math.prod(shape) <= MAX_EMPTY_ITEMS,
        "an array has too many items of no size",
    )


def build_string_array(description: Any, shape: Any, fortran: Any, items: Any) -> NDArray[Any]:
    dtype = dtypes.build(description)
    require_shape(shape)
    require(
        dtypes.is_variable_string(dtype)
        and type(items) is list
        and len(items) == math.prod(shape)
        and all(item is None or isinstance(item, str | float) for item in items),
        "an array of strings has the wrong items",
    )
    array = np.empty(shape, dtype, order="F" if fortran is True else "C")
    (array.T if fortran is True else array).reshape(-1)[:] = items
    return array


def split_scalar(scalar: Any) -> Node:
    # Going through an array would strip a string's trailing NULs.
    if type(scalar) is np.str_:
        return Tag.NUMPY_STR, str.__str__(scalar)
    if type(scalar) is np.bytes_:
        return Tag.NUMPY_BYTES, Payload.of(memoryview(scalar).cast("B") if len(scalar) else b"")
    payload = Payload(scalar.nbytes, lambda: flat_bytes(np.asarray(scalar)))
    return Tag.NUMPY_SCALAR, dtypes.describe(scalar.dtype), payload


def build_scalar(description: Any, payload: memoryview) -> Any:
    array = build_array(description, [], False, payload)
    require(array.dtype.kind not in "SU", "a string scalar has the wrong tag")
    return array[()]


def build_str(text: Any) -> np.str_:
    require(type(text) is str, "a string scalar must be a string")
    return np.str_(text)


def build_bytes(payload: memoryview) -> np.bytes_:
    return np.bytes_(bytes(payload))
