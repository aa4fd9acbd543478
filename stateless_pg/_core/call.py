"""The frame of a public call."""

from __future__ import annotations

import threading
from typing import Protocol

from stateless_pg._core.callers import Told
from stateless_pg._core.failure import EXITING, Cause, Failure, Malformed
from stateless_pg._core.text import describe_exception
from stateless_pg.errors import StatelessError

#: A bad argument or object, or an inner call's error. Any other may have landed anywhere.
_HARMLESS = (ValueError, TypeError, MemoryError, StatelessError)


class Breakable(Protocol):
    """A member of a group."""

    told: Told

    @property
    def cause(self) -> Cause | None: ...

    def abort(self, reason: str) -> None: ...


class Call:
    """Names the call and the group in its error, and tells the member's peers of an interrupt."""

    __slots__ = ("label", "member", "name")

    def __init__(self, name: str, label: str, member: Breakable | None = None) -> None:
        self.name = name
        self.label = label
        self.member = member

    def __enter__(self) -> None:
        if self.member and (cause := self.member.cause):
            self.member.told.note()
            raise public_error(cause, self.name, self.label)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None:
            self.failed(error)

    def failed(self, error: BaseException) -> None:
        """For an `except` clause, which unlike `with` costs a call nothing until it fails."""
        if self.member and self.member.cause and isinstance(error, Failure | StatelessError):
            self.member.told.note()
        if isinstance(error, Failure):
            raise public_error(error.cause, self.name, self.label) from error.__cause__
        if self.member and (isinstance(error, Malformed) or not isinstance(error, _HARMLESS)):
            self.member.abort(describe_exception(error))


def public_error(cause: Cause, call: str, where: str) -> BaseException:
    # An exit ends daemon threads in silence. Any other exception would print a traceback.
    if cause is EXITING and threading.current_thread().daemon:
        return SystemExit()
    return cause.error(call, where)
