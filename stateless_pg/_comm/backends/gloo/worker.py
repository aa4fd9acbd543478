"""A thread that carries out steps in order: the collectives, or one direction to one peer.

Gloo's waits block and cannot be polled, so all that must progress together gets its own worker.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Sequence

import torch

from stateless_pg._comm.backends.gloo.algorithms import Algorithms
from stateless_pg._comm.backends.gloo.channel import Channel, Disconnected
from stateless_pg._comm.plan.steps import Step, describe
from stateless_pg._core.failure import Cause
from stateless_pg._core.text import describe_exception, printable
from stateless_pg._os.threads import Event, Thread

TRANSFERS = ("send", "recv")

_HEADER_BYTES = 256
#: Below this a step's data is on its way as soon as the ranks have met, like a buffered send.
#: So it can succeed although its receiver has just died.
_LARGE_BYTES = 64 << 10


class Worker:
    def __init__(
        self,
        channel: Channel,
        algorithms: Algorithms,
        rank: int,
        peers: Sequence[int],
        news: Event,
    ) -> None:
        self.channel = channel
        #: The steps that are not done yet. Holding them keeps their memory alive.
        self.steps: list[Step] = []
        self.failure: Cause | None = None
        #: Set once the worker has nothing more to do, or to tell its peers.
        self.idle = True
        self._algorithms = algorithms
        self._rank = rank
        self._peers = peers
        self._root: int | None = None
        self._news = news
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._headers = {peer: _header("") for peer in peers}
        self._thread = Thread(target=self._live, name="stateless-pg-gloo", daemon=True)

    def start(self, steps: list[Step], root: int | None) -> None:
        self._root = root
        self.steps, self.idle, self.channel.parting = steps, False, False
        self._orders.put(True)
        if self._thread.ident is None:
            self._thread.start()

    def nearly_done(self) -> bool:
        return not self.failure and (self.idle or (self.channel.parting and len(self.steps) < 2))

    def stop(self, seconds: float) -> None:
        """Once Gloo's connections are closed."""
        self._orders.put(False)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(seconds)
        self.channel.clear()
        self.steps = []

    def _live(self) -> None:
        while self._orders.get():
            try:
                while self.steps and self._carry_out(self.steps[0]):
                    self.channel.parting &= len(self.steps) < 2
                    del self.steps[:1]
            except Disconnected as error:
                text = f"rank {self._rank} lost its connection to rank {error.peer}, which exited, "
                text += f"failed or destroyed the communicator; see the log there. Gloo: {error}"
                self.failure = self.failure or Cause("lost", text, (error.peer,))
            except Exception as error:
                text = f"Gloo failed on rank {self._rank}: {describe_exception(error)}"
                self.failure = self.failure or Cause("nccl", text, (self._rank,))
            self.idle = True
            self._news.set()

    def _carry_out(self, step: Step) -> bool:
        """No data moves until the calls are known to agree: Gloo aborts on an oversized message."""
        self._compare(step)
        size = 0 if self.failure else step.numel * step.wire_type.carrier.itemsize
        if size:
            self._algorithms.run(step)
        self.channel.part(self._peers, large=size > _LARGE_BYTES)
        return not self.failure

    def _compare(self, step: Step) -> None:
        own = describe(step.facts)
        header = _header(own)[1]
        # An awaited root is heard first, so that its arrival or death is seen whoever is late.
        order = self._peers
        if self._root is not None:
            order = sorted(order, key=lambda peer: peer != self._root)
        rooms = [(peer, self._headers[peer][1]) for peer in order]
        self.channel.post([(peer, header) for peer in self._peers], rooms)
        expected = describe(_counterpart(step, self._rank).facts) if step.name in TRANSFERS else own
        for peer in order:
            self.channel.take(patient=peer == self._root)
            theirs = self._headers[peer][0].rstrip(b"\0").decode(errors="replace")
            if theirs != expected and not self.failure:
                calls = sorted([(self._rank, own), (peer, printable(theirs))])
                text = " but ".join(f"rank {rank} called {call}" for rank, call in calls)
                ranks = [rank for rank, _ in calls]
                self.failure = Cause("mismatch", f"{text}; the ranks' calls must agree", ranks)


def _counterpart(step: Step, rank: int) -> Step:
    return step._replace(name="recv" if step.name == "send" else "send", peer=rank)


def _header(text: str) -> tuple[bytearray, torch.Tensor]:
    raw = bytearray(text.encode().ljust(_HEADER_BYTES, b"\0"))
    return raw, torch.frombuffer(raw, dtype=torch.uint8)
