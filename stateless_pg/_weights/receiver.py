"""The receiving side of the stream, whatever becomes of the tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor

from stateless_pg._core.tensors import is_plain
from stateless_pg._weights import copying, extra_state
from stateless_pg._weights.manifest import (
    Batch,
    Malformed,
    Manifest,
    decode_header,
    decode_manifest,
    lay_out,
)
from stateless_pg._weights.progress import Progress, outcome
from stateless_pg._weights.rounds import Message, Rounds, Status
from stateless_pg._weights.summary import Summary

#: Looks at a manifest, which is the whole stream's if the flag is set, and says what is wrong.
Judge = Callable[[Manifest, bool], str | None]


class Receiver:
    def __init__(
        self, rounds: Rounds, message: Message, judge: Judge, progress: bool, wanted: int = 0
    ) -> None:
        """`message` opened the transfer. `wanted` is how many tensors a strict target needs."""
        self.manifest = Manifest()
        self._rounds = rounds
        self._transport = rounds.transport
        self._judge = judge
        self._next = 0
        self._batch = Batch([], 0, [], 0)
        self._seen: set[str] = set()
        with self._parsing():
            if message.status != Status.OPEN:
                raise Malformed("it has no opening")
            self.header = decode_header(message.text)
        self.version = self.header.version
        self.tracker = Progress(self.version, self.header.manifest, rounds.call, progress)
        try:
            if self.header.manifest:
                self._admit(self.header.manifest, whole=True)
            else:
                rounds.round(tensors=wanted)
        except BaseException:
            self.tracker.close()
            raise

    def next_batch(self) -> range | None:
        """Its indices in `manifest`, or None at the end. `fill` must follow."""
        status, count, text = self._rounds.round()
        lazy = self.header.manifest is None
        with self._parsing():
            if status == Status.BATCH and lazy:
                manifest = decode_manifest(text)
                if manifest.ties or not self._seen.isdisjoint(manifest.names):
                    raise Malformed("a batch repeats or ties a name")
                self._seen.update(manifest.names)
                self._admit(manifest, whole=False)
            left = len(self.manifest.names) - self._next
            if status == Status.END and not left:
                return None
            if status != Status.BATCH or not 0 < count <= left or (lazy and count != left):
                raise Malformed("its batches do not add up to its listing")
            indices = range(self._next, self._next + count)
            self._batch = lay_out(self.header, self.manifest, indices)
        self._rounds.between = False
        self._next += count
        return indices

    def fill(
        self,
        indices: range,
        rooms: Mapping[int, Tensor],
        expected: Mapping[int, Tensor] | None = None,
        checksums: dict[int, int] | None = None,
    ) -> list[int]:
        """Receive the batch into `rooms`. Any other tensor's data is dropped.

        Returns those of `expected` whose data differs from the tensor given there. Those in
        `checksums` get their data added to that.
        """
        batch, metas, differing = self._batch, self.manifest.metas, []
        expected, checksums = expected or {}, checksums or {}

        def examine(index: int, piece: Tensor, start: int) -> None:
            if index in expected and not copying.holds(piece, expected[index], start):
                differing.append(index)
            if index in checksums:
                checksums[index] = copying.checksum(piece, checksums[index])

        with self._rounds.moving():
            if batch.packed:
                bucket = self._transport.buffer(batch.packed_bytes)
                self._transport.receive(bucket)
                copying.unpack(bucket, [(rooms[i], at) for i, at in batch.packed if i in rooms])
                for index, at in batch.packed:
                    if index in expected or index in checksums:
                        examine(index, bucket[at : at + metas[index].nbytes], 0)
                self.tracker.moved(batch.nbytes - sum(metas[i].nbytes for i in batch.direct))
                del bucket  # so that it is freed if a larger buffer replaces it
            for index in batch.direct:
                for piece, start in self._fill_direct(metas[index].nbytes, rooms.get(index)):
                    examine(index, piece, start)
        self.tracker.tensors += len(indices)
        return differing

    def pieces_of(self, tensor: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Its bytes, a bucket at a time, each with its offset."""
        for start, size in self._pieces(tensor.nbytes):
            piece = self._transport.buffer(size)
            copying.read(piece, tensor, start)
            yield piece, start

    def decode(self, name: str, data: Tensor) -> Any:
        try:
            return extra_state.decode(name, data)
        except ValueError as error:
            problem = str(error)
        self.refuse(problem)

    def refuse(self, problem: str, written: bool = True) -> NoReturn:
        self._rounds.refuse(f"{problem}. {outcome(self.tracker.tensors if written else 0)}")

    def commit(self, dropped: Iterable[str] = (), left_alone: Iterable[str] = ()) -> Summary:
        """Say that this rank has everything, and hear that every other has."""
        self._rounds.round()
        self._rounds.close()
        return self.tracker.close(dropped, left_alone)

    def _admit(self, manifest: Manifest, whole: bool) -> None:
        if problem := self._judge(manifest, whole):
            self.refuse(problem)
        self._rounds.round()
        self.manifest, self._next = manifest, 0

    def _fill_direct(self, nbytes: int, room: Tensor | None) -> Iterator[tuple[Tensor, int]]:
        """Gives each piece once it has arrived, with its offset."""
        flat = None
        if room is not None and room.device == self._rounds.comm.device and is_plain(room):
            flat = copying.as_bytes(room)
        for start, size in self._pieces(nbytes):
            piece = self._transport.buffer(size) if flat is None else flat[start : start + size]
            self._transport.receive(piece)
            if room is not None and flat is None:
                copying.write(piece, room, start)
            self.tracker.moved(size)
            yield piece, start

    def _pieces(self, nbytes: int) -> Iterator[tuple[int, int]]:
        step = self.header.bucket_bytes
        return ((start, min(step, nbytes - start)) for start in range(0, nbytes, step))

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except Malformed as error:
            problem = str(error)
        else:
            return
        self._rounds.corrupt(problem, self._rounds.src)
