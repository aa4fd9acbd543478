"""A sender's side of a push by plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from stateless_pg._comm import cuda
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
        used, copier = 0, _Copier()
        for name, value in pairs:
            meta = as_sharded(value).meta
            used += 0 if meta.encoded else meta.nbytes  # each rank's extra state has its own size
            full = used >= self._push.bucket_bytes or len(held) + 1 == MOST_IN_A_BATCH
            held[name] = value if full else copier.copy(value)  # the source may reuse its memory
            del value
            if full:
                copier.follow()
                self._send(held, [])
                held, used = {}, 0
        if held:
            copier.follow()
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


class _Copier:
    """Copies run on the stream that made each value, which a lazy source may since have left."""

    def __init__(self) -> None:
        self._streams: dict[tuple[torch.device, int], tuple[cuda.Gpu, cuda.Stream]] = {}

    def copy(self, value: Value) -> Value:
        if isinstance(value, Sharded):
            return value._replace(parts=[self._clone(part) for part in value.parts], wrapper=None)
        return value if as_sharded(value).meta.encoded else self._clone(value)

    def follow(self) -> None:
        """Put the current streams behind the copies so far."""
        while self._streams:
            _, (gpu, stream) = self._streams.popitem()
            gpu.current_stream().wait_stream(stream)

    def _clone(self, tensor: Tensor) -> Tensor:
        copy = tensors.blank_like(tensor, tensor.dtype)
        tensors.copy(copy, tensor)
        if gpu := _gpu_of(tensor):
            stream = gpu.current_stream()
            self._streams[tensor.device, stream.cuda_stream] = gpu, stream
        return copy


def _gpu_of(tensor: Tensor) -> cuda.Gpu | None:
    return cuda.Gpu(tensor.device.index) if tensor.is_cuda else None
