"""`recv_weights`."""

from __future__ import annotations

from collections import deque
from typing import NoReturn

import torch
from torch import Tensor

from stateless_pg._comm import Device, PyNcclCommunicator, parse_device
from stateless_pg._core.deadline import Timeout
from stateless_pg._core.failure import abort_reason
from stateless_pg._core.text import describe_exception
from stateless_pg._weights import memory
from stateless_pg._weights.receiver import Receiver
from stateless_pg._weights.rounds import Role, Rounds
from stateless_pg._weights.sharded import lending
from stateless_pg._weights.sharded.push import Introduction, Push
from stateless_pg._weights.sharded.receiving import WholeReceiver
from stateless_pg._weights.summary import Summary, Version


def recv_weights(
    comm: PyNcclCommunicator,
    src: int = 0,
    *,
    device: Device | None = None,
    timeout: Timeout | None = None,
    progress: bool = False,
) -> WeightStream:
    """Wait for `src`, and any other senders, and return an iterator over their whole tensors.

    Use it as `with recv_weights(comm) as weights:`, so that the senders hear of any exception.
    The tensors are made on `device`, which is the communicator's by default.
    If no push begins within `timeout`, it raises `GroupTimeoutError` and breaks nothing.
    """
    rounds = Rounds(comm, "recv_weights", src)
    place = comm.device if device is None else parse_device(device)
    probe = torch.empty(0, device=place)
    lender = lending.lender_for([probe]) if comm.backend == "shm" else None
    rounds.await_push(timeout)
    try:
        message = rounds.open(None, Role.CAN_LEND * bool(lender))
        if rounds.planned:
            push = Push(rounds, Introduction(streams=True), lender, progress)
            return WeightStream(rounds, WholeReceiver(push, place), place)
        receiver = Receiver(rounds, message, lambda got, _: memory.too_large(got, place), progress)
        return WeightStream(rounds, receiver, place)
    except BaseException as error:
        rounds.give_up(f"recv_weights failed: {describe_exception(error)}", error)
        raise


class WeightStream:
    """The `(name, tensor)` pairs of one transfer, in the order sent. `recv_weights` makes it.

    Each tensor has memory of its own. Tied names give one tensor.
    Extra state that is no tensor comes as the object that it was.
    The sender is told of success at the end of the `with` block, or without one, of the iteration.
    """

    def __init__(
        self, rounds: Rounds, receiver: Receiver | WholeReceiver, device: torch.device
    ) -> None:
        self._device = device
        self._rounds = rounds
        self._receiver = receiver
        self._ready: deque[tuple[str, Tensor]] = deque()
        #: For each tensor that comes again under other names, the index of the last of them.
        self._last_tie = {first: index for index, first in sorted(receiver.manifest.ties.items())}
        self._tied: dict[int, Tensor] = {}
        self._name: str | None = None
        self._in_block = False
        self._ended = False
        self._error: BaseException | None = None
        self._summary: Summary | None = None

    @property
    def version(self) -> Version:
        """The sender's label for these weights."""
        return self._receiver.version

    @property
    def summary(self) -> Summary | None:
        """None unless the transfer has finished, on every rank."""
        return self._summary

    def __iter__(self) -> WeightStream:
        return self

    def __next__(self) -> tuple[str, Tensor]:
        if not self._ready:
            self._advance(commit=not self._in_block)
            if not self._ready:
                raise StopIteration
        self._rounds.transport.follow_stream()
        pair = self._ready.popleft()
        self._name = pair[0]
        return pair

    def __enter__(self) -> WeightStream:
        self._in_block = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._in_block = False
        if error is not None:
            how = "failed" if abort_reason(error) else "stopped early"
            self._give_up(f"{how} {self._place()}: {describe_exception(error)}", error)
            return
        if not self._ready:  # the caller may have taken the last tensor without asking for more
            self._advance(commit=True)
        if self._ready:
            raise self._give_up(f"stopped early {self._place()}, with {self._ready[0][0]!r} next")

    def __del__(self) -> None:
        how = "by a break, a return or an exception"
        self._give_up(f"was dropped unfinished {self._place()}, {how}")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream of weights cannot be pickled or copied")

    def _advance(self, commit: bool) -> None:
        if self._error is not None:
            raise self._error
        try:
            if not self._ended:
                self._ended = not self._receive_batch()
            if self._ended and commit and self._summary is None:
                self._summary = self._receiver.commit()
        except BaseException as error:
            self._give_up(f"failed {self._place()}: {describe_exception(error)}", error)
            if isinstance(error, Exception):
                self._error = error
            raise

    def _receive_batch(self) -> bool:
        indices = self._receiver.next_batch()
        if indices is None:
            return False
        manifest, device = self._receiver.manifest, self._device
        rooms, pairs = {}, []
        for index in indices:
            if (first := manifest.ties.get(index)) is not None:
                last = self._last_tie[first] == index
                tensor = self._tied.pop(first) if last else self._tied[first]
            else:
                tensor = rooms[index] = memory.empty(manifest.metas[index], device)
                if index in self._last_tie:
                    self._tied[index] = tensor
            pairs.append((manifest.names[index], tensor))
        self._receiver.fill(indices, rooms)
        self._ready.extend(
            (name, self._receiver.decode(name, tensor) if manifest.metas[index].encoded else tensor)
            for index, (name, tensor) in zip(indices, pairs, strict=True)
        )
        return True

    def _place(self) -> str:
        if self._name is None:
            return "before its first tensor"
        return f"after its last tensor, {self._name!r}" if self._ended else f"at {self._name!r}"

    def _give_up(self, what: str, error: BaseException | None = None) -> BaseException:
        """Does nothing to a transfer that is over."""
        self._ready.clear()
        self._tied.clear()
        self._receiver.tracker.close()
        failure = self._rounds.give_up(f"recv_weights {what}", error)
        if self._summary is None and self._error is None:
            self._error = failure
        return failure
