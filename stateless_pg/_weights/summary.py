"""What a finished transfer reports."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from stateless_pg._core import arguments

#: The caller's own label for a set of weights, such as a training step.
Version = int | str | None

_MOST_LISTED = 5


def check_version(version: Version) -> Version:
    if version is None or isinstance(version, str):
        return version
    try:
        number = arguments.integer(version, "version")
    except TypeError:
        raise TypeError(f"version must be an int, a string or None, not {version!r}") from None
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(f"a version that is a number must fit in 64 bits, unlike {number}")
    return number


@dataclass(frozen=True)
class Summary:
    """One finished transfer.

    `tensors` counts names. `bytes` counts the data that this rank moved, so tied weights that were
    sent once count once. `dropped` has the names that a receiver's target had no place for.
    `left_alone` has those of the target that nothing was sent for.
    """

    version: Version
    tensors: int
    bytes: int
    seconds: float
    dropped: tuple[str, ...] = ()
    left_alone: tuple[str, ...] = ()


def some(items: Sequence[str], separator: str = ", ") -> str:
    """The first few, for a message."""
    more = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
