"""Sources that gather shards, by collectives on torch's groups that other ranks make too.

Those ranks hear nothing of a failed push. If the sender alone began again, its gathers would pair
with their later ones, and join shards of different tensors or steps with no error.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch import distributed

_ALONE = (
    "the last push failed with a source that gathers on torch's process groups, and the other "
    "ranks there have not been told, so gathering again would join shards that do not belong "
    "together. Gather first and send the mapping, or have all those ranks learn of the failure by "
    "a collective, such as broadcast, and begin again"
)

#: The counts at the end of the last failed push whose source gathered.
_failed_at: list[int] | None = None


class Meter:
    """Counts the collectives that this process makes on torch's registered groups."""

    def __init__(self) -> None:
        self.counters = []
        world: Any = (
            distributed.distributed_c10d._world.pg_map if distributed.is_available() else ()
        )
        for group in list(world):
            with contextlib.suppress(RuntimeError, AttributeError):  # a backend that does not count
                for device in group._device_types:
                    counter = group._get_backend(device)._get_sequence_number_for_group
                    counter()
                    self.counters.append(counter)

    def read(self) -> list[int]:
        return [counter() for counter in self.counters]

    def note_failure(self) -> None:
        global _failed_at
        _failed_at = self.read()

    def refuse_a_lone_retry(self) -> None:
        """Ranks that have agreed to gather again have made a collective to do so."""
        if _failed_at == self.read():
            raise ValueError(_ALONE)
