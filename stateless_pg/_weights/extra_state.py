"""A module's extra state, which may be any object. One that is no tensor travels as bytes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stateless_pg import _codec as codec

KEY = "_extra_state"


class Encoded(Tensor):
    """An object's bytes."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl


def is_named(name: str) -> bool:
    return name.rpartition(".")[2] == KEY


def encode(name: str, state: object) -> Encoded:
    try:
        raw = bytearray().join(codec.encode(state))
    except (TypeError, ValueError) as error:
        why = str(error).partition(", or create the group with allow_pickle")[0]
        advice = (
            "To leave it behind, send the state_dict() without it, and receive with strict=False"
        )
        raise TypeError(f"the extra state {name!r} cannot travel: {why}. {advice}") from error
    return torch.frombuffer(raw, dtype=torch.uint8).as_subclass(Encoded)


def decode(name: str, data: Tensor) -> Any:
    """Raises ValueError if it cannot be received here."""
    try:
        return codec.decode(data.cpu().numpy().tobytes())
    except (TypeError, ValueError) as error:
        raise ValueError(f"the extra state {name!r} cannot be read: {error}") from error
