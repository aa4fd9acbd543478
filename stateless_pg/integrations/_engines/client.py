"""What every engine's `WeightClient` does: its life, its turns, and the steps of a push."""

from __future__ import annotations

import abc
import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import NoReturn, TypeVar

from stateless_pg._comm import Options
from stateless_pg._core import arguments
from stateless_pg._core.call import Call
from stateless_pg._core.deadline import SLICE, Deadline
from stateless_pg._core.failure import FORKED, Cause, Failure
from stateless_pg._os import lifetime
from stateless_pg._weights.source import Source
from stateless_pg._weights.source_pass import SourcePass
from stateless_pg._weights.summary import Summary, Version, check_version, some
from stateless_pg.integrations._engines.batches import ALIGNMENT
from stateless_pg.integrations._engines.link import Link, Settings
from stateless_pg.integrations._engines.names import vet_for
from stateless_pg.integrations._http.client import Server
from stateless_pg.integrations._http.fleet import Fleet

_CLOSED = Cause("closed", "the client was closed in this process; make a new one")
_FAREWELL_SECONDS = 5.0
_C = TypeVar("_C", bound="EngineClient")


class Routes(abc.ABC):
    """An engine's requests around a transfer."""

    engine: str
    start_route: str
    finish_route: str
    #: What the server says when it is asked to start an update while one is open.
    already_open: str
    #: The body of those two requests.
    empty: object = None

    def __init__(self, fleet: Fleet, pause: str | None) -> None:
        """With no mode of `pause`, pausing is the caller's job."""
        self.fleet = fleet
        self.pause_mode = pause
        self.log = logging.getLogger(f"stateless_pg.{self.engine.lower()}")

    @abc.abstractmethod
    def running(self) -> list[Server]:
        """Those that say that they are not paused."""

    @abc.abstractmethod
    def pause(self) -> None: ...

    @abc.abstractmethod
    def commit(self, link: Link, version: Version) -> None:
        """Finish the update, and give it its version."""

    @abc.abstractmethod
    def resume(self) -> None: ...

    def start(self, link: Link) -> None:
        """A server starts no update while one is open, and has no way to cancel that one.

        So it is finished here, paused and with no version, just before it is overwritten. The
        server may refuse that, as weights are missing, but ends the update even so.
        """
        fleet = self.fleet
        if self.pause_mode:
            self.pause()
        # Where we know of it we do not wait to be refused, which puts vLLM's workers out of step.
        rest = [server for server in fleet.servers if server not in link.abandoned]
        refused = fleet.post(self.start_route, self.empty, to=rest, excuse=self.already_open)
        if left := fleet.servers if link.spoiled else link.abandoned + refused:
            urls = some([server.url for server in left])
            self.log.warning("%s was left in the middle of an update, which is replaced", urls)
            fleet.post(self.finish_route, self.empty, to=left, excuse="")
            fleet.post(self.start_route, self.empty, to=left)
        link.spoiled = False
        link.abandoned = fleet.servers  # until it is finished, or the server ends it


class EngineClient(abc.ABC):
    def __init__(self, routes: Routes, options: Options) -> None:
        self._routes = routes
        self._fleet = fleet = routes.fleet
        self._options = options
        self._label = f"the {routes.engine} server at {fleet.urls[0]}"
        if len(fleet.urls) > 1:
            self._label = f"{len(fleet.urls)} {routes.engine} servers"
        self._process = lifetime.identity()
        self._lock = threading.Lock()
        self._closed = False
        self._link: Link | None = None
        with Call("WeightClient()", self._label):
            try:
                self._connect()
            except BaseException:
                self._release()
                raise

    @abc.abstractmethod
    def _new_link(self) -> Link:
        """It is chosen afresh, as another server may have taken a URL."""

    def push(
        self,
        named_tensors: Source,
        *,
        bucket_bytes: int | None = None,
        version: Version = None,
        progress: bool = False,
        partial: bool = False,
    ) -> Summary:
        """Replace the servers' weights with a module's, a mapping's or an iterable's.

        It returns once every worker has loaded them all. `version` becomes each server's
        `weight_version`. After a failure the servers are left paused, perhaps with mixed weights:
        push again, which reconnects if need be. A source that may be only the rest of an
        iterator is refused, unless `partial`.
        """
        with Call("push", self._label), self._turn():
            link = self._link if self._link and self._link.is_usable else self._connect()
            with link.pushing():
                settings = Settings(check_version(version), _bucket_size(bucket_bytes), progress)
                if not self._routes.pause_mode:
                    link.lead(self._require_paused)
                place, vet = frozenset(self._fleet.urls), vet_for(named_tensors)
                whole = not link.takes_shards
                source = SourcePass(named_tensors, link.comm, place, partial, whole, vet)
                return self._update(link, source, settings)

    def close(self) -> None:
        """Free the connection here and in the workers. It ends another thread's push."""
        if self._closed or self._process != lifetime.identity():
            return
        self._closed = True
        if not self._lock.acquire(False):  # the push releases everything on its way out
            self._fleet.manners.hindrance = _CLOSED
            if link := self._link:
                link.interrupt(Cause("aborted", _CLOSED.text, (), _CLOSED.text))
            return
        try:
            if self._link:
                self._link.farewell(min(self._options.seconds, _FAREWELL_SECONDS))
        except Failure as failure:
            self._routes.log.warning("%s may still hold its communicator: %s", self._label, failure)
        finally:
            try:
                self._release()
            finally:
                self._lock.release()

    def __enter__(self: _C) -> _C:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a WeightClient cannot be pickled or copied; make it where it is used")

    def __repr__(self) -> str:
        return f"<WeightClient for {some(self._fleet.urls)}, on {self._options.device}>"

    def _release(self) -> None:
        if self._link:
            self._link.close()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if self._process != lifetime.identity():
            raise Failure(FORKED)
        deadline = Deadline(self._options.seconds)
        while not self._lock.acquire(timeout=SLICE):
            if self._closed:
                raise Failure(_CLOSED)
            if deadline.passed():
                text = f"timed out after {deadline.seconds:g} s behind another thread's push"
                raise Failure(Cause("timeout", text))
        try:
            if self._closed:
                raise Failure(_CLOSED)
            yield
        finally:
            self._lock.release()
            if self._closed and self._lock.acquire(False):
                try:
                    self._release()
                finally:
                    self._lock.release()

    def _connect(self) -> Link:
        if old := self._link:
            old.close()
        try:
            link = self._link = self._new_link()
            if old:
                link.follow(old)
            try:
                self._fleet.manners.check()  # in case `close` came before there was this link
                link.open()
            except BaseException:
                link.close()
                raise
        except Failure as failure:
            if failure.cause.kind != "aborted":
                raise
            raise Failure(failure.cause._replace(kind="rendezvous")) from None
        link.is_open = True
        return link

    def _require_paused(self) -> None:
        if running := self._routes.running():
            where = f" at {running[0].url}" * (len(self._fleet.urls) > 1)
            raise ValueError(
                f"the server{where} is not paused, so it could generate with half-loaded weights; "
                "pause it first, or do not pass pause=None"
            )

    def _update(self, link: Link, source: SourcePass, settings: Settings) -> Summary:
        routes = self._routes

        def finish() -> None:
            routes.commit(link, settings.version)
            if routes.pause_mode:
                routes.resume()

        try:
            summary = link.send(source, settings, lambda: routes.start(link))
            link.lead(finish)
        except BaseException as error:
            try:
                link.failed(error)
            finally:
                source.failed(error)
            raise
        source.succeeded()
        return summary


def _bucket_size(bucket_bytes: int | None) -> int | None:
    size = None if bucket_bytes is None else arguments.integer(bucket_bytes, "bucket_bytes")
    if size is not None and size < ALIGNMENT:
        raise ValueError(f"bucket_bytes must be at least {ALIGNMENT}, not {size}")
    return size
