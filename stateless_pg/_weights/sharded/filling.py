"""Fills a target in place, in a push by plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from stateless_pg._weights import aliases, copying, matching, memory
from stateless_pg._weights.inventory import Inventory
from stateless_pg._weights.manifest import Manifest, TensorMeta
from stateless_pg._weights.sharded import receiving
from stateless_pg._weights.sharded.layouts import Kind
from stateless_pg._weights.sharded.plan import Plan
from stateless_pg._weights.sharded.push import Push
from stateless_pg._weights.shards import Sharded, as_sharded
from stateless_pg._weights.summary import Summary, some

#: Narrower floats mean nothing without their scales.
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class ShardTarget:
    """A name's *slot* is the first name under which the target has that same memory and box."""

    def __init__(self, found: Inventory, strict: bool, cast: bool) -> None:
        self.current: str | None = None
        self._inventory, self._strict, self._cast = found, strict, cast
        self._matcher = matching.Matcher(found)
        self._values = {name: as_sharded(t) for name, t in found.tensors.items()} | found.shards
        filled = [name for name, value in self._values.items() if value.parts]
        ties = aliases.find_ties(self._values[name].parts[0] for name in filled)
        self._slots = {
            filled[index]: filled[first]
            for index, first in ties.items()
            if _same(self._values[filled[index]], self._values[filled[first]])
        }
        parts = {
            (name, number): part
            for name, value in self._values.items()
            if name not in self._slots
            for number, part in enumerate(value.parts)
        }
        #: The slots that something else may overwrite.
        self._watched = {name for name, _ in aliases.find_overlaps(parts)}
        #: What was written to them: a name, a view, a stretch of its elements, and a checksum.
        self._written: list[tuple[str, Tensor, int, int, int]] = []
        self._sent: set[str] = set()
        self._dropped: list[str] = []
        self._states: dict[str, tuple[Tensor, bool]] = {}
        #: By index in the current instalment.
        self._takers: dict[int, tuple[str, Sharded]] = {}

    def receive(self, push: Push) -> Summary:
        self._push = push
        if not push.listed:  # a tied name may yet come
            self._watched.update(self._slots.values())
        for plan in receiving.plans(push, self._choose, self._judge):
            for indices in push.batches(plan):
                self.current = plan.catalogue.manifest.names[indices[0]]
                # So that a backward pass through the old values raises, as after any write.
                for _, value in filter(None, map(self._takers.get, indices)):
                    increment_version([*value.parts, *filter(torch.is_tensor, [value.wrapper])])
                push.move(plan, indices, self._parts_of)
        if not push.listed and (problems := self._shortfall()):
            push.refuse("; ".join(problems), written=bool(self._sent))
        for name, view, first, count, checksum in self._written:
            if _checksum(view, first, count) != checksum:
                push.refuse(matching.OVERWRITTEN.format(name))
        states = {
            name: receiving.decode(push, name, data) if encoded else data
            for name, (data, encoded) in self._states.items()
        }
        for name, state in states.items():
            self._inventory.setters[name][0](state)
        push.finish()
        skipped = [name for name in self._inventory.skipped if name not in self._sent]
        return push.tracker.close(self._dropped, self._unsent() + skipped)

    def _choose(self, manifest: Manifest) -> tuple[Sequence[Kind | None], list[str]]:
        kinds: list[Kind | None] = [None] * len(manifest.names)
        if (names := self._matcher.match(manifest, self._strict)) is None:
            return kinds, [matching.AMBIGUOUS]
        self._takers, unlike = {}, []
        #: For each slot, the tensor that fills it: the first of the names that the senders tie.
        fillers: dict[str, int] = {}
        for index, (name, meta) in enumerate(zip(names, manifest.metas, strict=True)):
            if name is None:
                self._dropped.append(manifest.names[index])
                continue
            self._sent.add(name)
            kinds[index] = Kind(meta, ())
            if (value := self._value(name, meta)) is None:
                unlike.append(self._inventory.unwritable[name])
            elif problem := value.problem or self._misfit(name, value.meta, meta):
                unlike.append(problem)
            else:
                slot, origin = self._slots.get(name, name), manifest.ties.get(index, index)
                if slot in fillers and fillers[slot] == origin:
                    continue
                if fillers.setdefault(slot, origin) != origin:
                    self._watched.add(slot)
                kinds[index] = Kind(value.meta, value.boxes)
                self._takers[index] = name, value
        return kinds, [some(unlike, "; ")] if unlike else []

    def _value(self, name: str, meta: TensorMeta) -> Sharded | None:
        if name not in self._inventory.setters:
            return self._values.get(name)
        room = memory.empty(meta, self._inventory.setters[name][1] or self._push.rounds.comm.device)
        self._states[name] = room, meta.encoded
        return as_sharded(room)._replace(meta=meta)

    def _misfit(self, name: str, own: TensorMeta, sent: TensorMeta) -> str | None:
        if own == sent:
            return None
        castable = own.shape == sent.shape and own.dtype in _CASTABLE and sent.dtype in _CASTABLE
        if castable and self._cast:
            return None
        return f"{name!r} is {own} but is sent as {sent}"

    def _judge(self, plan: Plan) -> list[str]:
        problems, names = [], plan.catalogue.manifest.names
        untaken = [names[index] for index in plan.untaken] if self._strict else []
        if untaken:
            others = len(self._push.rounds.senders) + 1 < self._push.rounds.comm.world_size
            listed = some([repr(name) for name in untaken])
            problems.append(f"{matching.UNKNOWN_NAMES} {listed}{', nor has any other' * others}")
        if self._push.listed:
            problems += self._shortfall()
        elif problems and (hint := matching.near_miss(untaken, self._unsent())):
            problems.append(hint)
        return problems

    def _parts_of(
        self, index: int
    ) -> tuple[Sequence[Tensor], Callable[[Tensor, int, int], None] | None]:
        if index not in self._takers:
            return (), None
        name, value = self._takers[index]
        watched = self._slots.get(name, name) in self._watched
        return value.parts, partial(self._note, name) if watched else None

    def _note(self, name: str, view: Tensor, first: int, count: int) -> None:
        self._written.append((name, view, first, count, _checksum(view, first, count)))

    def _unsent(self) -> list[str]:
        """An empty shard lacks nothing, and cannot show what it is tied to."""
        names = matching.unsent(self._inventory, self._sent, self._slots)
        shards = self._inventory.shards
        return [n for n in names if n not in shards or shards[n].boxes or shards[n].problem]

    def _shortfall(self) -> list[str]:
        return matching.shortfall(self._unsent(), self._dropped, bool(self._sent), self._strict)


def _same(one: Sharded, other: Sharded) -> bool:
    pairs = zip(one.parts, other.parts, strict=True)
    return (one.meta, one.boxes) == (other.meta, other.boxes) and all(map(aliases.find_ties, pairs))


def _checksum(view: Tensor, first: int, count: int) -> int:
    flat = torch.empty(count * view.itemsize, dtype=torch.uint8, device="cpu")
    copying.read(flat, view, first * view.itemsize)
    return copying.checksum(flat, 0)
