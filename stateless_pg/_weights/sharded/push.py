"""The steps of a push by plan, which senders and receivers take together.

After the opening round, the ranks introduce themselves. Then come *instalments*: one if every
source is listed, and else one for each bucket that is drawn. For each, the senders' layouts make a
catalogue, the receivers' layouts a plan, and the names move in batches, with a round before each.
"""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar

from torch import Tensor

from stateless_pg._comm import PyNcclCommunicator
from stateless_pg._core.text import name_ranks
from stateless_pg._weights.manifest import ALIGNMENT, SIZES, Malformed, pack, unpack
from stateless_pg._weights.progress import Progress, outcome
from stateless_pg._weights.rounds import Rounds
from stateless_pg._weights.sharded import layouts
from stateless_pg._weights.sharded.catalogue import Catalogue, Conflict
from stateless_pg._weights.sharded.layouts import Blobs
from stateless_pg._weights.sharded.lending import Lender, Loans
from stateless_pg._weights.sharded.mover import Mover, Piece
from stateless_pg._weights.sharded.plan import Plan
from stateless_pg._weights.summary import Version

_T = TypeVar("_T")
_DIGEST_BYTES = 16

#: This rank's parts of the name at an index, and what must be told of writes to them, if anything.
Parts = Callable[[int], tuple[Sequence[Tensor], Callable[[Tensor, int, int], None] | None]]


@dataclass
class Past:
    """What a communicator keeps between pushes."""

    #: The catalogues and plans of its last push, by the digests of the layouts that they are of.
    derived: dict[Hashable, Any] = field(default_factory=dict)
    #: How many calls of `send_weights` have raised since, before they met their peers.
    refused: int = 0


_pasts: weakref.WeakKeyDictionary[PyNcclCommunicator, Past] = weakref.WeakKeyDictionary()


def past_of(comm: PyNcclCommunicator) -> Past:
    return _pasts.setdefault(comm, Past())


class Introduction(NamedTuple):
    version: Version = None
    bucket_bytes: int = 0
    lazy: bool = False
    refused: int = 0
    #: For a receiver that makes each tensor as it comes.
    streams: bool = False


class Push:
    def __init__(
        self, rounds: Rounds, own: Introduction, lender: Lender | None, progress: bool
    ) -> None:
        comm = rounds.comm
        self.rounds = rounds
        self._receivers = [rank for rank in range(comm.world_size) if rank not in rounds.senders]
        past = past_of(comm)
        self._known = past.derived
        self._derived: dict[Hashable, Any] = {}
        self._loans = Loans(lender)
        rounds.on_close.append(self._loans.release)
        said: list[Any] = rounds.share(pack([*own, lender and lender.place()]))
        with self.parsing():
            said = [unpack(each) for each in said]
            everyone = [Introduction(*each[:-1]) for each in said]
        senders = {rank: everyone[rank] for rank in rounds.senders}
        self._compare(senders)
        past.derived = self._derived
        self.version = senders[rounds.src].version
        #: Whether the first instalment is all.
        self.listed = not any(each.lazy for each in senders.values())
        self.bucket_bytes = min(each.bucket_bytes for each in senders.values())
        fewer, more = sorted((len(senders), len(self._receivers)))
        streams = any(each.streams for each in everyone)
        self._batch_bytes = self.bucket_bytes * (1 if streams else fewer)
        slot_bytes = max(ALIGNMENT, self.bucket_bytes // more & -ALIGNMENT)
        self._loans.arrange(rounds, [each[-1] for each in said], slot_bytes)
        direct_bytes = SIZES[comm.backend][1]
        self._mover = Mover(comm, comm.rank in senders, slot_bytes, direct_bytes, self._loans)
        rounds.on_close.append(self._mover.release)
        self.tracker = Progress(self.version, None, rounds.call, progress)
        rounds.on_close.append(self.tracker.close)
        self._key: Hashable = None
        #: For a name and a box, the first rank that gave a sample of it, and the sample.
        self.samples: dict[tuple[str, str], tuple[int, int]] = {}

    def catalogue(self, held: Blobs = ()) -> Catalogue | None:
        """Of the next instalment. None if no sender has any more."""
        digests = self._digests(held)
        if not any(digests):
            return None
        self._key = digests
        return self._derive(digests, held, digests, self._list)

    def plan(self, catalogue: Catalogue, wanted: Blobs = ()) -> Plan:
        def make(by_rank: dict[int, Blobs]) -> Plan:
            wants = layouts.decode(by_rank, len(catalogue.turns))
            return Plan(catalogue, wants, self.rounds.comm.rank, self._loans.pairs)

        digests = self._digests(wanted)
        return self._derive((self._key, digests, self._loans.pairs), wanted, digests, make)

    def batches(self, plan: Plan) -> Iterator[range]:
        """As many names as keep the ranks' buckets busy, or else one."""
        start = used = 0
        for index, meta in enumerate(metas := plan.catalogue.manifest.metas):
            if used and used + meta.nbytes > self._batch_bytes:
                yield range(start, index)
                start, used = index, 0
            used += meta.nbytes
        if metas:
            yield range(start, len(metas))

    def move(self, plan: Plan, indices: range, parts_of: Parts) -> None:
        self.rounds.round()
        by_peer: defaultdict[int, list[Piece]] = defaultdict(list)
        for index in indices:
            parts, written = parts_of(index)
            for peer, (_, part, cut, dtype) in plan.moves(index):
                view = parts[part] if cut is None else parts[part].detach()[cut]
                by_peer[peer].append(Piece(view, dtype, view.numel() * dtype.itemsize, written))
        with self.rounds.moving():
            self._mover.move(by_peer, self.tracker.moved)
        self.tracker.tensors += len(indices)

    def finish(self) -> None:
        """Say that this rank is done, and hear that every other is."""
        if self.rounds.comm.rank in self._receivers:
            self._loans.release()  # before the senders free what they have lent
        self.rounds.round()
        self.rounds.close()

    def refuse(self, problem: str, written: bool = True) -> NoReturn:
        self.rounds.refuse(f"{problem}. {outcome(self.tracker.tensors if written else 0)}")

    def disagree(self, problem: str, ranks: Sequence[int]) -> NoReturn:
        """For what every rank finds alike."""
        self.rounds.disagree(f"{problem}. {outcome(self.tracker.tensors)}", list(ranks))

    @contextlib.contextmanager
    def parsing(self) -> Iterator[None]:
        try:
            yield
        except Malformed as error:
            problem = str(error)
        else:
            return
        self.rounds.corrupt(problem, self.rounds.src)

    def _compare(self, senders: dict[int, Introduction]) -> None:
        first, usual = next(iter(senders.items()))
        for rank, each in senders.items():
            if each.version != usual.version:
                text = f"rank {first} sends version {usual.version!r}, but rank {rank} sends "
                self.rounds.disagree(f"{text}{each.version!r}. {outcome(0)}", [first, rank])
        fewest = min(each.refused for each in senders.values())
        if ahead := [rank for rank, each in senders.items() if each.refused > fewest]:
            self.rounds.disagree(
                f"an earlier send_weights raised on {name_ranks(ahead)} but not on every sender, "
                f"so theirs may be the weights of different steps; push again. {outcome(0)}",
                ahead,
            )

    def _list(self, by_rank: dict[int, Blobs]) -> Catalogue:
        try:
            return Catalogue(layouts.decode(by_rank))
        except Conflict as conflict:
            problem, ranks = str(conflict), conflict.ranks
        self.disagree(problem, ranks)

    def _digests(self, own: Blobs) -> tuple[bytes, ...]:
        return tuple(self.rounds.share(b"".join(map(_digest, own))))

    def _derive(
        self,
        key: Hashable,
        own: Blobs,
        digests: Sequence[bytes],
        make: Callable[[dict[int, Blobs]], _T],
    ) -> _T:
        """What follows from the ranks' layouts. They travel only if some rank does not know it."""
        known: _T | None = self._known.get(key)
        self.rounds.round(tensors=known is None)
        if self.rounds.wanted:
            by_rank = self._fetch(own, digests)
            with self.parsing():
                known = known or make(by_rank)
        assert known
        self._derived[key] = known
        return known

    def _fetch(self, own: Blobs, digests: Sequence[bytes]) -> dict[int, Blobs]:
        """Each blob comes from the lowest rank that has it."""
        names = {
            rank: [each[at : at + _DIGEST_BYTES] for at in range(0, len(each), _DIGEST_BYTES)]
            for rank, each in enumerate(digests)
            if each
        }
        rank = self.rounds.comm.rank
        earlier = {name for other, each in names.items() if other < rank for name in each}
        mine = {n: b for n, b in zip(names.get(rank, ()), own, strict=True) if n not in earlier}
        blobs: dict[bytes, bytes] = {}
        shared = self.rounds.share(pack([*mine.items()]))
        with self.parsing():
            for each in shared:
                blobs.update(unpack(each))  # type: ignore[call-overload]
        return {rank: tuple(blobs[name] for name in each) for rank, each in names.items()}


def _digest(blob: bytes) -> bytes:
    return hashlib.blake2b(blob, digest_size=_DIGEST_BYTES).digest()
