"""What a target has that weights can be written to."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from stateless_pg._core import tensors
from stateless_pg._weights import extra_state, fsdp_copies, source, wrappers
from stateless_pg._weights.shards import Sharded, Value


@dataclass
class Inventory:
    """A module's names are those that it has without wrappers."""

    #: Those that are filled in place.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    shards: dict[str, Sharded] = field(default_factory=dict)
    #: The names that a whole push has.
    required: list[str] = field(default_factory=list)
    #: Extra state that nothing can set.
    skipped: list[str] = field(default_factory=list)
    #: Extra state that the module takes as it comes: its setter, and where it is now if anywhere.
    setters: dict[str, tuple[Callable[[Tensor], object], torch.device | None]] = field(
        default_factory=dict
    )
    #: The shape of each non-persistent buffer, if it has one yet.
    transient: dict[str, torch.Size | None] = field(default_factory=dict)
    #: Why each of these non-persistent buffers cannot be written. It matters only if it is sent.
    unwritable: dict[str, str] = field(default_factory=dict)
    #: Each name by its spelling in `state_dict()`, if wrappers change any.
    wrapped: dict[str, str] = field(default_factory=dict)

    def names(self) -> Iterable[str]:
        return itertools.chain(self.tensors, self.shards, self.setters, self.unwritable)

    def add(self, values: Mapping[str, Value]) -> None:
        for name, value in values.items():
            if isinstance(value, Sharded):
                self.shards[name] = value
            else:
                self.tensors[name] = value

    def memory(self) -> Iterator[Tensor]:
        yield from self.tensors.values()
        for value in self.shards.values():
            yield from value.parts


def of(target: Module | Mapping[str, source.Given]) -> Inventory:
    if isinstance(target, Module):
        return _of_module(target)
    if not isinstance(target, Mapping):
        raise TypeError(
            "the target must be a module or a mapping of names to tensors, "
            f"not a {type(target).__name__}"
        )
    skipped: list[str] = []
    named = _writable(_but_objects(target, skipped))
    found = Inventory(required=list(named), skipped=skipped)
    found.add(named)
    fsdp_copies.drop(found.memory())
    return found


def _of_module(module: Module) -> Inventory:
    state = module.state_dict(keep_vars=True)
    transient, owners = {}, {}
    for path, part in module.named_modules(remove_duplicate=False):
        prefix = path and f"{path}."
        for name, buffer in part._buffers.items():
            if buffer is not None and name in part._non_persistent_buffers_set:
                transient[prefix + name] = buffer
        if type(part).set_extra_state is not Module.set_extra_state:
            owners[prefix + extra_state.KEY] = part
    keys = [*state, *transient, *owners]
    names = dict(zip(keys, wrappers.unwrapped(module, keys), strict=True))
    found = Inventory(wrapped=names if keys != [names[key] for key in keys] else {})
    values = [(names[key], value) for key, value in state.items()]
    extras = {name: value for name, value in values if extra_state.is_named(name)}
    found.add(named := _writable(pair for pair in values if pair[0] not in extras))
    if copies := _copies(module, named):
        raise ValueError(
            f"{copies[0]!r} in the module's state_dict() is not its parameter or buffer, so it "
            "cannot be filled in place; give dict(recv_weights(comm)) to the unwrapped module's "
            "load_state_dict"
        )
    found.required = list(named)
    _add_extra_state(found, module, extras, {names[key]: part for key, part in owners.items()})
    for key, buffer in transient.items():
        found.transient[names[key]] = None if is_lazy(buffer) else buffer.shape
        try:
            found.add(_writable([(names[key], buffer)]))
        except (TypeError, ValueError) as error:
            found.unwritable[names[key]] = str(error)
    return found


def _add_extra_state(
    found: Inventory, module: Module, extras: Mapping[str, object], owners: Mapping[str, Module]
) -> None:
    held = {n: t for n, t in source.checked(_but_objects(extras, [])) if isinstance(t, Tensor)}
    copies, own = _copies(module, held), set(map(id, found.tensors.values()))
    for name, state in extras.items():
        tensor = held.get(name)
        if name in owners:
            setter = owners[name].set_extra_state
            found.setters[name] = setter, None if tensor is None else tensor.device
            if state is not None and id(state) not in own:
                found.required.append(name)
        elif tensor is not None and name not in copies:
            found.add(_writable([(name, tensor)]))
            found.required.append(name)
        elif state is not None:
            found.skipped.append(name)


def _but_objects(state: Mapping[str, object], skipped: list[str]) -> Iterator[tuple[str, object]]:
    """Extra state that is no tensor cannot be filled in place."""
    for name, value in state.items():
        if isinstance(value, Tensor) or not extra_state.is_named(str(name)):
            yield name, value
        elif value is not None:
            skipped.append(name)


def _writable(items: Iterable[object]) -> dict[str, Value]:
    named = dict(source.checked(items))
    for name, value in named.items():
        for tensor in _parts(value):
            if not tensor.is_contiguous():
                tensors.check_writable(tensor, repr(name))
    return named


def _copies(module: Module, state: Mapping[str, Value]) -> list[str]:
    """A hook can make `state_dict()` give copies, and filling those would change nothing."""
    own = list(itertools.chain(module.parameters(), module.buffers())) if state else []
    own = [getattr(tensor, "_local_tensor", tensor) for tensor in own]
    objects = set(map(id, own))
    others = {
        name: tensor
        for name, value in state.items()
        for tensor in _parts(value)
        if id(tensor) not in objects and tensor.numel()
    }
    dense = (tensor for tensor in own if others and tensor.layout is torch.strided)
    memory = {tensor.untyped_storage().data_ptr() for tensor in dense}
    return [name for name, t in others.items() if t.untyped_storage().data_ptr() not in memory]


def _parts(value: Value) -> Iterable[Tensor]:
    return value.parts if isinstance(value, Sharded) else (value,)
