"""A sender's side of a push by plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from stateless_pg._core import tensors
from stateless_pg._weights import aliases
from stateless_pg._weights.manifest import MOST_IN_A_BATCH
from stateless_pg._weights.sharded import layouts, replicas
from stateless_pg._weights.sharded.layouts import Kind, Names
from stateless_pg._weights.sharded.push import Push
from stateless_pg._weights.shards import Sharded, Value, as_sharded


class ShardSender:
    def __init__(self, push: Push) -> None:
        self.tracker = push.tracker
        self.last: str | None = None
        self._push = push
        #: The names of earlier instalments. A replica that comes later is not needed.
        self._sent: set[str] = set()

    def send_listed(self, held: Mapping[str, Value], wrapped: list[str]) -> None:
        self._send(held, wrapped)
        self._finish()

    def send_lazily(self, pairs: Iterator[tuple[str, Value]]) -> None:
        """Instalments end by the tensors' full sizes, so at the same name on all that hold them."""
        held: dict[str, Value] = {}
        used = 0
        for name, value in pairs:
            used += as_sharded(value).meta.nbytes
            full = used >= self._push.bucket_bytes or len(held) + 1 == MOST_IN_A_BATCH
            held[name] = value if full else _copy_of(value)  # the source may reuse its memory
            del value
            if full:
                self._send(held, [])
                held, used = {}, 0
        if held:
            self._send(held, [])
        self._finish()

    def _finish(self) -> None:
        while not self._push.listed and self._send(None, []):  # other senders may have more
            pass
        self._push.finish()

    def _send(self, given: Mapping[str, Value] | None, wrapped: list[str]) -> bool:
        push, sent = self._push, self._sent
        held = {name: as_sharded(v) for name, v in (given or {}).items() if name not in sent}
        for value in held.values():
            if value.problem:
                push.refuse(value.problem)
        names = Names(list(held), wrapped, _ties(list(held.values())) if push.listed else {})
        kinds = (Kind(value.meta, value.boxes) for value in held.values())
        if not (catalogue := push.catalogue(() if given is None else layouts.encode(kinds, names))):
            return False
        plan, listing = push.plan(catalogue), catalogue.manifest.names
        replicas.compare(push, catalogue, given or {})
        push.rounds.round()  # the receivers' verdict

        def parts_of(index: int) -> tuple[Sequence[Tensor], None]:
            return value.parts if (value := held.get(listing[index])) else (), None

        for indices in push.batches(plan):
            push.move(plan, indices, parts_of)
            self.last = listing[indices[-1]]
        if not push.listed:
            sent.update(listing)
        return True


def _ties(values: Sequence[Sharded]) -> dict[int, int]:
    single = [index for index, value in enumerate(values) if len(value.parts) == 1]
    ties = aliases.find_ties(values[index].parts[0] for index in single)
    return {single[index]: single[first] for index, first in ties.items()}


def _copy_of(value: Value) -> Value:
    if isinstance(value, Sharded):
        return value._replace(parts=[_clone(part) for part in value.parts], wrapper=None)
    return value if as_sharded(value).meta.encoded else _clone(value)


def _clone(tensor: Tensor) -> Tensor:
    copy = tensors.blank_like(tensor, tensor.dtype)
    tensors.copy(copy, tensor)
    return copy
