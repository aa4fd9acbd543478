"""One call on several actors: gathering the results, and acting on the first failure."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from stateless_pg._core.deadline import SLICE, Deadline
from stateless_pg._core.text import describe_exception, name_ranks
from stateless_pg._os import threads
from stateless_pg.errors import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    PeerLostError,
    StatelessError,
)
from stateless_pg.integrations.ray import _abort_on_error, _groups_in_driver
from stateless_pg.integrations.ray._abort_on_error import Method, Traits, original
from stateless_pg.integrations.ray._groups_in_driver import PATIENCE, Connection


def start(
    method: Method, actors: Mapping[int, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> GroupCall:
    """`actors` is by rank. A method that one of them lacks is refused before any is called."""
    if not (isinstance(method, str) or callable(method)):
        raise TypeError(f"method must be a method's name or a function, not {method!r}")
    name = method if isinstance(method, str) else getattr(method, "__name__", "a function")
    # Taken now: a straggler's failure must not break a group that has been rebuilt since.
    at_stake = {rank: _groups_in_driver.involving([actor]) for rank, actor in actors.items()}
    calls = [_bind(actor, method, at_stake[rank], args, kwargs) for rank, actor in actors.items()]

    def send() -> GroupCall:
        refs = []
        try:
            for call in calls:
                refs.append(call())
        except BaseException:
            entered = set(itertools.chain(*list(at_stake.values())[: len(refs)]))
            for rank in list(actors)[len(refs) :]:
                for connection in entered.intersection(at_stake[rank]):
                    connection.note_missed(actors[rank])
                    connection.server.close()
            raise
        return GroupCall(name, actors, refs, at_stake)

    return _groups_in_driver.in_one_order(itertools.chain(*at_stake.values()), send)


def _bind(
    actor: Any,
    method: Method,
    at_stake: Sequence[Connection],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Callable[[], Any]:
    traits = Traits()
    if isinstance(method, str):
        direct = getattr(actor, method).options(num_returns=1)
        known = [each.methods[actor] for each in at_stake if actor in each.methods]
        if not known:  # it has no group to abort, so it need not even have this package
            return functools.partial(direct.remote, *args, **kwargs)
        traits = known[0].get(method, traits)
    if traits.signature:
        traits.signature.bind(*args, **kwargs)
    in_order = _abort_on_error.keeps_order(actor, traits)

    def send() -> Any:
        tickets = [each.ticket(actor, in_order) for each in at_stake]
        ref = _abort_on_error.send(actor, method, traits, tickets, args, kwargs)
        for connection, ticket in zip(at_stake, tickets, strict=True):
            connection.note_sent(actor, ticket)
        return ref

    return send


class GroupCall:
    """A thread follows it until every actor has finished, whether or not anyone waits for it.

    `refs` has a ref, or a generator of one ref, for each of `actors`, which is by rank.
    `at_stake` has the groups that each rank's failure must break.
    """

    def __init__(
        self,
        name: str,
        actors: Mapping[int, Any],
        refs: Sequence[Any],
        at_stake: Mapping[int, Sequence[Connection]] | None = None,
    ) -> None:
        self.future: Future[list[Any]] = Future()
        self.future.set_running_or_notify_cancel()
        self._label = f"{name} on an ActorGroup"
        self._actors = actors
        self._refs = dict(zip(actors, refs, strict=True))
        self._answers: dict[int, Future[Any]] = {
            rank: (ref.completed() if isinstance(ref, ray.ObjectRefGenerator) else ref).future()
            for rank, ref in self._refs.items()
        }
        self._at_stake = at_stake or {}
        self._failures: list[tuple[int, BaseException]] = []
        threads.Thread(target=self._run, name="stateless-pg-ray-call", daemon=True).start()

    def result(self, deadline: Deadline) -> list[Any]:
        while not concurrent.futures.wait([self.future], SLICE).done:
            late = [rank for rank, each in self._answers.items() if not each.done()]
            if late and deadline.passed() and not self._failures:
                raise GroupTimeoutError(
                    f"{self._label} failed: timed out after {deadline.seconds:g} s: "
                    f"{name_ranks(late)} did not answer; still starting, waiting for resources, "
                    "or busy with another call",
                    late,
                )
        return self.future.result()

    def _run(self) -> None:
        try:
            self._follow()
        except Exception as error:
            if not self.future.done():
                self.future.set_exception(error)

    def _follow(self) -> None:
        pending, inquest = {each: rank for rank, each in self._answers.items()}, None
        while pending:
            if not ray.is_initialized():
                raise ClosedError(f"{self._label} failed: Ray was shut down in this process")
            done = concurrent.futures.wait(pending, SLICE, FIRST_COMPLETED).done
            for rank in sorted(pending.pop(each) for each in done):
                if isinstance(stream := self._refs[rank], ray.ObjectRefGenerator):
                    self._refs[rank] = next(stream)  # the result, or the error
                    self._answers[rank] = self._refs[rank].future()
                    pending[self._answers[rank]] = rank
                elif error := self._answers[rank].exception():
                    self._note_failure(rank, error)
            if self._failures and not self.future.done():
                inquest = inquest or Deadline(PATIENCE)
                rank, error = min(self._failures, key=lambda failure: _is_echo(failure[1]))
                # A peer's complaint can overtake the failure that it complains of.
                if not _is_echo(error) or not pending or inquest.passed():
                    self.future.set_exception(self._describe(rank, error))
        if not self._failures:
            self.future.set_result([each.result() for each in self._answers.values()])

    def _note_failure(self, rank: int, error: BaseException) -> None:
        """End the peers' waits, unless the actor's abort or its lifelines have done so."""
        self._failures.append((rank, error))
        if _abort_on_error.has_aborted(error):
            return
        for connection in self._at_stake.get(rank, ()):
            connection.note_missed(self._actors[rank])  # one that Ray cannot reach may yet be alive
            if not _is_death(error):
                connection.server.close()

    def _describe(self, rank: int, error: BaseException) -> StatelessError:
        described: StatelessError
        if _is_death(error):
            text = f"{self._label} failed: rank {rank} is dead. Ray says: {error}"
            described = PeerLostError(text, [rank])
        else:
            reason = describe_exception(original(error))
            text = f"{self._label} failed: rank {rank} raised {reason}"
            described = AbortedError(text, [rank], reason)
        described.__cause__ = error
        return described


def _is_death(error: BaseException) -> bool:
    """An actor that passes on news of another's death is itself alive."""
    return isinstance(error, RayActorError) and not isinstance(error, RayTaskError)


def _is_echo(error: BaseException) -> bool:
    return isinstance(original(error), PeerLostError | AbortedError)


def ask(
    name: str,
    actors: Mapping[int, Any],
    function: Callable[..., Any],
    limit: Deadline,
    args_of: Callable[[int], Sequence[Any]] = lambda rank: (),
) -> list[Any]:
    """Run a function of this package in every actor, in time. A failure breaks no group."""

    def send() -> list[Any]:
        return [actor.__ray_call__.remote(function, *args_of(r)) for r, actor in actors.items()]

    def check() -> None:
        if limit.out_of_grace():
            raise GroupTimeoutError(
                f"{name} on an ActorGroup failed: timed out after {limit.seconds:g} s "
                "behind another thread's call, whose arguments are still being sent"
            )

    # Joining waits for the peers, so it must not cross another thread's collective.
    refs = _groups_in_driver.in_one_order(_groups_in_driver.involving(actors.values()), send, check)
    return GroupCall(name, actors, refs).result(limit)
