"""The rounds of one transfer. In each, every rank says how it stands, so all go on or none does."""

from __future__ import annotations

import contextlib
import enum
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from stateless_pg._comm.communicator import PyNcclCommunicator
from stateless_pg._comm.link import NoLifeline
from stateless_pg._core import arguments
from stateless_pg._core.failure import Cause, aborted
from stateless_pg._core.text import clip, name_ranks, printable
from stateless_pg._weights.manifest import MAX_DESCRIPTION_BYTES
from stateless_pg._weights.transport import pipe_for
from stateless_pg.errors import StatelessError

MAGIC = b"SPGWGHTS"
FORMAT = 2

#: Every format keeps this size and the first two fields, so that any two can tell they differ.
_CARD = struct.Struct("<8s7Q")


class Say(enum.IntEnum):
    READY = 0
    OPEN = 1
    BATCH = 2
    END = 3
    REFUSE = 4
    FAIL = 5


class Card(NamedTuple):
    magic: bytes
    format: int
    round: int
    src: int
    say: int
    tensors: int
    text_bytes: int
    reserved: int = 0


class Message(NamedTuple):
    """What the sender said in a round."""

    say: int
    tensors: int
    text: bytes


class Session:
    def __init__(self, comm: PyNcclCommunicator, call: str, src: int | None) -> None:
        """`src` is None on the sender."""
        if not isinstance(comm, PyNcclCommunicator):
            raise TypeError(f"comm must be a PyNcclCommunicator, not a {type(comm).__name__}")
        self.src = comm.rank if src is None else arguments.rank(src, comm.world_size, "src")
        if src is not None and self.src == comm.rank:
            raise ValueError(f"rank {comm.rank} cannot receive from itself; src must be the sender")
        comm._calls.refuse_in_group(call)
        if comm._calls.suspended:
            raise ValueError(f"{call} cannot run on a suspended communicator; resume() it first")
        if comm._backend.closed:  # before any call to CUDA, as this may be a forked child
            raise comm._backend.closed.error(call, comm._backend.link.label)
        self.comm = comm
        self.call = call
        self.pipe = pipe_for(comm, self.src)
        #: Whether the peers expect nothing more of this rank.
        self.over = False
        self._backend = comm._backend
        self._rounds = 0
        #: Whether the ranks' next call is a round, rather than the rest of one or some data.
        self.between = True
        #: The most tensors that a receiver said it needs, in the last round.
        self.wanted = 0

    def check(self) -> None:
        """Raise if the group is known to be broken."""
        with self.moving():
            self.comm.synchronize()

    def open(self, text: bytes | None) -> Message:
        """The first round. Receivers, which have no `text`, wait for it as long as it takes."""
        if text is not None:
            self._backend.lead()
            return self.round(Say.OPEN, 0, text)
        with self._doing(), self._backend.following(self.src):
            cards = self._show(Say.READY, 0, 0)
        return self._conclude(cards, b"")

    def round(self, say: Say = Say.READY, tensors: int = 0, text: bytes = b"") -> Message:
        """Raises on every rank if any refuses or fails."""
        return self._conclude(self._show(say, tensors, len(text)), text)

    def refuse(self, why: str) -> NoReturn:
        """In the next round. The ranks stay in step, so the communicator stays usable."""
        self.round(Say.REFUSE, 0, clip(why).encode())
        raise AssertionError("a refusal ends its round")

    def withdraw(self, why: str) -> None:
        """For a sender that has an error of its own to raise. Idle receivers go on waiting."""
        if self._rounds:
            with contextlib.suppress(StatelessError):
                self.refuse(why)
        self.close()

    def corrupt(self, why: str, rank: int) -> NoReturn:
        self._break(Cause("corrupt", f"the stream from rank {rank} is malformed: {why}", [rank]))

    def give_up(self, reason: str, error: BaseException | None = None) -> StatelessError:
        """End the peers' waits, by breaking the communicator. Returns the error that they get."""
        cause = aborted(self.comm.rank, reason)
        try:
            # With no lifeline only a round can carry the reason. Ctrl-C cannot wait for one.
            backend = self._backend
            if (
                isinstance(backend.line, NoLifeline)
                and isinstance(error, Exception | None)
                and self._rounds
                and self.between
                and not (self.over or backend.lock.locked())
            ):
                with contextlib.suppress(StatelessError):
                    self.round(Say.FAIL, 0, clip(reason).encode())
        finally:
            if not self.over:
                self.comm.abort(reason)
            self.close()
        return cause.error(self.call, self._backend.link.label)

    def close(self) -> None:
        self.over = True
        self.pipe.release()

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """Around the communicator's calls. Their errors get the name of the user's call."""
        self.between = False
        try:
            with self._doing():
                yield
        except StatelessError as error:
            _, where, rest = str(error).partition(f" on {self._backend.link.label} failed: ")
            if where:
                error.args = (self.call + where + rest,)
            raise
        self.between = True

    @contextlib.contextmanager
    def _doing(self) -> Iterator[None]:
        """So that `status` shows the user's call, and not the collective inside it."""
        self._backend.doing = self.call
        try:
            yield
        finally:
            self._backend.doing = None

    def _show(self, say: Say, tensors: int, text_bytes: int) -> list[Card]:
        comm = self.comm
        own = _CARD.pack(*Card(MAGIC, FORMAT, self._rounds, self.src, say, tensors, text_bytes))
        self._rounds += 1
        with self.moving(), self.pipe.control():
            cards = self._blank(_CARD.size * comm.world_size)
            comm.all_gather(cards, self._on_device(own))
            self.pipe.settle()
            return [Card(*fields) for fields in _CARD.iter_unpack(_on_host(cards))]

    def _conclude(self, cards: Sequence[Card], text: bytes) -> Message:
        """Every rank has the same cards, and so comes to the same conclusion."""
        self._compare(cards)
        if failed := [rank for rank, card in enumerate(cards) if card.say == Say.FAIL]:
            self._break(aborted(failed[0], self._hear_reason(cards, failed[0], text)))
        if ranks := [rank for rank, card in enumerate(cards) if card.say == Say.REFUSE]:
            why = self._hear_reason(cards, ranks[0], text)
            whose = f"On rank {ranks[0]}, " if len(ranks) > 1 else "There, "
            self._disagree(f"{name_ranks(ranks)} refused the weights. {whose}{why}", ranks)
        self.wanted = max((card.tensors for card in cards if card.say == Say.READY), default=0)
        card = cards[self.src]
        return Message(card.say, card.tensors, self._hear(card, self.src, text))

    def _compare(self, cards: Sequence[Card]) -> None:
        for rank, card in enumerate(cards):
            if card.magic != MAGIC or card.text_bytes > MAX_DESCRIPTION_BYTES:
                self.corrupt("it is no transfer of weights; the ranks' calls must agree", rank)
        for rank, card in enumerate(cards):
            if card.format != cards[0].format:
                text = f"rank 0 speaks format {cards[0].format} and rank {rank} {card.format}"
                self._disagree(f"{text}; install one version of stateless-pg on both", [0, rank])
        if len({card.round for card in cards}) > 1:
            ranks = [rank for rank, card in enumerate(cards) if not card.round]
            text = f"{name_ranks(ranks)} began another transfer without finishing this one"
            self._break(Cause("mismatch", text, ranks))
        for rank, card in enumerate(cards):
            if card.src != cards[0].src:
                text = f"{_role(0, cards[0])} but {_role(rank, card)}; one rank sends to all others"
                self._disagree(text, [0, rank])

    def _hear(self, card: Card, speaker: int, own: bytes) -> bytes:
        if not card.text_bytes:
            return b""
        speaking = speaker == self.comm.rank
        with self.moving(), self.pipe.control():
            text = self._on_device(own) if speaking else self._blank(card.text_bytes)
            self.comm.broadcast(text, speaker)
            self.pipe.settle()
            return own if speaking else _on_host(text)

    def _hear_reason(self, cards: Sequence[Card], speaker: int, own: bytes) -> str:
        return printable(clip(self._hear(cards[speaker], speaker, own).decode(errors="replace")))

    def _disagree(self, text: str, ranks: list[int]) -> NoReturn:
        self.close()
        raise Cause("mismatch", text, ranks).error(self.call, self._backend.link.label)

    def _break(self, cause: Cause) -> NoReturn:
        self._backend.line.fail(cause, 0)  # first, so that it is what later calls raise
        self.comm.abort(cause.text)
        self.close()
        raise cause.error(self.call, self._backend.link.label)

    def _blank(self, nbytes: int) -> Tensor:
        return torch.zeros(nbytes, dtype=torch.uint8, device=self.comm.device)

    def _on_device(self, raw: bytes) -> Tensor:
        return torch.frombuffer(bytearray(raw), dtype=torch.uint8).to(self.comm.device)


def _on_host(flat: Tensor) -> bytes:
    return flat.cpu().numpy().tobytes()


def _role(rank: int, card: Card) -> str:
    return f"rank {rank} sends" if card.src == rank else f"rank {rank} receives from {card.src}"
