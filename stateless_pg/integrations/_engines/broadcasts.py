"""A link to stock workers, which are told of each batch by a request, and take it by broadcasts."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence

from torch import Tensor

from stateless_pg._core.failure import Failure
from stateless_pg._weights.progress import Progress
from stateless_pg._weights.source_pass import SourcePass
from stateless_pg._weights.summary import Summary
from stateless_pg.integrations._engines.batches import ALIGNMENT, Batch, Layout, batches, checked
from stateless_pg.integrations._engines.link import Link, Settings

_BUCKET_BYTES = 256 << 20


class BroadcastLink(Link):
    layout: Layout

    @abc.abstractmethod
    def _announcement(self, batch: Batch) -> tuple[str, object]:
        """The route and the body of its request."""

    def _broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Returns once their memory is free."""
        assert self.comm
        for tensor in tensors:
            self.comm.broadcast(tensor, 0)
        self.comm.synchronize()

    def send(self, source: SourcePass, settings: Settings, start: Callable[[], None]) -> Summary:
        """The workers load each batch while the next is made."""
        size = settings.bucket_bytes or _BUCKET_BYTES
        pairs, manifest = checked(source, self.layout)
        tracker = Progress(settings.version, manifest, "push", settings.progress)
        device = self._options.device
        try:
            for batch in batches(pairs, manifest, self.layout, device, size - size % ALIGNMENT):
                self.check()
                if not tracker.tensors:
                    start()
                self.wait_response()
                route, body = self._announcement(batch)
                with self._beside(route, self._fleet.to_all(body)):
                    self._broadcast(batch.broadcasts)
                tracker.tensors += len(batch.names)
                tracker.moved(batch.nbytes)
            self.wait_response()
        except Exception:
            with contextlib.suppress(Failure):  # after the source's own, the workers stay in step
                self.wait_response()
            raise
        finally:
            summary = tracker.close()
        return summary
