"""Where vLLM's reload would leave a layer with wrong weights, and say nothing.

Its layers are known here by their attributes. One that lacks them is left to vLLM.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.nn import Module

from stateless_pg._weights.summary import some

#: The arguments of a call to a weight loader, by name.
_Load = Mapping[str, Any]
#: What a layer calls its main parameter.
_WEIGHTS = ("weight", "qweight", "weight_packed")


@contextlib.contextmanager
def repacking(model: Module) -> Iterator[None]:
    """Around a reload. CPU kernels read packed weights, and vLLM does not renew two kinds.

    It packs experts only for a layer that has no kernel yet. And it packs only the layers that are
    loaded, of which a head that is tied to the embedding is not one.
    """
    methods: list[Any] = [getattr(layer, "quant_method", None) for layer in model.modules()]
    kernels = [(method, method.moe_kernel) for method in methods if _has_cpu_experts(method)]
    try:
        for method, _ in kernels:
            method.moe_kernel = None
        yield
    finally:
        for method, kernel in kernels:
            if method.moe_kernel is None:  # it was sent nothing
                method.moe_kernel = kernel
        for layer in _tied_cpu_layers(model):
            layer.quant_method.process_weights_after_loading(layer)


def require_whole(model: Module, record_of: Callable[[Module], Any]) -> None:
    """Before a layerwise reload is finished, which fills the rest of a layer with stray memory.

    A layer that is still short of elements may only be padded, so its shards are what is counted.
    """
    found = []
    for name, layer in model.named_modules():
        if loads := record_of(layer).loaded_weights:
            found += [f"{name} lacks {part}" for part in _missing(layer, loads)]
    if found:
        raise ValueError(
            f"the push has only a part of a layer that vLLM loads as one: {some(found)}; "
            "push all the weights"
        )


def _missing(layer: Any, loads: list[tuple[str, Any]]) -> list[str]:
    if hasattr(layer, "local_num_experts"):
        return _missing_experts(layer, [call.arguments for _, call in loads])
    of_weight = [call.arguments for name, call in loads if name in _WEIGHTS]
    if not of_weight:
        unloaded = getattr(getattr(layer, "weight", None), "is_meta", False)
        return ["its weight"] if unloaded else []
    given = [load.get("loaded_shard_id") for load in of_weight]
    if None in given:
        return []
    shards = {each for one in given for each in (one if isinstance(one, tuple) else [one])}
    wanted = "qkv" if shards & set("qkv") else range(len(getattr(layer, "output_sizes", ())))
    return [f"shard {shard!r}" for shard in wanted if shard not in shards]


def _missing_experts(layer: Any, loads: list[_Load]) -> list[str]:
    experts = collections.defaultdict(set)
    for load in loads:
        if load.get("shard_id") is None or load["loaded_weight"].dim() > 2:
            return []  # the checkpoint stacks its experts, in a way that only the model knows
        experts[load["shard_id"]].add(load["expert_id"])
    wanted = ("w1", "w2", "w3") if layer.moe_config.is_act_and_mul else ("w1", "w2")
    count = max(layer.local_num_experts, *map(len, experts.values()))
    return [f"{shard} of some experts" for shard in wanted if len(experts[shard]) < count]


def _has_cpu_experts(method: Any) -> bool:
    return getattr(getattr(method, "unquantized_backend", None), "name", None) == "CPU"


def _tied_cpu_layers(model: Module) -> list[Any]:
    """A layer that keeps only its packed weight has an empty one, which has no address."""
    sharing = collections.defaultdict(list)
    for layer in model.modules():
        weight: Any = getattr(layer, "weight", None)
        if hasattr(layer, "cpu_linear") and weight is not None and weight.data_ptr():
            sharing[weight.data_ptr()].append(layer)
    return [layer for layers in sharing.values() if len(layers) > 1 for layer in layers]
