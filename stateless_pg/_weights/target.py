"""`recv_weights_into`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import Module

from stateless_pg._comm import tensors
from stateless_pg._comm.communicator import PyNcclCommunicator
from stateless_pg._group.cause import describe_exception
from stateless_pg._weights import aliases, copying, source
from stateless_pg._weights.description import Listing, form_of
from stateless_pg._weights.receiver import Receiver
from stateless_pg._weights.session import Session
from stateless_pg._weights.summary import Summary

_MOST_LISTED = 5
_TIED_APART = "{!r} is tied to another tensor, but their values as sent differ"
_OVERWRITTEN = "{!r} shares memory with another tensor, but their values as sent differ"


def recv_weights_into(
    comm: PyNcclCommunicator,
    module_or_state_dict: Module | Mapping[str, Tensor],
    src: int = 0,
    *,
    strict: bool = True,
    progress: bool = False,
) -> Summary:
    """Wait, however long, for `src` to send weights, and write them in place.

    Shapes and dtypes must be the sender's. So must the set of names, unless `strict` is False.
    """
    session = Session(comm, "recv_weights_into", src)
    target = _Target(_tensors_of(module_or_state_dict), strict)
    receiver = None
    try:
        receiver = Receiver(session, target.judge, progress)
        while (indices := receiver.next_batch()) is not None:
            target.fill(receiver, indices)
        target.finish(receiver)
        return receiver.commit()
    except BaseException as error:
        place = "" if target.current is None else f" in the batch that starts at {target.current!r}"
        session.give_up(f"recv_weights_into failed{place}: {describe_exception(error)}", error)
        if receiver:
            receiver.tally.close()
        raise


class _Target:
    """A name's data goes to a *slot*: the first name under which the target has that tensor."""

    def __init__(self, named: dict[str, Tensor], strict: bool) -> None:
        self.current: str | None = None
        self._named = named
        self._strict = strict
        names = list(named)
        ties = aliases.find_ties(named.values())
        self._slots = {names[index]: names[first] for index, first in ties.items()}
        self._overlapping = aliases.find_overlaps(
            {name: tensor for name, tensor in named.items() if name not in self._slots}
        )
        #: Of what was written to each overlapping slot, to see at the end that it is still there.
        self._checksums: dict[str, int] = {}
        #: For each slot, the sender's name that fills it.
        self._fillers: dict[str, str] = {}
        # By index in the current listing: where data is written, and what it must equal because
        # its slot is filled under another name.
        self._takers: dict[int, str] = {}
        self._rooms: dict[int, Tensor] = {}
        self._expected: dict[int, Tensor] = {}
        #: Names that the sender has tied and the target has not, each with the one that gets data.
        self._copies: list[tuple[str, str]] = []

    def judge(self, listing: Listing, whole: bool) -> str | None:
        """Plan where the listing's data goes, and say what does not fit."""
        unknown, unlike = [], []
        takers: dict[int, str] = {}
        for index, (name, form) in enumerate(zip(listing.names, listing.forms, strict=True)):
            tensor = self._named.get(name)
            if tensor is None:
                unknown.append(repr(name))
            elif tensor.dtype is not form.dtype or tensor.shape != form.shape:
                own = form_of(tensor.dtype, tensor.shape)
                unlike.append(f"{name!r} is {own} but is sent as {form}")
            else:
                taker = takers.setdefault(listing.ties.get(index, index), name)
                if taker != name and self._slot(taker) != self._slot(name):
                    self._copies.append((name, taker))
        self._takers, self._rooms, self._expected = takers, {}, {}
        for index, name in sorted(takers.items()):
            (self._rooms if self._claim(name) else self._expected)[index] = self._named[name]
        for name, _ in self._copies:
            self._claim(name)
        problems = [_some(unlike, "; ")] if unlike else []
        if unknown and self._strict:
            problems.append(f"the target has no {_some(unknown)}")
        if whole and (unsent := self._unsent(listing.names)):
            problems.append(unsent)
        return "; ".join(problems) or None

    def fill(self, receiver: Receiver, indices: range) -> None:
        names = receiver.listing.names
        self.current = names[indices[0]]
        written = [index for index in indices if index in self._rooms]
        # So that a backward pass through the old values raises, as after any write in place.
        increment_version([self._rooms[index] for index in written])
        checksums = {i: 0 for i in written if self._overlaps(self._takers[i])}
        if differing := receiver.fill(indices, self._rooms, self._expected, checksums):
            receiver.refuse(_TIED_APART.format(names[differing[0]]))
        self._checksums |= {self._takers[index]: value for index, value in checksums.items()}

    def finish(self, receiver: Receiver) -> None:
        if problem := self._unsent([]):
            receiver.refuse(problem)
        for name, origin in self._copies:
            self._copy(receiver, name, origin)
        for name, wanted in self._checksums.items():
            if self._checksum(receiver, name) != wanted:
                receiver.refuse(_OVERWRITTEN.format(name))

    def _copy(self, receiver: Receiver, name: str, origin: str) -> None:
        tensor, pieces = self._named[name], receiver.pieces_of(self._named[origin])
        if self._fillers[self._slot(name)] != name:
            if not all(copying.holds(piece, tensor, start) for piece, start in pieces):
                receiver.refuse(_TIED_APART.format(name))
            return
        if self._overlaps(name):
            self._checksums[name] = self._checksum(receiver, origin)
        increment_version(tensor)
        for piece, start in pieces:
            copying.write(piece, tensor, start)

    def _checksum(self, receiver: Receiver, name: str) -> int:
        value = 0
        for piece, _ in receiver.pieces_of(self._named[name]):
            value = copying.checksum(piece, value)
        return value

    def _overlaps(self, name: str) -> bool:
        return self._slots.get(name, name) in self._overlapping

    def _slot(self, name: str) -> str:
        return self._slots.get(name, name)

    def _claim(self, name: str) -> bool:
        return self._fillers.setdefault(self._slots.get(name, name), name) == name

    def _unsent(self, sent: Sequence[str]) -> str | None:
        if not self._strict or len(self._fillers) == len(self._named) - len(self._slots):
            return None
        covered = self._fillers.keys() | map(self._slot, sent)
        missing = [repr(name) for name in self._named if self._slot(name) not in covered]
        return f"nothing is sent for {_some(missing)}" if missing else None


def _tensors_of(target: Module | Mapping[str, Tensor]) -> dict[str, Tensor]:
    if not isinstance(target, Module | Mapping):
        raise TypeError(
            "the target must be a module or a mapping of names to tensors, "
            f"not a {type(target).__name__}"
        )
    state = target.state_dict(keep_vars=True) if isinstance(target, Module) else target
    named = dict(source.named_tensors(state))
    for name, tensor in named.items():
        if not tensor.is_contiguous():
            tensors.check_writable(tensor, repr(name))
    if isinstance(target, Module):
        _refuse_copies(target, named)
    return named


def _refuse_copies(module: Module, state: Mapping[str, Tensor]) -> None:
    """A hook can make `state_dict()` give copies, and filling those would change nothing."""
    own = list(itertools.chain(module.parameters(), module.buffers()))
    objects = set(map(id, own))
    if others := {name: t for name, t in state.items() if id(t) not in objects and t.numel()}:
        memory = {tensor.untyped_storage().data_ptr() for tensor in own}
        for name, tensor in others.items():
            if tensor.untyped_storage().data_ptr() not in memory:
                raise ValueError(
                    f"{name!r} in the module's state_dict() is not its parameter or buffer, so it "
                    "cannot be filled in place; use load_state_dict(dict(recv_weights(comm)))"
                )


def _some(items: Sequence[str], separator: str = ", ") -> str:
    more = len(items) - _MOST_LISTED
    return separator.join(items[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
