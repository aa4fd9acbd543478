"""Sends each tensor to the module for its layout, and carries what all layouts share."""

from typing import Any

import torch

from . import dense, nested, quantized, sparse
from .format import Node, Tag, Unsendable, require, type_name

# Known by name, because torch loads the class only when it is needed.
_JAGGED = "torch.nested._internal.nested_tensor.NestedTensor"


def split_tensor(tensor: torch.Tensor) -> Node:
    cls = type(tensor)
    if cls is not torch.Tensor and cls is not torch.nn.Parameter and type_name(cls) != _JAGGED:
        raise Unsendable(f"a tensor of type {type_name(cls)}", "convert it to a torch.Tensor")
    if not tensor.is_cpu:
        raise Unsendable(
            f"a torch.Tensor on {tensor.device}",
            "send its shape and dtype"
            if tensor.is_meta
            else "move it with .cpu(), send it by a PyNcclCommunicator",
        )
    try:
        if isinstance(tensor, torch.nn.Parameter):
            return Tag.PARAMETER, tensor.detach(), tensor.requires_grad
        if tensor.requires_grad:
            return Tag.REQUIRES_GRAD, tensor.detach()
        return _split_by_layout(tensor)
    except RecursionError:
        raise
    except RuntimeError as error:
        # torch notices first when it makes a view, and a pickle would carry the damage along.
        require("out of bounds for storage" not in str(error), dense.SHRUNK)
        raise Unsendable(
            f"a torch.Tensor that torch cannot read ({error})", "copy it into an ordinary tensor"
        ) from error


def _split_by_layout(tensor: torch.Tensor) -> Node:
    layout = tensor.layout
    if layout is torch.jagged:
        return nested.split_jagged(tensor)
    if tensor.is_nested:
        return nested.split_nested(tensor)
    if layout is torch.strided:
        if any(getattr(tensor, "names", ())):
            raise Unsendable("a torch.Tensor with named dimensions", "call .rename(None)")
        tensor.data_ptr()  # raises for a tensor with no storage, such as one inside vmap
        if torch._is_functional_tensor(tensor):
            raise Unsendable("a torch.Tensor that is being traced", "send it outside the trace")
        is_quantized = tensor.dtype in dense.QUANTIZED_DTYPES
        return quantized.split(tensor) if is_quantized else dense.split(tensor)
    if layout is torch.sparse_coo:
        return sparse.split_coo(tensor)
    if layout in sparse.COMPRESSED_NAMES:
        return sparse.split_compressed(tensor)
    if tensor.is_mkldnn:
        return Tag.MKLDNN, tensor.to_dense()
    raise Unsendable(f"a torch.Tensor of layout {layout}", "convert it with .to_dense()")


def build_mkldnn(tensor: Any) -> torch.Tensor:
    dense.require_dense(tensor)
    result: torch.Tensor = tensor.to_mkldnn()
    return result


def build_requires_grad(tensor: Any) -> torch.Tensor:
    require(isinstance(tensor, torch.Tensor), "only a tensor can require a gradient")
    result: torch.Tensor = tensor.requires_grad_()
    return result


def build_parameter(tensor: Any, requires_grad: Any) -> torch.Tensor:
    require(
        isinstance(tensor, torch.Tensor) and type(requires_grad) is bool,
        "a parameter must be a tensor",
    )
    return torch.nn.Parameter(tensor, requires_grad)
