"""FSDP2's gathered copies of its weights, which outlive a forward pass.

A module's `state_dict()` drops them. A mapping that was made at another time does not, so its
model would go on using the old weights, or lose the new ones. Only private names tell of this.
"""
# ruff: noqa: SLF001

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def drop(target: Iterable[Tensor]) -> None:
    """Reshard each model whose shards the target has, and refuse a target that has the copies."""
    home = sys.modules.get("torch.distributed._composable_state")
    registry = getattr(home, "_module_state_mapping", {})
    states = [(module, ref()) for module, ref in list(registry.items())]
    if not (sharded := [pair for pair in states if hasattr(pair[1], "_state_ctx")]):
        return
    memory, models = set(map(_storage, target)) - {0}, set()
    for _, state in sharded:
        for parameter in _parameters(state):
            copy = getattr(parameter, "_unsharded_param", None)
            if _storage(parameter.sharded_param) in memory:
                models.add(id(state._state_ctx))
            elif copy is not None and _storage(copy) in memory:
                raise ValueError(
                    "the target has FSDP2's gathered copy of a parameter, as named_parameters() "
                    "gives after a forward pass, and what is written there is lost; pass the "
                    "module, or use its state_dict()"
                )
    # A whole model at once, as all its ranks must gather again, even those with empty shards.
    for module, state in sharded:
        if id(state._state_ctx) in models and hasattr(module, "reshard"):
            module.reshard()


def _parameters(state: Any) -> Iterator[Any]:
    groups = vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
    return (parameter for group in filter(None, groups) for parameter in group.fsdp_params)


def _storage(tensor: Tensor) -> int:
    plain: Tensor = getattr(tensor, "_local_tensor", tensor)
    is_plain = type(plain).__torch_dispatch__ is Tensor.__torch_dispatch__
    return plain.untyped_storage().data_ptr() if is_plain else 0
