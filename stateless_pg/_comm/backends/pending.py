"""Work that has been enqueued on CUDA streams and is not yet known to have finished."""

from __future__ import annotations

import threading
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

    def add(self, stream: Stream, call: str, peers: set[int], collectives: int) -> None:
        handle = stream.cuda_stream
        with self._lock:
            batch = self._open.get(handle)
            if batch is None:
                event = self._spare.pop() if self._spare else self._gpu.new_event()
                batch = Batch(event, handle, call, set(), 0, monotonic())
                self._open[handle] = batch
            batch.peers |= peers
            batch.collectives = collectives
            batch.event.record(stream)

    def unfinished(self) -> list[Batch]:
        """Oldest first. A batch's clock starts when the one before it on its stream ends."""
        with self._lock:
            batches, self._open = [*self._sealed, *self._open.values()], {}
            self._sealed = []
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
