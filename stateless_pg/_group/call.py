"""The frame of a public call."""

from __future__ import annotations

from stateless_pg._group.cause import Failure, describe_exception
from stateless_pg._group.member import Member


class Call:
    """Names the call and the group in its error, and tells the member's peers of a Ctrl-C."""

    __slots__ = ("label", "member", "name")

    def __init__(self, name: str, label: str, member: Member | None = None) -> None:
        self.name = name
        self.label = label
        self.member = member

    def __enter__(self) -> None:
        if self.member and (cause := self.member.lifeline.cause):
            raise cause.error(self.name, self.label)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, Failure):
            raise error.cause.error(self.name, self.label) from error.__cause__
        if error and self.member and not isinstance(error, Exception):
            self.member.abort(describe_exception(error))
