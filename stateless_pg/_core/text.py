"""Wording that errors and logs share."""

from __future__ import annotations

from collections.abc import Sequence

_MAX_TEXT = 8000
_MAX_LISTED = 16


def describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def name_ranks(ranks: Sequence[int]) -> str:
    """'rank 2', or 'ranks 2, 3 and 5'."""
    words = [str(rank) for rank in ranks[:_MAX_LISTED]]
    if len(ranks) > _MAX_LISTED:
        words.append(f"{len(ranks) - _MAX_LISTED} more")
    if len(words) < 2:
        return f"rank {words[0]}" if words else "no rank"
    return f"ranks {', '.join(words[:-1])} and {words[-1]}"


def printable(text: str) -> str:
    """Text from another process, made safe for a terminal or a log."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def clip(text: str) -> str:
    """An exception's text can be of any length and hold lone surrogates; a frame cannot."""
    clipped = text if len(text) <= _MAX_TEXT else text[:_MAX_TEXT] + "..."
    return clipped.encode(errors="backslashreplace").decode()


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
