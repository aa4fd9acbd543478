"""Makes a connected `ProcessGroupGloo`, under a deadline and with no shared store.

Its constructor blocks, so it runs on a spare thread, against a store that is private to this rank.
The caller's thread carries that store's keys to the other ranks, and can give up at any moment.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import ProcessGroupGloo

from stateless_pg._comm.backends.gloo import address, listeners, scheduling
from stateless_pg._core.deadline import PATIENCE, SLICE, Deadline, for_torch
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import name_ranks
from stateless_pg._group import Bootstrap, PeerMonitor
from stateless_pg._os.threads import Event, Thread
from stateless_pg._store.torch_store import Store

_ADVICE = "the ranks must reach each other on any port, and GLOO_SOCKET_IFNAME picks the interface"


class _Relay(Store):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, bytes] = {}
        self.own: dict[str, bytes] = {}
        self.wanted: str | None = None
        self.cancelled = False
        self.lock = threading.RLock()
        self.change = threading.Condition(self.lock)

    def set(self, key: str, value: Any) -> None:
        with self.lock:
            self.values[key] = self.own[key] = bytes(value)
            self.change.notify_all()

    def get(self, key: str) -> bytes:
        with self.lock:
            self.wanted = key
            self.change.notify_all()
            self.change.wait_for(lambda: self.cancelled or key in self.values)
            if self.cancelled:
                raise RuntimeError("the attempt to connect was given up")
            return self.values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def address_of(self, rank: int) -> bytes:
        found = [value for key, value in self.values.copy().items() if key.endswith(f"/{rank}")]
        return found[0] if found else b""

    def needs_others(self, rank: int) -> bool:
        starved = self.wanted is not None and self.wanted not in self.values
        return starved or bool(self.address_of(rank))


class Connector:
    """`seconds` and `threads` are for the group's own collectives. `polite` threads give way."""

    def __init__(
        self, monitor: PeerMonitor, seconds: float, threads: int, polite: bool = False
    ) -> None:
        #: The address that this rank reaches the others by.
        self.ip: str | None = None
        self._monitor = monitor
        self._seconds = seconds
        self._threads, self._polite = threads, polite
        self._relay = _Relay()
        self._done = Event()
        self._made: list[ProcessGroupGloo] = []
        self._problem: str | None = None

    def connect(
        self, bootstrap: Bootstrap, deadline: Deadline, peer_failure: Callable[[], Cause | None]
    ) -> ProcessGroupGloo:
        """Returns once every rank is connected. `peer_failure` says why they never will be."""
        self.ip = address.choose(bootstrap, deadline)
        thread = Thread(target=self._construct, name="stateless-pg-gloo", daemon=True)
        try:
            thread.start()
            self._carry_keys(bootstrap, deadline, peer_failure)
            while not self._done.wait(SLICE):
                self._check(deadline, peer_failure)
            # Peers may be waiting for this rank to connect, and only a lifeline reaches them there.
            if self._problem and self._monitor.has_coordinator:
                self._monitor.wait(peer_failure, Deadline(PATIENCE).at)
                raise Failure(peer_failure() or _blame({self._monitor.rank: self._problem}).cause)
            _require_none(bootstrap.all_gather_obj(self._problem, deadline))
            thread.join()
            return self._made.pop()
        except BaseException:
            self._give_up(thread)
            raise

    def listeners(self) -> list[listeners.Listener]:
        found = map(listeners.announced_in, self._relay.values.copy().values())
        return [listener for listener in found if listener]

    def _construct(self) -> None:
        rank, size = self._monitor.rank, self._monitor.world_size
        if self._polite:
            scheduling.give_way()
        try:
            given = self._relay, rank, size, self.ip, self._seconds, self._threads
            self._made.append(new_gloo(*given))
        except Exception as error:
            self._problem = f"listening on {_interface() or self.ip}: {error}"
        finally:
            with self._relay.lock:
                self._done.set()
                self._relay.change.notify_all()

    def _carry_keys(
        self, bootstrap: Bootstrap, deadline: Deadline, peer_failure: Callable[[], Cause | None]
    ) -> None:
        """Some versions of Gloo read the ranks' host names before they publish an address."""
        relay, monitor = self._relay, self._monitor

        def ready() -> bool:
            with relay.lock:
                return relay.change.wait_for(
                    lambda: self._done.is_set() or relay.needs_others(monitor.rank), SLICE
                )

        complete = False
        while not complete:
            while not ready():
                self._check(deadline, peer_failure)
            with relay.lock:
                report = [relay.own.copy(), self._problem, bool(relay.address_of(monitor.rank))]
            reports = bootstrap.all_gather_obj(report, deadline)
            keys, problems, published = zip(*reports, strict=True)
            _require_none(list(problems))
            complete = all(published) or monitor.world_size == 1
            with relay.lock:
                for own in keys:
                    relay.values |= own
                relay.change.notify_all()

    def _check(self, deadline: Deadline, peer_failure: Callable[[], Cause | None]) -> None:
        self._monitor.poll()
        if cause := peer_failure():
            raise Failure(cause)
        if deadline.passed():
            text = (
                f"rank {self._monitor.rank} timed out after {deadline.seconds:g} s connecting Gloo"
            )
            raise Failure(Cause("timeout", f"{text} from {self.ip}; {_ADVICE}", []))

    def _give_up(self, thread: Thread) -> None:
        with self._relay.lock:
            self._relay.cancelled = True
            self._relay.change.notify_all()
        if thread.is_alive():
            thread.join(SLICE / 5)
        if thread.is_alive():
            own = listeners.announced_in(self._relay.address_of(self._monitor.rank))
            with listeners.standing_in_for_peers(own, self._monitor.world_size):
                thread.join(2 * SLICE)
        self._made.clear()


def new_gloo(
    store: Any, rank: int, size: int, ip: str | None, seconds: float, threads: int = 2
) -> ProcessGroupGloo:
    """It blocks until it is connected, and listens at `ip` unless the user names an interface."""
    gloo: Any = ProcessGroupGloo
    where = {"interface": _interface()} if _interface() else {"hostname": ip}
    options = gloo._Options()
    options._devices = [gloo.create_device(**where, lazy_init=False)]
    options._threads = threads
    options._timeout = for_torch(seconds)  # noqa: SLF001
    made: ProcessGroupGloo = gloo(store, rank, size, options)
    return made


def _interface() -> str:
    return os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0].strip()


def connect_gloo(bootstrap: Bootstrap, deadline: Deadline, threads: int) -> ProcessGroupGloo:
    """One for torch's own use, whose collectives have the deadline's seconds as their timeout."""
    monitor = bootstrap.monitor
    monitor.watch()
    try:
        connector = Connector(monitor, deadline.seconds, threads)
        return connector.connect(bootstrap, deadline, monitor.failure_or_departure)
    except Failure as failure:
        raise Failure(monitor.fail(failure.cause, 0)) from None
    finally:
        monitor.unwatch()


def _require_none(problems: list[str | None]) -> None:
    if found := {rank: problem for rank, problem in enumerate(problems) if problem}:
        raise _blame(found)


def _blame(problems: dict[int, str]) -> Failure:
    ranks = list(problems)
    text = f"Gloo could not connect on {name_ranks(ranks)}, {problems[ranks[0]]}; {_ADVICE}"
    return Failure(Cause("rendezvous", text, ranks))
