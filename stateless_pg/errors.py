"""The errors of the failure contract. All of them survive pickling."""

from __future__ import annotations

from collections.abc import Iterable

__all__ = [
    "AbortedError",
    "ClosedError",
    "GroupTimeoutError",
    "MismatchError",
    "NcclError",
    "PeerLostError",
    "RendezvousError",
    "StatelessError",
]


class StatelessError(RuntimeError):
    """Base of this package's errors. `ranks` holds the ranks at fault, where they are known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class PeerLostError(StatelessError):
    """`ranks` exited, died, vanished or closed the group while the call needed them."""


class GroupTimeoutError(StatelessError, TimeoutError):
    """`ranks` had not done their part when the timeout ran out."""


class MismatchError(StatelessError):
    """Ranks made calls that do not go together. The message shows both."""


class AbortedError(StatelessError):
    """`rank` gave up on the group, for `reason`."""

    def __init__(self, message: str, ranks: Iterable[int] = (), reason: str = "") -> None:
        super().__init__(message, ranks)
        self.rank = self.ranks[0] if self.ranks else None
        self.reason = reason


class RendezvousError(StatelessError):
    """The group could not form."""


class NcclError(StatelessError):
    """The collective library failed or could not be loaded."""


class ClosedError(StatelessError):
    """This process closed the object, or inherited it through a fork."""
