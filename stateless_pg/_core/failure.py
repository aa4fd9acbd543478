"""Why a group failed, in a form that travels, so that every member raises the same error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from stateless_pg import errors
from stateless_pg._core.text import clip, describe_exception, name_ranks

_ERRORS: dict[str, type[errors.StatelessError]] = {
    "aborted": errors.AbortedError,
    "closed": errors.ClosedError,
    "corrupt": errors.StatelessError,
    "lost": errors.PeerLostError,
    "mismatch": errors.MismatchError,
    "nccl": errors.NcclError,
    "rendezvous": errors.RendezvousError,
    "timeout": errors.GroupTimeoutError,
}
KINDS = tuple(_ERRORS)
#: The `reason` of a cause that is the loss of the server, as against that of a rank.
SERVER_LOST = "server"


class Cause(NamedTuple):
    kind: str
    text: str
    ranks: Sequence[int] = ()
    reason: str = ""

    def error(self, call: str, where: str) -> errors.StatelessError:
        message = f"{call} on {where} failed: {self.text}"
        if self.kind == "aborted":
            return errors.AbortedError(message, self.ranks, self.reason)
        return _ERRORS[self.kind](message, self.ranks)

    def to_wire(self) -> list[Any]:
        return [self.kind, clip(self.text), list(self.ranks), clip(self.reason)]

    @staticmethod
    def from_wire(fields: object) -> Cause:
        match fields:
            case [str(kind), str(text), list(ranks), str(reason)] if kind in _ERRORS and all(
                type(rank) is int for rank in ranks
            ):
                return Cause(kind, text, tuple(ranks), reason)
        raise ValueError("malformed cause")


CLOSED = Cause("closed", "the group was closed in this process; make a new one")
FORKED = Cause("closed", "this process is a fork of the one that made it; make a new one here")
EXITING = Cause("closed", "this process is exiting, and has closed its groups")


class Failure(Exception):
    """Carries a cause up to the public call, which knows the operation and the group to name."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(cause.text)
        self.cause = cause


def aborted(rank: int | None, reason: str) -> Cause:
    if rank is None:
        return Cause("aborted", f"a member that had no rank yet gave up: {reason}", (), reason)
    return Cause("aborted", f"rank {rank} aborted the group: {reason}", (rank,), reason)


def signed(cause: Cause, sender: int | None) -> Cause:
    """An abort that names no rank is its sender's."""
    return aborted(sender, cause.reason) if cause.kind == "aborted" and not cause.ranks else cause


def server_lost(what: str, hosts: Sequence[int], advice: str = "") -> Cause:
    return Cause("lost", f"{what}, which ends every group on it{advice}", hosts, SERVER_LOST)


def timed_out(rank: int, call: str, seconds: float, missing: Sequence[int]) -> Cause:
    text = f"rank {rank} timed out after {seconds:g} s in {call}: "
    if missing:
        text += f"{name_ranks(missing)} did not arrive; still connected, so late, stuck or frozen"
    else:
        text += "every rank made the call, so check that they agree on it, or raise the timeout"
    return Cause("timeout", text, missing)


def overlapped(rank: int, calls: str) -> Cause:
    """It fails the pending call too, which a peer may have paired with the other thread's."""
    text = (
        f"two threads of rank {rank} made {calls} at once, and other ranks cannot tell which is "
        "which; make them from one thread, or give each thread a subgroup"
    )
    return Cause("mismatch", text, (rank,))


def after_refusals(call: str, count: int) -> str:
    """What the ranks compare in place of `call`, so that it pairs only with its like."""
    return f"{call} after {count} refused call{'s' * (count > 1)}"


def abort_reason(error: BaseException | None) -> str | None:
    """What to tell the peers of leaving a block by `error`, or None if that is a normal end."""
    if error is None or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    return describe_exception(error)


class Malformed(ValueError):
    """A message was taken and cannot be read: it was damaged, or a signal's handler raised."""
