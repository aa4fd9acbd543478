"""The receiving side of the stream, whatever becomes of the tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor

from stateless_pg._comm.plan.tensors import is_plain
from stateless_pg._weights import copying, extra_state, manifest
from stateless_pg._weights.manifest import Batch, Listing, Malformed
from stateless_pg._weights.progress import Tally, outcome
from stateless_pg._weights.rounds import Say, Session
from stateless_pg._weights.summary import Summary

#: Looks at a listing, which is the whole stream's if the flag is set, and says what is wrong.
Judge = Callable[[Listing, bool], str | None]


class Receiver:
    def __init__(self, session: Session, judge: Judge, progress: bool, wanted: int = 0) -> None:
        """Waits for the transfer to begin. `wanted` is how many tensors a strict target needs."""
        self.listing = Listing()
        self._session = session
        self._pipe = session.pipe
        self._judge = judge
        self._next = 0
        self._batch = Batch([], 0, [], 0)
        self._seen: set[str] = set()
        message = session.open(None)
        with self._parsing():
            if message.say != Say.OPEN:
                raise Malformed("it has no opening")
            self.opening = manifest.decode_opening(message.text)
        self.tally = Tally(self.opening, session.call, progress)
        try:
            if self.opening.listing:
                self._admit(self.opening.listing, whole=True)
            else:
                session.round(tensors=wanted)
        except BaseException:
            self.tally.close()
            raise

    def next_batch(self) -> range | None:
        """Its indices in `listing`, or None at the end. `fill` must follow."""
        say, count, text = self._session.round()
        lazy = self.opening.listing is None
        with self._parsing():
            if say == Say.BATCH and lazy:
                listing = manifest.decode_listing(text)
                if listing.ties or not self._seen.isdisjoint(listing.names):
                    raise Malformed("a batch repeats or ties a name")
                self._seen.update(listing.names)
                self._admit(listing, whole=False)
            left = len(self.listing.names) - self._next
            if say == Say.END and not left:
                return None
            if say != Say.BATCH or not 0 < count <= left or (lazy and count != left):
                raise Malformed("its batches do not add up to its listing")
            indices = range(self._next, self._next + count)
            self._batch = manifest.lay_out(self.opening, self.listing, indices)
        self._session.between = False
        self._next += count
        return indices

    def fill(
        self,
        indices: range,
        rooms: Mapping[int, Tensor],
        expected: Mapping[int, Tensor],
        checksums: dict[int, int],
    ) -> list[int]:
        """Receive the batch into `rooms`. Any other tensor's data is dropped.

        Returns those of `expected` whose data differs from the tensor given there. Those in
        `checksums` get their data added to that.
        """
        batch, forms, differing = self._batch, self.listing.forms, []

        def examine(index: int, piece: Tensor, start: int) -> None:
            if index in expected and not copying.holds(piece, expected[index], start):
                differing.append(index)
            if index in checksums:
                checksums[index] = copying.checksum(piece, checksums[index])

        with self._session.moving():
            if batch.packed:
                bucket = self._pipe.buffer(batch.packed_bytes)
                self._pipe.receive(bucket)
                copying.unpack(bucket, [(rooms[i], at) for i, at in batch.packed if i in rooms])
                for index, at in batch.packed:
                    if index in expected or index in checksums:
                        examine(index, bucket[at : at + forms[index].nbytes], 0)
                self.tally.moved(batch.nbytes - sum(forms[i].nbytes for i in batch.direct))
                del bucket  # so that it is freed if a larger buffer replaces it
            for index in batch.direct:
                for piece, start in self._fill_direct(forms[index].nbytes, rooms.get(index)):
                    examine(index, piece, start)
        self.tally.tensors += len(indices)
        return differing

    def pieces_of(self, tensor: Tensor) -> Iterator[tuple[Tensor, int]]:
        """Its bytes, a bucket at a time, each with its offset."""
        for start, size in self._pieces(tensor.nbytes):
            piece = self._pipe.buffer(size)
            copying.read(piece, tensor, start)
            yield piece, start

    def decode(self, name: str, data: Tensor) -> Any:
        try:
            return extra_state.decode(name, data)
        except ValueError as error:
            problem = str(error)
        self.refuse(problem)

    def refuse(self, problem: str, written: bool = True) -> NoReturn:
        self._session.refuse(f"{problem}. {outcome(self.tally.tensors if written else 0)}")

    def commit(self, dropped: Iterable[str] = (), left_alone: Iterable[str] = ()) -> Summary:
        """Say that this rank has everything, and hear that every other has."""
        self._session.round()
        self._session.close()
        return self.tally.close(dropped, left_alone)

    def _admit(self, listing: Listing, whole: bool) -> None:
        if problem := self._judge(listing, whole):
            self.refuse(problem)
        self._session.round()
        self.listing, self._next = listing, 0

    def _fill_direct(self, nbytes: int, room: Tensor | None) -> Iterator[tuple[Tensor, int]]:
        """Gives each piece once it has arrived, with its offset."""
        flat = None
        if room is not None and room.device == self._session.comm.device and is_plain(room):
            flat = copying.as_bytes(room)
        for start, size in self._pieces(nbytes):
            piece = self._pipe.buffer(size) if flat is None else flat[start : start + size]
            self._pipe.receive(piece)
            if room is not None and flat is None:
                copying.write(piece, room, start)
            self.tally.moved(size)
            yield piece, start

    def _pieces(self, nbytes: int) -> Iterator[tuple[int, int]]:
        step = self.opening.bucket_bytes
        return ((start, min(step, nbytes - start)) for start in range(0, nbytes, step))

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except Malformed as error:
            problem = str(error)
        else:
            return
        self._session.corrupt(problem, self._session.src)
