"""Running a call so that, if it raises, the actor aborts its groups before the call ends.

Any later, and a call that is queued behind it could pair with the collective its peers are in.
A call that Ray fails before its method starts runs none of this, so the next one must notice.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ray.exceptions import RayTaskError

from stateless_pg._core.failure import abort_reason
from stateless_pg.integrations.ray import _groups_in_actor, _uses
from stateless_pg.integrations.ray._groups_in_actor import Ticket

#: The name of a method, or a function that takes the actor's instance first.
Method = str | Callable[..., Any]

_MARK = "_stateless_pg_aborted"

_turns = itertools.count(1)


class Traits(NamedTuple):
    """What Ray would see to in a direct call of a method, and an actor's handle does not tell."""

    signature: inspect.Signature | None = None
    is_async: bool = False
    concurrency_group: str | None = None


def survey(actor: object) -> dict[str, Traits]:
    """In the actor: its methods, by name."""
    found = {}
    for name, _ in inspect.getmembers(type(actor), _is_method):
        method = getattr(actor, name, None)
        group = getattr(method, "__ray_concurrency_group__", None)
        found[name] = Traits(_bare_signature(method), inspect.iscoroutinefunction(method), group)
    return found


def _is_method(member: object) -> bool:
    """Not `isroutine`, which takes in cached properties: looking at one would run it."""
    return inspect.isfunction(member) or inspect.ismethod(member)


def _bare_signature(method: Any) -> inspect.Signature | None:
    """Without annotations or the defaults' values, which the driver might fail to unpickle."""
    try:
        parameters = inspect.signature(method).parameters.values()
    except (TypeError, ValueError):
        return None
    return inspect.Signature(
        [
            each.replace(
                annotation=each.empty, default=each.empty if each.default is each.empty else None
            )
            for each in parameters
        ]
    )


class _Request(NamedTuple):
    method: Method
    tickets: Sequence[Ticket]
    #: Their values come last. All travel as positional arguments, so Ray resolves object refs.
    keywords: Sequence[str]
    turn: int

    def run(self, actor: object, values: Sequence[Any]) -> Any:
        _groups_in_actor.admit(self.tickets)
        count = len(values) - len(self.keywords)
        args, kwargs = values[:count], dict(zip(self.keywords, values[count:], strict=True))
        if isinstance(self.method, str):
            return getattr(actor, self.method)(*args, **kwargs)
        return self.method(actor, *args, **kwargs)


def keeps_order(actor: Any, traits: Traits) -> bool:
    """Whether Ray starts such calls as they were sent: not so in async or threaded actors."""
    return actor._ray_allow_out_of_order_execution is False and traits.concurrency_group is None


def send(
    actor: Any,
    method: Method,
    traits: Traits,
    tickets: Sequence[Ticket],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """On the driver: make the call, and return a ref or a generator of one ref."""
    runner, returns = (_await, "streaming") if traits.is_async else (_run, 1)
    request = _Request(method, tickets, list(kwargs), next(_turns))
    # What `options(...).remote` calls. `options` lets only generator methods stream.
    return actor.__ray_call__._remote(
        (runner, request, *args, *kwargs.values()),
        num_returns=returns,
        concurrency_group=traits.concurrency_group,
        # A call that ran again in one member would pair with its peers' next.
        max_task_retries=0 if tickets else None,
    )


def _run(actor: object, request: _Request, *values: Any) -> Any:
    with _aborting(request.tickets), _uses.running(request.turn):
        return request.run(actor, values)


async def _await(actor: object, request: _Request, *values: Any) -> AsyncIterator[Any]:
    """`__ray_call__` does not await a coroutine, but Ray does drive a generator that it returns."""
    with _aborting(request.tickets), _uses.running(request.turn):
        result = await request.run(actor, values)
    yield result


@contextlib.contextmanager
def _aborting(tickets: Sequence[Ticket]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if reason := abort_reason(original(error)):
            _groups_in_actor.abort([each.token for each in tickets], reason)
            vars(original(error))[_MARK] = True
        raise


def has_aborted(error: BaseException) -> bool:
    """False if Ray failed the call outside the method, as for an argument it cannot unpickle."""
    return _MARK in vars(original(error))


def original(error: BaseException) -> BaseException:
    """What the actor raised, without Ray's wrapping."""
    return error.cause if isinstance(error, RayTaskError) else error
