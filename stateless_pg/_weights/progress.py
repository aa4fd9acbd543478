"""Counts a transfer, for its summary and its progress bar."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic
from typing import Any

from stateless_pg._weights.manifest import Manifest
from stateless_pg._weights.summary import Summary, Version


class Progress:
    """Its clock starts when it is made."""

    def __init__(
        self, version: Version, manifest: Manifest | None, call: str, progress: bool
    ) -> None:
        self.tensors = 0
        self._version = version
        self._bytes = 0
        self._began = monotonic()
        self._bar: Any = None
        if progress:
            from tqdm import tqdm

            class Bar(tqdm):  # type: ignore[type-arg]
                monitor_interval = 0  # tqdm's monitor is a thread that outlives the bar

            total = manifest.nbytes() if manifest else None
            self._bar = Bar(desc=call, total=total, unit="B", unit_scale=True, miniters=1)

    def moved(self, nbytes: int) -> None:
        self._bytes += nbytes
        if self._bar is not None:
            self._bar.update(nbytes)

    def close(self, dropped: Iterable[str] = (), left_alone: Iterable[str] = ()) -> Summary:
        if self._bar is not None:
            self._bar.close()
        counts = self.tensors, self._bytes, monotonic() - self._began
        return Summary(self._version, *counts, tuple(dropped), tuple(left_alone))


def outcome(arrived: int) -> str:
    """What a refusal leaves behind."""
    if arrived:
        return f"The update is half done: {arrived} tensors had arrived by then"
    return "No weight was changed"
