"""A receiver's side of a push by plan, whatever becomes of the tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stateless_pg._weights import extra_state, memory
from stateless_pg._weights.boxes import Box
from stateless_pg._weights.manifest import Manifest
from stateless_pg._weights.sharded import layouts, replicas
from stateless_pg._weights.sharded.layouts import Kind
from stateless_pg._weights.sharded.plan import Plan
from stateless_pg._weights.sharded.push import Push
from stateless_pg._weights.summary import Summary, some

#: Says what is wanted of each name, and what is wrong, if anything is.
Chooser = Callable[[Manifest], tuple[Sequence[Kind | None], list[str]]]

_IN_STEP = "; lazy sources must give the shards of a tensor at the same point, so pass mappings"


def plans(push: Push, choose: Chooser, judge: Callable[[Plan], list[str]]) -> Iterator[Plan]:
    """One for each instalment, once every receiver has accepted it."""
    while catalogue := push.catalogue():
        kinds, problems = choose(catalogue.manifest)
        plan, names = push.plan(catalogue, layouts.encode(kinds)), catalogue.manifest.names
        replicas.compare(push, catalogue, {})
        if plan.gaps:
            gaps = [f"the box {box} of {names[index]!r}" for index, box in plan.gaps.items()]
            problems.append(f"no sender holds {some(gaps)}{'' if push.listed else _IN_STEP}")
        if problems := problems + judge(plan):
            push.refuse("; ".join(problems))
        push.rounds.round()
        yield plan
        if push.listed:
            return


def decode(push: Push, name: str, data: Tensor) -> Any:
    try:
        return extra_state.decode(name, data)
    except ValueError as error:
        problem = str(error)
    push.refuse(problem)


class WholeReceiver:
    """It takes every tensor whole. To `recv_weights`, it is as a broadcast's `Receiver`."""

    def __init__(self, push: Push, device: torch.device) -> None:
        self._device = device
        self.tracker, self.version = push.tracker, push.version
        self._push = push
        self._plans = plans(push, self._choose, lambda plan: [])
        self._plan = next(self._plans)
        self._batches = push.batches(self._plan)

    @property
    def manifest(self) -> Manifest:
        return self._plan.catalogue.manifest

    def next_batch(self) -> range | None:
        while (indices := next(self._batches, None)) is None:
            if (plan := next(self._plans, None)) is None:
                return None
            self._plan, self._batches = plan, self._push.batches(plan)
        return indices

    def fill(self, indices: range, rooms: Mapping[int, Tensor]) -> None:
        self._push.move(self._plan, indices, lambda i: ([rooms[i]] if i in rooms else [], None))

    def decode(self, name: str, data: Tensor) -> Any:
        return decode(self._push, name, data)

    def commit(self) -> Summary:
        self._push.finish()
        return self.tracker.close()

    def _choose(self, manifest: Manifest) -> tuple[Sequence[Kind | None], list[str]]:
        problem = memory.too_large(manifest, self._device)
        return list(_wholes(manifest)), [problem] if problem else []


def _wholes(manifest: Manifest) -> Iterable[Kind]:
    for index, meta in enumerate(manifest.metas):
        has_data = meta.nbytes and index not in manifest.ties
        yield Kind(meta, (Box.whole(meta.shape),) if has_data else ())
