"""Work that has been enqueued on CUDA streams and is not yet known to have finished."""

from __future__ import annotations

import threading
from collections.abc import Set
from dataclasses import dataclass
from time import monotonic

from stateless_pg._comm.cuda import Event, Gpu, Stream


@dataclass
class Batch:
    """The calls on one stream between two looks. One event, recorded anew, follows them all."""

    event: Event
    stream: int
    call: str
    peers: set[int]
    collectives: int
    since: float


class Pending:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._lock = threading.Lock()
        self._open: dict[int, Batch] = {}
        self._sealed: list[Batch] = []
        self._spare: list[Event] = []

    def add(self, stream: Stream, call: str, peers: Set[int], collectives: int) -> None:
        # Out of sight while it is recorded, which can block and so must not hold the lock.
        handle = stream.cuda_stream
        batch = self._open.pop(handle, None)
        if batch is None:
            with self._lock:
                event = self._spare.pop() if self._spare else self._gpu.new_event()
            batch = Batch(event, handle, call, set(), 0, monotonic())
        batch.peers |= peers
        batch.collectives = collectives
        batch.event.record(stream)
        self._open[handle] = batch

    def unfinished(self) -> list[Batch]:
        """Oldest first. A batch's clock starts when the one before it on its stream ends."""
        with self._lock:
            taken = [self._open.pop(handle, None) for handle in list(self._open)]
            batches, self._sealed = [*self._sealed, *filter(None, taken)], []
            stuck: set[int] = set()
            moved: set[int] = set()
            for batch in batches:
                if batch.stream not in stuck and batch.event.query():
                    self._spare.append(batch.event)
                    moved.add(batch.stream)
                    continue
                stuck.add(batch.stream)
                if batch.stream in moved:
                    batch.since = monotonic()
                self._sealed.append(batch)
            return list(self._sealed)
