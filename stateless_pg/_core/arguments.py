"""Checks on the arguments of public calls."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Sequence

MAX_NAME_LENGTH = 255
MAX_WORLD_SIZE = 16384

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def integer(value: int, name: str) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, not {value!r}") from None


def switch_from_env(name: str) -> bool:
    text = os.environ.get(name, "")
    word = text.strip().lower()
    if word not in (*_ON, *_OFF):
        raise ValueError(f"{name} must be 1, true, yes or on, or 0, false, no or off: {text!r}")
    return word in _ON


def world_size(value: int) -> int:
    size = integer(value, "world_size")
    if not 1 <= size <= MAX_WORLD_SIZE:
        raise ValueError(f"world_size must be from 1 to {MAX_WORLD_SIZE}, not {size}")
    return size


def newcomers(value: int, size: int) -> int:
    count = integer(value, "count")
    if not 0 <= count <= MAX_WORLD_SIZE - size:
        raise ValueError(f"count must be from 0 to {MAX_WORLD_SIZE - size}, not {count}")
    return count


def rank(value: int, size: int, name: str = "rank") -> int:
    number = integer(value, name)
    if not 0 <= number < size:
        raise ValueError(f"{name} must be from 0 to {size - 1} in a group of {size}, not {number}")
    return number


def subgroup_ranks(values: Iterable[int], size: int, own: int) -> list[int]:
    if isinstance(values, set | frozenset):
        values = sorted(values)  # a set's order may differ from one process to the next
    ranks = [rank(value, size, "each of ranks") for value in values]
    if len(set(ranks)) != len(ranks):
        raise ValueError(f"ranks lists a rank twice: {ranks}")
    if own not in ranks:
        raise ValueError(f"only members call subgroup(), and rank {own} is not in {ranks}")
    return ranks


def choice(color: int | str | None, key: int) -> tuple[int | str | None, int]:
    """A rank's arguments to `split`, as plain values."""
    if isinstance(color, str):
        color = str(color)
    elif color is not None:
        try:
            color = operator.index(color) + 0  # a bool becomes a plain int
        except TypeError:
            raise TypeError(f"color must be an int, a string or None, not {color!r}") from None
    return color, integer(key, "key")


def same_color(choices: Sequence[tuple[int | str | None, int]], own: int) -> list[int]:
    """The ranks that `split` puts with `own`, in their new order; none if it opted out."""
    color = choices[own][0]
    alike = sorted((key, rank) for rank, (each, key) in enumerate(choices) if each == color)
    return [] if color is None else [rank for _, rank in alike]


def group_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a group's name is a string, not {name!r}")
    if not 1 <= len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"a group's name has 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")
    name.encode()  # a lone surrogate raises a ValueError that says where it is
    return name
