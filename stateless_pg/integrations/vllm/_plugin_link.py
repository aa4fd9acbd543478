"""A group with the workers of our plug-in, in which a push is a `send_weights`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import secrets
from collections.abc import Callable, Iterator
from typing import Any

from stateless_pg._comm import Options, PyNcclCommunicator
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group import GroupBootstrap, RendezvousServer, StatelessProcessGroup
from stateless_pg._os import threads
from stateless_pg._os.address import format_address, parse_address
from stateless_pg._weights import sender
from stateless_pg._weights.rounds import Rounds
from stateless_pg._weights.source_pass import SourcePass
from stateless_pg._weights.summary import Summary
from stateless_pg.errors import (
    GroupTimeoutError,
    MismatchError,
    NcclError,
    PeerLostError,
    StatelessError,
)
from stateless_pg.integrations._engines.link import Link, Settings
from stateless_pg.integrations._engines.place import Place
from stateless_pg.integrations._http.fleet import Fleet
from stateless_pg.integrations.vllm._crew import Crew
from stateless_pg.integrations.vllm._invitation import REPLACED, Invitation, Summons
from stateless_pg.integrations.vllm._routes import INIT, SHUTDOWN, UPDATE
from stateless_pg.integrations.vllm._survey import Survey

_KINDS: dict[type, str] = {
    GroupTimeoutError: "timeout",
    MismatchError: "mismatch",
    NcclError: "nccl",
    PeerLostError: "lost",
}


class PluginLink(Link):
    """Each of the trainer's ranks has one, and they open and fail together."""

    takes_shards = True

    def __init__(
        self, fleet: Fleet, options: Options, crew: Crew, place: Place, survey: Callable[[], Survey]
    ) -> None:
        super().__init__(fleet, options)
        self._crew, self._place, self._survey = crew, place, survey
        self._server: RendezvousServer | None = None
        self._group: StatelessProcessGroup | None = None
        self._name = ""
        self._interrupted = False
        #: Once set, it stands: a trainer that retries must not take the servers from its successor.
        self._replaced: Cause | None = None

    @property
    def is_usable(self) -> bool:
        return self.is_open or self._replaced is not None

    def open(self) -> None:
        crew, options, servers = self._crew, self._options, self._fleet.servers
        with self._together():
            fields, seats = crew.lead(self._host)
            invitation, bodies = Invitation(**fields), {}
            self._name = invitation.link
            for server, (first, end, offset) in zip(servers, seats, strict=True):
                self.ranks[server] = range(first, end)
                bodies[server] = {"init_info": fields | {"rank_offset": offset}}
            with self._beside(INIT, {} if crew.rank else bodies), self._as_failure():
                group = self._group = self._join(invitation)
                self._watch(GroupBootstrap(group, "WeightClient()").monitor)
                self.comm = PyNcclCommunicator(group, options.device, options.library_path)
                updating = group.all_gather_obj(None)
            self.wait_response()
        self.abandoned = [s for s, ranks in self.ranks.items() if any(updating[r] for r in ranks)]

    @contextlib.contextmanager
    def pushing(self) -> Iterator[None]:
        if self._replaced:
            raise Failure(self._replaced)
        try:
            with self._together():
                self.check()
                yield
        except Failure as failure:
            self.close()
            if failure.cause.reason != REPLACED:
                raise
            text = f"{failure.cause.text}; to take the server back, make a new client"
            self._replaced = failure.cause._replace(text=text)
            raise Failure(self._replaced) from None
        except BaseException:
            if self._crew.size > 1:
                self.close()
            raise

    def lead(self, action: Callable[[], None]) -> None:
        self._crew.lead(action)

    def check(self) -> None:
        super().check()
        if cause := self._monitor.poll():
            raise Failure(self._explain(cause))

    def send(self, source: SourcePass, settings: Settings, start: Callable[[], None]) -> Summary:
        comm = self.comm
        assert comm
        sender.sizes(comm.backend, settings.bucket_bytes)
        if source.listed is None:
            source.look_ahead(defer=False)

        def start_if_whole() -> None:
            self.check()
            start()

        self.lead(start_if_whole)
        body = {"update_info": dataclasses.asdict(Summons(self._name))}
        with self._beside(UPDATE, {} if self._crew.rank else self._fleet.to_all(body)):
            summary = sender.send(Rounds(comm, "push", None), source, *settings)
        self.wait_response()
        return summary

    def failed(self, error: BaseException) -> None:
        """The other ranks must hear now, as a source that gathers will wait for theirs."""
        self._crew.fail(error)
        super().failed(error)

    def interrupt(self, cause: Cause) -> None:
        self._interrupted = True
        if self._fleet.manners.hindrance:
            self._crew.interrupt(cause.text)
        super().interrupt(cause)

    def farewell(self, seconds: float) -> None:
        if self.is_open and not (self._crew.rank or self.abandoned or self._monitor.poll()):
            self._fleet.post(SHUTDOWN, seconds=seconds)

    def close(self) -> None:
        group, server, self._group, self._server = self._group, self._server, None, None
        with contextlib.ExitStack() as closing:
            closing.enter_context(contextlib.suppress(StatelessError))  # which a push has raised
            for each in (server, group):
                if each:
                    closing.callback(each.close)
            super().close()

    def _cause_of(self, error: Failure | StatelessError) -> Cause | None:
        """This rank aborts the group for an error of its source, which is then raised as it is."""
        cause = super()._cause_of(error)
        gave_up = cause and cause.kind == "aborted" and list(cause.ranks) == [self._crew.rank]
        return None if gave_up and not self._interrupted else cause

    def _host(self) -> tuple[dict[str, Any], list[tuple[int, int, int]]]:
        """The invitation, and for each server the bounds of its workers' ranks and its offset."""
        survey, seconds = self._survey(), self._options.seconds
        ranks = survey.ranks(self._crew.size)
        shown, bound = self._place.hosts([*survey.own, *self._crew.own_ends()])
        token = secrets.token_hex(32)
        self._server = RendezvousServer(bound, self._place.port, token=token)
        invitation = Invitation(
            address=format_address(shown, parse_address(self._server.address)[1]),
            token=token,
            link=secrets.token_hex(8),
            world_size=self._crew.size + sum(map(len, ranks.values())),
            rank_offset=0,
            device=self._options.device.type,
            timeout=None if math.isinf(seconds) else seconds,
        )
        seats = [
            (ranks[server].start, ranks[server].stop, survey.offset(server, ranks[server]))
            for server in self._fleet.servers
        ]
        return dataclasses.asdict(invitation), seats

    def _join(self, invitation: Invitation) -> StatelessProcessGroup:
        """A join has no handle to end it by. If it is given up, closing the server ends it."""

        def check() -> None:
            self.check()
            self._crew.check()

        join = functools.partial(invitation.join, self._crew.rank)
        return threads.run_interruptibly("join", join, check)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """An error in the block is that of every rank of the trainer."""
        try:
            yield
        except BaseException as error:
            stands = self._crew.fail(error)
            if isinstance(error, Failure):
                self._fleet.manners.check()
                raise Failure(stands or error.cause) from None
            raise

    @contextlib.contextmanager
    def _as_failure(self) -> Iterator[None]:
        """For errors that break no group, so that they too are given their server's URL."""
        try:
            yield
        except StatelessError as error:
            own = Cause(_KINDS.get(type(error), "rendezvous"), str(error), error.ranks)
            raise Failure(self._monitor.cause or own) from None
