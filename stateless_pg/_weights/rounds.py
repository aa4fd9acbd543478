"""The rounds of one transfer. In each, every rank says how it stands, so all go on or none does.

A round is an all-gather of `RoundHeader`s and then a broadcast of the text, if there is any: a
failing or refusing rank's reason, or else the sender's. The sender says OPEN with the `Header`,
BATCH before each batch's data, and END. A round for the receivers' verdict follows OPEN, END and
each BATCH that brings its own manifest.

That is a broadcast. If the first round shows that one would not do, sharded/push.py takes over.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import struct
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from stateless_pg._comm import PyNcclCommunicator, internals_of
from stateless_pg._core import arguments
from stateless_pg._core.deadline import Deadline, Timeout, to_seconds
from stateless_pg._core.failure import Cause, aborted
from stateless_pg._core.text import clip, name_ranks, printable
from stateless_pg._weights.manifest import MAX_DESCRIPTION_BYTES
from stateless_pg._weights.transport import transport_for
from stateless_pg.errors import StatelessError

MAGIC = b"SPGWGHTS"
FORMAT = 2

#: Every format keeps this size and the first two fields, so that any two can tell they differ.
_ROUND_HEADER = struct.Struct("<8s7Q")


class Status(enum.IntEnum):
    READY = 0
    OPEN = 1
    BATCH = 2
    END = 3
    REFUSE = 4
    FAIL = 5


class Role(enum.IntFlag):
    """What a rank says of itself in the first round."""

    #: It has shards, or it casts.
    NEEDS_PLAN = 1
    #: Its tensors are on a GPU, though the communicator is on shared memory.
    CAN_LEND = 2


class RoundHeader(NamedTuple):
    magic: bytes
    format: int
    round: int
    src: int
    status: int
    #: In the first round, how many names it lists, if it does.
    tensors: int
    text_bytes: int
    #: In the first round its `Role`, and above 32 bits, a checksum of a target's names.
    role: int = 0


class Message(NamedTuple):
    """What the sender said in a round."""

    status: int
    tensors: int
    text: bytes


class Rounds:
    def __init__(self, comm: PyNcclCommunicator, call: str, src: int | None) -> None:
        """`src` is None on the sender."""
        self._internals = internals_of(comm)
        self.src = comm.rank if src is None else arguments.rank(src, comm.world_size, "src")
        if src is not None and self.src == comm.rank:
            raise ValueError(f"rank {comm.rank} cannot receive from itself; src must be the sender")
        self._internals.ensure_ready(call)
        self.comm = comm
        self.call = call
        self.transport = transport_for(comm, self.src)
        #: Whether the peers expect nothing more of this rank.
        self.over = False
        self._monitor = self._internals.monitor
        self._rounds = 0
        #: Whether the ranks' next call is a round, rather than the rest of one or some data.
        self.between = True
        #: The most tensors that a receiver said it needs, in the last round.
        self.wanted = 0
        #: These three are known after the first round. `src` is then the lowest sender.
        self.senders = [self.src]
        self.planned = False
        #: Whether some receiver takes every name, whatever it is.
        self.streamed = False
        self.on_close: list[Callable[[], object]] = []

    @property
    def begun(self) -> bool:
        return bool(self._rounds)

    def check(self) -> None:
        """Raise if the group is known to be broken."""
        with self.moving():
            self.comm.synchronize()

    def await_push(self, timeout: Timeout | None) -> None:
        """Before a receiver's `open`. Nothing has begun if this times out."""
        if timeout is None:
            return
        deadline = Deadline(to_seconds(timeout))
        if not self._monitor.has_coordinator:
            raise ValueError(
                "timeout needs a communicator that has a server to announce a push; make it from "
                "a StatelessProcessGroup"
            )
        if not self._internals.root_comes(deadline):
            text = f"no push began within {deadline.seconds:g} s; the communicator is still usable"
            raise Cause("timeout", text, [self.src]).error(self.call, self._monitor.label)

    def open(self, text: bytes | None, role: int = 0, names: Collection[str] = ()) -> Message:
        """The first round. Receivers, which have no `text`, wait for it as long as it takes.

        If it leaves the transfer `planned`, the text is not heard.
        """
        if text is not None:
            self._internals.announce_root()
            headers = self._show(Status.OPEN, len(names), len(text), role)
        else:
            role |= zlib.crc32("\0".join(names).encode(errors="surrogatepass")) << 32
            with self._internals.doing(self.call), self._internals.awaiting_root(self.src):
                headers = self._show(Status.READY, len(names), 0, role)
        self._compare(headers)
        self._assign(headers)
        return (
            Message(Status.OPEN, 0, b"") if self.planned else self._conclude(headers, text or b"")
        )

    def share(self, text: bytes) -> list[bytes]:
        """A round in which every rank has something to say."""
        headers = self._show(Status.READY, 0, len(text))
        self._judge(headers, b"")
        if not any(sizes := [header.text_bytes for header in headers]):
            return [b""] * len(sizes)
        with self.moving(), self.transport.control():
            everything = self._blank(sum(sizes))
            self.comm.all_gatherv(
                everything, self._on_device(text) if text else self._blank(0), sizes
            )
            self.transport.synchronize()
            raw, ends = _on_host(everything), itertools.accumulate(sizes)
        return [raw[end - size : end] for size, end in zip(sizes, ends, strict=True)]

    def round(self, status: Status = Status.READY, tensors: int = 0, text: bytes = b"") -> Message:
        """Raises on every rank if any refuses or fails."""
        return self._conclude(self._show(status, tensors, len(text)), text)

    def refuse(self, why: str) -> NoReturn:
        """In the next round. The ranks stay in step, so the communicator stays usable."""
        self.round(Status.REFUSE, 0, clip(why).encode())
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
            if (
                not self._monitor.has_coordinator
                and isinstance(error, Exception | None)
                and self._rounds
                and self.between
                and not (self.over or self._internals.is_in_a_call())
            ):
                with contextlib.suppress(StatelessError):
                    self.round(Status.FAIL, 0, clip(reason).encode())
        finally:
            if not self.over:
                self.comm.abort(reason)
            self.close()
        return cause.error(self.call, self._monitor.label)

    def close(self) -> None:
        self.over = True
        self.transport.release()
        while self.on_close:
            self.on_close.pop()()

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """Around the communicator's calls. Their errors get the name of the user's call."""
        self.between = False
        try:
            with self._internals.doing(self.call):
                yield
        except StatelessError as error:
            _, where, rest = str(error).partition(f" on {self._monitor.label} failed: ")
            if where:
                error.args = (self.call + where + rest,)
            raise
        self.between = True

    def _show(
        self, status: Status, tensors: int, text_bytes: int, role: int = 0
    ) -> list[RoundHeader]:
        comm = self.comm
        own = _ROUND_HEADER.pack(
            *RoundHeader(MAGIC, FORMAT, self._rounds, self.src, status, tensors, text_bytes, role)
        )
        self._rounds += 1
        with self.moving(), self.transport.control():
            headers = self._blank(_ROUND_HEADER.size * comm.world_size)
            comm.all_gather(headers, self._on_device(own))
            self.transport.synchronize()
            return [RoundHeader(*fields) for fields in _ROUND_HEADER.iter_unpack(_on_host(headers))]

    def _conclude(self, headers: Sequence[RoundHeader], text: bytes) -> Message:
        self._judge(headers, text)
        header = headers[self.src]
        return Message(header.status, header.tensors, self._hear(header, self.src, text))

    def _judge(self, headers: Sequence[RoundHeader], text: bytes) -> None:
        """Every rank has the same headers, and so comes to the same conclusion."""
        self._compare(headers)
        if failed := [rank for rank, header in enumerate(headers) if header.status == Status.FAIL]:
            self._break(aborted(failed[0], self._hear_reason(headers, failed[0], text)))
        if ranks := [rank for rank, header in enumerate(headers) if header.status == Status.REFUSE]:
            why = self._hear_reason(headers, ranks[0], text)
            whose = f"On rank {ranks[0]}, " if len(ranks) > 1 else "There, "
            self.disagree(f"{name_ranks(ranks)} refused the weights. {whose}{why}", ranks)
        self.wanted = max(
            (header.tensors for header in headers if header.status == Status.READY), default=0
        )

    def _compare(self, headers: Sequence[RoundHeader]) -> None:
        for rank, header in enumerate(headers):
            if header.magic != MAGIC or header.text_bytes > MAX_DESCRIPTION_BYTES:
                self.corrupt("it is no transfer of weights; the ranks' calls must agree", rank)
        for rank, header in enumerate(headers):
            if header.format != headers[0].format:
                text = f"rank 0 speaks format {headers[0].format} and rank {rank} {header.format}"
                self.disagree(f"{text}; install one version of stateless-pg on both", [0, rank])
        if len({header.round for header in headers}) > 1:
            ranks = [rank for rank, header in enumerate(headers) if not header.round]
            text = f"{name_ranks(ranks)} began another transfer without finishing this one"
            self._break(Cause("mismatch", text, ranks))

    def _assign(self, headers: Sequence[RoundHeader]) -> None:
        """Find who sends, and whether every receiver takes all that one sender has, as it is."""
        self.senders = senders = [rank for rank, each in enumerate(headers) if each.src == rank]
        for rank, header in enumerate(headers):
            if header.src >= len(headers):
                self.corrupt("it names a sender that does not exist", rank)
            if headers[header.src].src != header.src:
                text = f"{_role(rank, header)} but {_role(header.src, headers[header.src])}"
                self.disagree(f"{text}; src must be a sender", sorted({rank, header.src}))
        if len(senders) == len(headers) > 1:
            self.disagree("every rank sends, and none receives", senders)
        self.src, sender = senders[0], headers[senders[0]]
        receivers = [each for rank, each in enumerate(headers) if each.src != rank]
        targets = [each for each in receivers if each.tensors]
        self.streamed = len(targets) < len(receivers)
        self.planned = (
            len(senders) > 1
            or any(each.role & Role.NEEDS_PLAN for each in headers)
            or any(each.role & sender.role & Role.CAN_LEND for each in receivers)
            or (len(receivers) > 1 and any(each.tensors < sender.tensors for each in targets))
            or (not sender.tensors and len({each.role >> 32 for each in targets}) > 1)
        )

    def _hear(self, header: RoundHeader, speaker: int, own: bytes) -> bytes:
        if not header.text_bytes:
            return b""
        speaking = speaker == self.comm.rank
        with self.moving(), self.transport.control():
            text = self._on_device(own) if speaking else self._blank(header.text_bytes)
            self.comm.broadcast(text, speaker)
            self.transport.synchronize()
            return own if speaking else _on_host(text)

    def _hear_reason(self, headers: Sequence[RoundHeader], speaker: int, own: bytes) -> str:
        return printable(clip(self._hear(headers[speaker], speaker, own).decode(errors="replace")))

    def disagree(self, text: str, ranks: list[int]) -> NoReturn:
        self.close()
        raise Cause("mismatch", text, ranks).error(self.call, self._monitor.label)

    def _break(self, cause: Cause) -> NoReturn:
        self._monitor.fail(cause, 0)  # first, so that it is what later calls raise
        self.comm.abort(cause.text)
        self.close()
        raise cause.error(self.call, self._monitor.label)

    def _blank(self, nbytes: int) -> Tensor:
        return torch.zeros(nbytes, dtype=torch.uint8, device=self.comm.device)

    def _on_device(self, raw: bytes) -> Tensor:
        return torch.frombuffer(bytearray(raw), dtype=torch.uint8).to(self.comm.device)


def _on_host(flat: Tensor) -> bytes:
    return flat.cpu().numpy().tobytes()


def _role(rank: int, header: RoundHeader) -> str:
    return f"rank {rank} sends" if header.src == rank else f"rank {rank} receives from {header.src}"
