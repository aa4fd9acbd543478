"""The groups and communicators, torch's and ours, on which this process can make collectives."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import distributed

from stateless_pg._comm.backends.base import Backend
from stateless_pg._comm.communicator import PyNcclCommunicator
from stateless_pg._comm.internals import internals_of
from stateless_pg._group import Member
from stateless_pg._os import lifetime

#: What `subgroup` and `shrink` add to a group's name. A long list of ranks is cut short.
_STEP = r"\[[\d,.]+\]|'"
_LABEL = re.compile(rf'group (?:"(.*?)((?:{_STEP})*)" \((.*)\)|(.*))', re.DOTALL)

#: The torch groups that this package made, which torch does not list, each with its origin's label.
made_here: weakref.WeakKeyDictionary[distributed.ProcessGroup, str] = weakref.WeakKeyDictionary()


class LiveGroup(NamedTuple):
    owner: object
    #: A torch group counts for each kind of device.
    device: str
    label: str
    size: int
    #: How many calls this rank has begun on it.
    calls: Callable[[], int]
    #: The id of the thread that began the last. torch does not say, so there it may be this one.
    thread: Callable[[], int] = threading.get_ident


def live() -> list[LiveGroup]:
    """Those that have other ranks, and are not known to be broken."""
    return [each for each in (*_ours(), *_torchs()) if each.size > 1]


def labels_of(comm: PyNcclCommunicator) -> set[str]:
    """Its own, and that of the torch group that it was made from, if any."""
    theirs = [comm.group] if isinstance(comm.group, distributed.ProcessGroup) else []
    return {internals_of(comm).monitor.label, *map(_torch_label, theirs)}


def names_a_group(label: str) -> bool:
    """Communicators without a group of ours all have the same few labels."""
    return bool(_LABEL.fullmatch(label))


def are_family(one: str, other: str) -> bool:
    """Whether they come from one group, and are not parts of it that share only this rank."""
    (root, steps), (other_root, other_steps) = _descent(one), _descent(other)
    for fork in zip(steps, other_steps, strict=False):
        if root == other_root and fork[0] != fork[1]:
            ranks, other_ranks = (set(re.findall(r"\d+", step)) for step in fork)
            return "'" in fork or len(ranks & other_ranks) > 1
    return root == other_root


def _descent(label: str) -> tuple[object, list[str]]:
    if not (match := _LABEL.fullmatch(label)):
        return label, []
    name, steps, address, bare_address = match.groups("")
    return (name or "unnamed", address or bare_address), re.findall(_STEP, steps)


def _ours() -> Iterator[LiveGroup]:
    for each in lifetime.tracked():
        if isinstance(each, Member) and not each.lifeline.cause:
            calls = functools.partial(getattr, each, "collectives")
            thread = functools.partial(getattr, each, "last_thread")
            yield LiveGroup(each, "", each.label, each.world_size, calls, thread)
        elif isinstance(each, Backend) and not (each.failure or each.monitor.cause):
            calls = functools.partial(getattr, each.calls, "value")
            thread = functools.partial(getattr, each.last_thread, "value")
            yield LiveGroup(each, "", each.monitor.label, each.monitor.world_size, calls, thread)


def _torchs() -> Iterator[LiveGroup]:
    registered = distributed.distributed_c10d._world.pg_map
    groups: list[Any] = [*registered, *made_here]
    for group in groups:
        with contextlib.suppress(RuntimeError, AttributeError):  # a backend that does not count
            for device in group._device_types:
                calls = group._get_backend(device)._get_sequence_number_for_group
                calls()
                yield LiveGroup(group, device.type, _torch_label(group), group.size(), calls)


def _torch_label(group: distributed.ProcessGroup) -> str:
    return made_here.get(group) or f"torch's group {id(group)}"
