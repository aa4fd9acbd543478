"""`recv_weights_into`."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import Module

from stateless_pg._comm import PyNcclCommunicator
from stateless_pg._core.deadline import Timeout
from stateless_pg._core.text import describe_exception
from stateless_pg._weights import aliases, copying, inventory, matching, memory
from stateless_pg._weights.manifest import Manifest, meta_of
from stateless_pg._weights.receiver import Receiver
from stateless_pg._weights.rounds import Role, Rounds
from stateless_pg._weights.sharded import lending
from stateless_pg._weights.sharded.filling import ShardTarget
from stateless_pg._weights.sharded.push import Introduction, Push
from stateless_pg._weights.source import Given
from stateless_pg._weights.summary import Summary, some

_TIED_APART = "{!r} is tied to another tensor, but their values as sent differ"


def recv_weights_into(
    comm: PyNcclCommunicator,
    module_or_state_dict: Module | Mapping[str, Given],
    src: int = 0,
    *,
    strict: bool = True,
    cast: bool = False,
    timeout: Timeout | None = None,
    progress: bool = False,
) -> Summary:
    """Wait for `src`, and any other senders, and write what they send in place.

    The target's values may be tensors, `DTensor`s or `Slice`s. Full shapes must be the senders',
    and so must dtypes, unless `cast`. If `strict`, all of the target must be sent, and some
    receiver must take each name. Otherwise at least one must fit. If no push begins within
    `timeout`, it raises `GroupTimeoutError` and breaks nothing.
    """
    rounds = Rounds(comm, "recv_weights_into", src)
    found = inventory.of(module_or_state_dict)
    lender = lending.lender_for(found.memory()) if comm.backend == "shm" else None
    role = Role.NEEDS_PLAN * bool(cast or found.shards) | Role.CAN_LEND * bool(lender)
    rounds.await_push(timeout)
    target: _Target | ShardTarget | None = None
    try:
        message = rounds.open(None, role, found.required or [""])
        if rounds.planned:
            target = ShardTarget(found, strict, cast)
            return target.receive(Push(rounds, Introduction(), lender, progress))
        target = _Target(found, strict, rounds.streamed, comm.device)
        receiver = Receiver(rounds, message, target.judge, progress, target.wanted())
        rounds.on_close.append(receiver.tracker.close)
        while (indices := receiver.next_batch()) is not None:
            target.fill(receiver, indices)
        target.finish(receiver)
        return receiver.commit(target.dropped, target.left_alone())
    except BaseException as error:
        current = target.current if target else None
        place = "" if current is None else f" in the batch that starts at {current!r}"
        rounds.give_up(f"recv_weights_into failed{place}: {describe_exception(error)}", error)
        raise


class _Target:
    """A name's data goes to a *slot*: the first name under which the target has that tensor."""

    def __init__(
        self, found: inventory.Inventory, strict: bool, streamed: bool, device: torch.device
    ) -> None:
        """If `streamed`, another receiver takes the names that this has no place for."""
        self._streamed = streamed
        self.current: str | None = None
        self.dropped: list[str] = []
        self._inventory = found
        self._matcher = matching.Matcher(found)
        self._named = named = found.tensors
        self._strict = strict
        self._device = device
        #: The target's names that something is sent for.
        self._sent: set[str] = set()
        self._encoded: set[str] = set()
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
        # By index in the current manifest: where data is written, and what it must equal because
        # its slot is filled under another name.
        self._takers: dict[int, str] = {}
        self._rooms: dict[int, Tensor] = {}
        self._expected: dict[int, Tensor] = {}
        #: Names that the sender has tied and the target has not, each with the one that gets data.
        self._copies: list[tuple[str, str]] = []

    def judge(self, manifest: Manifest, whole: bool) -> str | None:
        """Plan where the manifest's data goes, and say what does not fit."""
        if (names := self._matcher.match(manifest, self._strict)) is None:
            return matching.AMBIGUOUS
        self._sent.update(name for name in names if name is not None)
        unknown, unlike = [], []
        takers: dict[int, str] = {}
        setters = self._inventory.setters
        for index, (name, meta) in enumerate(zip(names, manifest.metas, strict=True)):
            if name in setters:
                self._named[name] = memory.empty(meta, setters[name][1] or self._device)
                if meta.encoded:
                    self._encoded.add(name)
            if name is None:
                unknown.append(manifest.names[index])
            elif (tensor := self._named.get(name)) is None:
                unlike.append(self._inventory.unwritable[name])
            elif (own := meta_of(tensor.dtype, tensor.shape)) != meta and name not in setters:
                unlike.append(f"{name!r} is {own} but is sent as {meta}")
            else:
                taker = takers.setdefault(manifest.ties.get(index, index), name)
                if taker != name and self._slot(taker) != self._slot(name):
                    self._copies.append((name, taker))
        self._takers, self._rooms, self._expected = takers, {}, {}
        for index, name in sorted(takers.items()):
            (self._rooms if self._claim(name) else self._expected)[index] = self._named[name]
        for name, _ in self._copies:
            self._claim(name)
        self.dropped += unknown
        problems = [some(unlike, "; ")] if unlike else []
        if unknown and self._strict and not self._streamed:
            problems.append(f"{matching.UNKNOWN_NAMES} {some([repr(name) for name in unknown])}")
        if whole:
            problems += self._shortfall()
        elif problems and (hint := matching.near_miss(unknown, self._unsent())):
            problems.append(hint)
        return "; ".join(problems) or None

    def wanted(self) -> int:
        return len(set(map(self._slot, self._inventory.required))) if self._strict else 0

    def left_alone(self) -> list[str]:
        return self._unsent() + [name for name in self._inventory.skipped if name not in self._sent]

    def fill(self, receiver: Receiver, indices: range) -> None:
        names = receiver.manifest.names
        self.current = names[indices[0]]
        written = [index for index in indices if index in self._rooms]
        # So that a backward pass through the old values raises, as after any write in place.
        increment_version([self._rooms[index] for index in written])
        checksums = {i: 0 for i in written if self._overlaps(self._takers[i])}
        if differing := receiver.fill(indices, self._rooms, self._expected, checksums):
            receiver.refuse(_TIED_APART.format(names[differing[0]]))
        self._checksums |= {self._takers[index]: value for index, value in checksums.items()}

    def finish(self, receiver: Receiver) -> None:
        if receiver.header.manifest is None and (problems := self._shortfall()):
            receiver.refuse("; ".join(problems), written=bool(self._sent))
        for name, origin in self._copies:
            self._copy(receiver, name, origin)
        for name, wanted in self._checksums.items():
            if self._checksum(receiver, name) != wanted:
                receiver.refuse(matching.OVERWRITTEN.format(name))
        states = self._named | {n: receiver.decode(n, self._named[n]) for n in self._encoded}
        for name, (setter, _) in self._inventory.setters.items():
            if name in self._sent:
                setter(states[name])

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

    def _unsent(self) -> list[str]:
        return matching.unsent(self._inventory, self._sent, self._slots)

    def _shortfall(self) -> list[str]:
        return matching.shortfall(self._unsent(), self.dropped, bool(self._sent), self._strict)
