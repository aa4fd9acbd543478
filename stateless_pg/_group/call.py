"""The frame of a public call."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from stateless_pg._group.cause import EXITING, Cause, Failure, describe_exception
from stateless_pg._group.codec import Malformed
from stateless_pg._group.member import Member
from stateless_pg.errors import StatelessError

#: A bad argument or object, or an inner call's error. Any other is a Ctrl-C or a signal handler's,
#: which may have landed anywhere, even between taking a lock and the `try` that releases it.
_HARMLESS = (ValueError, TypeError, MemoryError, StatelessError)

_Method = TypeVar("_Method", bound=Callable[..., Any])


class Call:
    """Names the call and the group in its error, and tells the member's peers of an interrupt."""

    __slots__ = ("label", "member", "name")

    def __init__(self, name: str, label: str, member: Member | None = None) -> None:
        self.name = name
        self.label = label
        self.member = member

    def __enter__(self) -> None:
        if self.member and (cause := self.member.lifeline.cause):
            self.member.lifeline.told.note()
            raise public_error(cause, self.name, self.label)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self.failed(error)

    def failed(self, error: BaseException) -> None:
        """For an `except` clause, which unlike `with` costs a call nothing until it fails."""
        if (
            self.member
            and self.member.lifeline.cause
            and isinstance(error, Failure | StatelessError)
        ):
            self.member.lifeline.told.note()
        if isinstance(error, Failure):
            raise public_error(error.cause, self.name, self.label) from error.__cause__
        if self.member and (isinstance(error, Malformed) or not isinstance(error, _HARMLESS)):
            self.member.abort(describe_exception(error))


def collective(method: _Method) -> _Method:
    """Marks a group's collective. If it raises before it has begun, the next one says so.

    Two threads must not be in it at once, even while one is still encoding.
    """

    @functools.wraps(method)
    def counted(group: Any, *arguments: Any, **options: Any) -> Any:
        member: Member = group._member
        begun, own = member.collectives, threading.get_ident()
        try:
            if member.claim.setdefault(None, own) != own:
                with Call(method.__name__, member.label, member):
                    raise member.no_turn()
            return method(group, *arguments, **options)
        except Exception:
            member.refused += member.collectives == begun
            raise
        finally:
            if member.claim.get(None) == own:
                member.claim.clear()

    return cast(_Method, counted)


def public_error(cause: Cause, call: str, where: str) -> BaseException:
    # An exit ends daemon threads in silence. Any other exception would print a traceback.
    if cause is EXITING and threading.current_thread().daemon:
        return SystemExit()
    return cause.error(call, where)
