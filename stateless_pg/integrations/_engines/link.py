"""A connection to the servers' workers. Each of its transfers is the other half of a request."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from stateless_pg._comm import Options, PyNcclCommunicator
from stateless_pg._core.deadline import PATIENCE
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import name_ranks
from stateless_pg._group import PeerMonitor
from stateless_pg._weights.source_pass import SourcePass
from stateless_pg._weights.summary import Summary, Version, some
from stateless_pg.errors import StatelessError
from stateless_pg.integrations._http.client import Server
from stateless_pg.integrations._http.fleet import Fleet, Requests


class Settings(NamedTuple):
    """Of one push."""

    version: Version
    bucket_bytes: int | None
    progress: bool


class Link(abc.ABC):
    """One thread uses it, though any may `interrupt` it. It is opened once; a failure closes it."""

    takes_shards = False

    def __init__(self, fleet: Fleet, options: Options) -> None:
        self.is_open = False
        self.comm: PyNcclCommunicator | None = None
        #: The ranks of each server's workers.
        self.ranks: dict[Server, range] = {}
        #: The servers that hold open an update which was given up, as far as is known.
        self.abandoned: list[Server] = []
        #: Whether a worker's error may have left layers half loaded, though it ended the update.
        self.spoiled = False
        self._fleet = fleet
        self._options = options
        #: Its failure ends this rank's waits for the workers.
        self._monitor = PeerMonitor(0, 1, fleet.urls[0])
        self._requests: Requests | None = None

    @property
    def is_usable(self) -> bool:
        """If not, a push connects afresh."""
        return self.is_open

    @abc.abstractmethod
    def open(self) -> None:
        """Meet the workers. The caller closes it if this fails."""

    @abc.abstractmethod
    def send(self, source: SourcePass, settings: Settings, start: Callable[[], None]) -> Summary:
        """Returns once the workers have loaded it all.

        `start` opens the update. It is called late, so that a bad source leaves the servers be.
        """

    @abc.abstractmethod
    def farewell(self, seconds: float) -> None:
        """Have the workers free their side, if that is still this link's to ask."""

    def pushing(self) -> contextlib.AbstractContextManager[None]:
        """Around the whole of a push."""
        return contextlib.nullcontext()

    def lead(self, action: Callable[[], None]) -> None:
        """Do what only one of the trainer's ranks may: speak to the servers."""
        action()

    def follow(self, earlier: Link) -> None:  # noqa: B027
        """Before `open`: take over what the link before this one knew of the servers."""

    def failed(self, error: BaseException) -> None:
        """After an error of the source's own, the workers are still in step, and are kept."""
        if isinstance(error, Failure) or not isinstance(error, Exception):
            self.close()

    def check(self) -> None:
        self._fleet.manners.check()

    def interrupt(self, cause: Cause) -> None:
        self._monitor.fail(cause, 0)

    def wait_response(self) -> None:
        """Wait for the answers to the last request."""
        requests, self._requests = self._requests, None
        try:
            if requests:
                requests.answered()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        requests, comm, self._requests, self.comm = self._requests, self.comm, None, None
        self.is_open = False
        try:
            if requests:
                requests.close()
        finally:
            if comm:
                comm.destroy()

    def _watch(self, monitor: PeerMonitor) -> PeerMonitor:
        """Make it the one that `interrupt` fails, without losing an interrupt that came before."""
        earlier, self._monitor = self._monitor, monitor
        if earlier.cause:
            monitor.fail(earlier.cause, 0)
        return monitor

    @contextlib.contextmanager
    def _beside(self, route: str, bodies: Mapping[Server, object]) -> Iterator[None]:
        """Run the block's collectives while requests are out. The failure of one ends the wait."""
        try:
            requests = self._fleet.send("POST", route, bodies, on_failure=self.interrupt)
            self._requests = requests
            try:
                yield
            except (Failure, StatelessError) as error:
                if (own := self._cause_of(error)) is None:
                    raise
                raise Failure(self._explain(own, requests)) from None
        except BaseException:
            self.close()
            raise

    def _cause_of(self, error: Failure | StatelessError) -> Cause | None:
        return error.cause if isinstance(error, Failure) else self._monitor.cause

    def _explain(self, own: Cause, requests: Requests | None = None) -> Cause:
        """The library may notice first that a worker has gone, but its server knows why."""
        self._fleet.manners.check()
        patience = 0 if own.kind == "timeout" else PATIENCE
        told = requests.failure_within(patience) if requests else None
        known_dead = self._monitor.has_coordinator and own.kind == "lost"  # by its lifeline
        if told and (told.kind == "lost" or not known_dead):
            return told._replace(ranks=own.ranks)
        if len(self.ranks) < 2:
            return own
        whose = [
            f"; {server.url} has {name_ranks(theirs)}"
            for server, ranks in self.ranks.items()
            if (theirs := [rank for rank in own.ranks if rank in ranks])
        ]
        if requests and not whose and (silent := requests.unanswered()):
            whose = [f"; there is no answer yet from {some([each.url for each in silent])}"]
        return own._replace(text=own.text + "".join(whose))
