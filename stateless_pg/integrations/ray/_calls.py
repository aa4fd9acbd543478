"""One call on several actors: gathering the results, and acting on the first failure."""

from __future__ import annotations

import concurrent.futures
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from stateless_pg._group.cause import describe_exception, name_ranks
from stateless_pg._group.deadline import SLICE, Deadline
from stateless_pg.errors import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    PeerLostError,
    StatelessError,
)
from stateless_pg.integrations.ray import _connections, _memberships
from stateless_pg.integrations.ray._connections import PATIENCE, Connection

#: The name of a method, or a function that takes the actor's instance first.
Method = str | Callable[..., Any]


def start(
    method: Method, actors: Mapping[int, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> GroupCall:
    """`actors` is by rank. A method that one of them lacks is refused before any is called."""
    if isinstance(method, str):
        name, targets = method, [getattr(actor, method) for actor in actors.values()]
    elif callable(method):
        name, args = getattr(method, "__name__", "a function"), (method, *args)
        targets = [actor.__ray_call__ for actor in actors.values()]
    else:
        raise TypeError(f"method must be a method's name or a function, not {method!r}")
    refs = [target.options(num_returns=1).remote(*args, **kwargs) for target in targets]
    # Taken now: a straggler's failure must not break a group that has been rebuilt since.
    return GroupCall(name, actors, refs, _connections.involving(actors.values()))


def original(error: BaseException) -> BaseException:
    """What the actor raised, without Ray's wrapping."""
    return error.cause if isinstance(error, RayTaskError) else error


class GroupCall:
    """A thread follows it until every actor has finished, whether or not anyone waits for it.

    An actor that raises has its groups among `at_stake` aborted.
    """

    def __init__(
        self,
        name: str,
        actors: Mapping[int, Any],
        refs: Sequence[Any],
        at_stake: Sequence[Connection] = (),
    ) -> None:
        self.future: Future[list[Any]] = Future()
        self.future.set_running_or_notify_cancel()
        self._label = f"{name} on an ActorGroup"
        self._actors = actors
        self._refs = refs
        self._ranks = {ref.future(): rank for ref, rank in zip(refs, actors, strict=True)}
        self._at_stake = at_stake
        self._failures: list[tuple[int, BaseException]] = []
        self._aborts: list[tuple[Future[Any], Deadline, list[Connection]]] = []
        threading.Thread(target=self._run, name="stateless-pg-ray-call", daemon=True).start()

    def result(self, deadline: Deadline) -> list[Any]:
        while not concurrent.futures.wait([self.future], SLICE).done:
            late = [rank for each, rank in self._ranks.items() if not each.done()]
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
        pending, inquest = set(self._ranks), None
        while pending or self._aborts:
            if not ray.is_initialized():
                raise ClosedError(f"{self._label} failed: Ray was shut down in this process")
            awaited = pending or {answer for answer, _, _ in self._aborts}
            done = concurrent.futures.wait(awaited, SLICE, FIRST_EXCEPTION).done & pending
            pending -= done
            for each in sorted(done, key=self._ranks.__getitem__):
                if error := each.exception():
                    self._note_failure(self._ranks[each], error)
            self._enforce_aborts()
            if self._failures and not self.future.done():
                inquest = inquest or Deadline(PATIENCE)
                rank, error = min(self._failures, key=lambda failure: _is_echo(failure[1]))
                # A peer's complaint can overtake the failure that it complains of.
                settled = not _is_echo(error) or not pending or inquest.passed()
                # Before the abort, the caller's next collective could pair with a peer's last.
                if settled and not self._aborts:
                    self.future.set_exception(self._describe(rank, error))
        if not self._failures:
            self.future.set_result([each.result() for each in self._ranks])

    def _note_failure(self, rank: int, error: BaseException) -> None:
        """Have the actor abort its groups. A dead one's peers hear from its lifelines."""
        self._failures.append((rank, error))
        actor = self._actors[rank]
        if not _is_death(error) and (own := [c for c in self._at_stake if actor in c.actors]):
            tokens, reason = [c.venue.token for c in own], describe_exception(original(error))
            answer = actor.__ray_call__.remote(_memberships.abort, tokens, reason).future()
            self._aborts.append((answer, Deadline(PATIENCE), own))

    def _enforce_aborts(self) -> None:
        """The actor may have gone on to a call that was queued, and be blocked in that."""
        waiting = [abort for abort in self._aborts if not abort[0].done()]
        self._aborts = []
        for answer, deadline, connections in waiting:
            if not deadline.passed():
                self._aborts.append((answer, deadline, connections))
                continue
            for connection in connections:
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
