"""A thread that carries out steps in order: the collectives, or one direction to one peer.

Gloo's waits block and cannot be polled, so all that must progress together gets its own worker.
"""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from stateless_pg._comm.backends.gloo.algorithms import Algorithms
from stateless_pg._comm.backends.gloo.channel import Channel, Disconnected
from stateless_pg._comm.backends.gloo.meeting import Meeting
from stateless_pg._comm.backends.gloo.scheduling import give_way
from stateless_pg._comm.plan.steps import Step
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import describe_exception
from stateless_pg._os.threads import Event, Thread


class Worker:
    def __init__(
        self, channel: Channel, meeting: Meeting, algorithms: Algorithms, rank: int, news: Event
    ) -> None:
        self.channel = channel
        #: The steps that are not done yet. Holding them keeps their memory alive.
        self.steps: list[Step] = []
        #: Set once all ranks have come to the first of those steps.
        self.met = False
        #: Set once the worker has nothing more to do, or to tell its peers.
        self.idle = True
        self._algorithms = algorithms
        self._rank = rank
        self._meeting = meeting
        self._failure: Cause | None = None
        self._root: int | None = None
        self._news = news
        self._last_action: Callable[[], None] | None = None
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = Thread(target=self._live, name="stateless-pg-gloo", daemon=True)

    @property
    def failure(self) -> Cause | None:
        return self._meeting.mismatch or self._failure

    def start(self, steps: list[Step], root: int | None) -> None:
        self._root, self.met = root, False
        self.steps, self.idle, self.channel.parting = steps, False, False
        self._orders.put(True)
        if self._thread.ident is None:
            self._thread.start()

    def nearly_done(self) -> bool:
        return not self.failure and (self.idle or (self.channel.parting and len(self.steps) < 2))

    def on_leaving(self, action: Callable[[], None]) -> None:
        """Before `stop`: free what the steps use, once the thread has left them, however late."""
        if self._thread.is_alive():
            self._last_action = action
        else:
            action()

    def stop(self, seconds: float) -> None:
        """Once Gloo's connections are closed."""
        self._orders.put(False)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(seconds)
        self.channel.clear()
        self.steps = []

    def _live(self) -> None:
        give_way()
        while self._orders.get():
            try:
                while self.steps and self._carry_out(self.steps[0]):
                    self.channel.parting &= len(self.steps) < 2
                    del self.steps[:1]
            except Disconnected as error:
                text = f"rank {self._rank} lost its connection to rank {error.peer}, which exited, "
                text += f"failed or destroyed the communicator; see the log there. Gloo: {error}"
                self._failure = Cause("lost", text, (error.peer,))
            except Failure as failure:
                self._failure = failure.cause
            except Exception as error:
                text = f"Gloo failed on rank {self._rank}: {describe_exception(error)}"
                self._failure = Cause("nccl", text, (self._rank,))
            self.idle = True
            self._news.set()
        if self._last_action:
            self._last_action()

    def _carry_out(self, step: Step) -> bool:
        self._meeting.compare(step, self._root)
        self.met = agreed = not self._meeting.mismatch
        if agreed:
            self._algorithms.run(step)
        self._meeting.part(large=agreed and self._algorithms.is_large(step))
        return agreed
