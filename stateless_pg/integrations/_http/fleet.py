"""A client's servers, and a request that goes to all of them at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from stateless_pg._core.deadline import PATIENCE, SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg.integrations._http.client import Manners, Request, Server

Urls = str | Iterable[str]


class Fleet:
    def __init__(self, urls: Urls, manners: Manners, seconds: float) -> None:
        """`seconds` bounds each wait, unless a call gives its own."""
        several = isinstance(urls, Iterable) and not isinstance(urls, str | bytes)
        given: list[Any] = list(urls) if several else [urls]
        if not given:
            raise ValueError("the list of URLs is empty; give at least one server's")
        self.servers = [Server(url, alone=len(given) == 1) for url in given]
        self.urls = [server.url for server in self.servers]
        if twice := [url for url in self.urls if self.urls.count(url) > 1]:
            raise ValueError(f"{twice[0]} is listed twice; give each server once")
        self.manners = manners
        self.seconds = seconds

    def send(
        self,
        method: str,
        route: str,
        bodies: Mapping[Server, object],
        *,
        on_failure: Callable[[Cause], object] = lambda cause: None,
        seconds: float | None = None,
        **kind: bool,
    ) -> Requests:
        """None is sent until all are connected, or a server would wait for one that has gone."""
        requests = Requests(self.manners, self.seconds if seconds is None else seconds)
        deadline = Deadline(requests.seconds)
        try:
            for server in bodies:
                requests.each.append(Request(server, self.manners, method, route, deadline, **kind))
            for request in requests.each:
                request.send(bodies[request.server], on_failure)
        except BaseException:
            requests.close()
            raise
        return requests

    def to_all(self, body: object = None) -> dict[Server, object]:
        return dict.fromkeys(self.servers, body)

    def post(
        self,
        route: str,
        body: object = None,
        *,
        to: Sequence[Server] | None = None,
        excuse: str | None = None,
        seconds: float | None = None,
        plain: bool = False,
    ) -> list[Server]:
        """Returns the servers that refused and said `excuse`. Any other failure is raised."""
        bodies = dict.fromkeys(self.servers if to is None else to, body)
        requests = self.send("POST", route, bodies, seconds=seconds, plain=plain)
        return [each.server for each in requests.answered(excuse) if each.cause]

    def ask(self, route: str, plain: bool = False) -> list[dict[str, Any] | None]:
        """Gives None for each server that will not say."""
        requests = self.send("GET", route, self.to_all(), plain=plain)
        return [None if each.cause else each.content for each in requests.answered("")]

    def await_start(self, route: str) -> list[Request]:
        """Wait until every server listens, and has answered."""
        asked = self.send("GET", route, self.to_all(), patient=True).answered()
        _require_distinct(asked)
        return asked


def _require_distinct(asked: list[Request]) -> None:
    """Workers that were asked to join twice would wait for themselves."""
    seen: dict[object, Server] = {}
    for request in asked:
        server = request.server
        other = seen.setdefault((request.peer or server, server.prefix), server)
        if other is not server and not (other.is_named and server.is_named):
            text = f"{other.url} and {server.url} are the same server; give each server once"
            raise Failure(Cause("rendezvous", text))


class Requests:
    """One route's, which are out to several servers."""

    def __init__(self, manners: Manners, seconds: float) -> None:
        self.each: list[Request] = []
        self.seconds = seconds
        self._manners = manners

    def answered(self, excuse: str | None = None) -> list[Request]:
        """The clock starts now: until the caller has done its part, a server cannot answer."""
        deadline = Deadline(self.seconds)
        try:
            while (late := self._late()) and not self._causes(excuse):
                if not late.done.wait(SLICE):
                    self._manners.check()
                    if deadline.passed():
                        raise Failure(late.server.blame(self._overdue(late)))
            if self._causes(excuse) and (cause := self.failure_within(PATIENCE, excuse)):
                raise Failure(cause)
        finally:
            self.close()
        return self.each

    def failure_within(self, seconds: float, excuse: str | None = None) -> Cause | None:
        """That of a server which has gone, or else the first, as the others follow from it."""
        deadline = Deadline(seconds)
        while (late := self._late()) and not deadline.passed():
            late.done.wait(deadline.remaining())
        return min(self._causes(excuse), key=lambda cause: cause.kind != "lost", default=None)

    def unanswered(self) -> list[Server]:
        return [each.server for each in self.each if not each.done.is_set()]

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for request in self.each:
                closing.callback(request.close)

    def _late(self) -> Request | None:
        return next((each for each in self.each if not each.done.is_set()), None)

    def _causes(self, excuse: str | None) -> list[Cause]:
        causes = [each.cause for each in sorted(self.each, key=lambda r: r.ended) if each.cause]
        if excuse is None:
            return causes
        return [cause for cause in causes if cause.kind != "aborted" or excuse not in cause.reason]

    def _overdue(self, request: Request) -> Cause:
        text = (
            f"the server did not answer {request.name} in {self.seconds:g} s; it is slow, frozen, "
            "or stuck in an earlier transfer, so look at its log"
        )
        return Cause("timeout", text)
