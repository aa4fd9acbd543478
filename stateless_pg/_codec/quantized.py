"""Quantized tensors: their integers, and the scales and zero points that give them meaning."""

import math
from typing import Any

import torch

from . import arrays, dense, notices
from .format import Node, Payload, Tag, Unsendable, require
from .torch_values import build_dtype, dtype_name

_PER_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}


def split(tensor: torch.Tensor) -> Node:
    parameters: list[Any]
    if tensor.qscheme() == torch.per_tensor_affine:
        parameters = [tensor.q_scale(), tensor.q_zero_point()]
    else:
        parameters = [
            tensor.q_per_channel_scales().detach(),
            tensor.q_per_channel_zero_points().detach(),
            tensor.q_per_channel_axis(),
        ]
        _check_channels(list(tensor.shape), *parameters)
    order, count = dense.memory_order(tensor), _stored_elements(tensor.numel(), tensor.dtype)
    if tensor.dtype not in _PER_BYTE:
        payload = Payload(count * tensor.element_size(), lambda: dense.read(tensor, order))
    elif not count or (dense.is_packed(tensor, order) and not tensor.storage_offset()):
        payload = Payload(count, lambda: arrays.flat_bytes(dense.leading_elements(tensor, count)))
    else:
        # torch counts such a view's strides in bytes, so it has no well-defined elements.
        raise Unsendable(f"a slice of a {tensor.dtype} tensor", "send the whole tensor")
    return Tag.QUANTIZED, dtype_name(tensor.dtype), list(tensor.shape), order, parameters, payload


def build(name: Any, shape: Any, order: Any, parameters: Any, payload: memoryview) -> torch.Tensor:
    dtype, strides = build_dtype(name), dense.strides_of(shape, order)
    require(dtype in dense.QUANTIZED_DTYPES, "a quantized tensor has the wrong dtype")
    count = _stored_elements(math.prod(shape), dtype)
    require(count * dtype.itemsize == len(payload), "a tensor has the wrong size")
    notices.spend(_make_quantized)
    match parameters:
        case [float(scale), int(zero_point)]:
            tensor = torch._empty_affine_quantized(
                shape, scale=scale, zero_point=zero_point, dtype=dtype, device="cpu"
            )
        case [scales, zero_points, int(axis)]:
            _check_channels(shape, scales, zero_points, axis)
            tensor = torch._empty_per_channel_affine_quantized(
                shape, scales=scales, zero_points=zero_points, axis=axis, dtype=dtype, device="cpu"
            )
        case _:
            raise ValueError("a quantized tensor has bad parameters")
    # A sub-byte tensor's storage can be longer than its data.
    stored = dense.leading_elements(tensor, tensor.untyped_storage().nbytes() // dtype.itemsize)
    arrays.fill(stored[:count], payload)
    stored[count:] = 0
    if order != sorted(order):
        # `as_strided_` refuses a tensor that is quantized per channel.
        tensor.set_(tensor.untyped_storage(), 0, shape, strides)
    return tensor


def _stored_elements(numel: int, dtype: torch.dtype) -> int:
    return -(-numel // _PER_BYTE.get(dtype, 1))


def _check_channels(shape: list[int], scales: Any, zero_points: Any, axis: int) -> None:
    dense.require_dense(scales, zero_points)
    require(
        0 <= axis < len(shape)
        and scales.shape == zero_points.shape == (shape[axis],)
        and scales.dtype in (torch.float32, torch.float64)
        and zero_points.dtype in (torch.float32, torch.int64),
        "a quantized tensor needs one scale and one zero point for each channel",
    )


def _make_quantized() -> torch.Tensor:
    return torch._empty_affine_quantized([1], dtype=torch.qint8, device="cpu")
