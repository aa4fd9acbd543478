"""This process's limit on open descriptors, and what to say when it is too low."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import resource
import sys

from stateless_pg._core.failure import Cause

#: A member's two connections, and their other ends if the server is in the same process.
PER_MEMBER = 4
#: For the server itself, and for the rest of the program.
SPARE = 64


class Reserve:
    """One descriptor held back, with which a server that has no other can still say so."""

    def __init__(self) -> None:
        self._held: io.FileIO | None = None
        self.refill()

    def refill(self) -> None:
        if self._held is None:
            with contextlib.suppress(OSError):
                self._held = io.FileIO(os.devnull)

    def release(self) -> bool:
        """Whether it was held."""
        held, self._held = self._held, None
        if held is not None:
            held.close()
        return held is not None


def limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft > 0 else sys.maxsize


def free() -> int:
    """How many more can be opened. Without /proc, that is taken to be the limit."""
    try:
        return limit() - len(os.listdir("/proc/self/fd")) + 1
    except OSError as error:
        return 0 if ran_out(error) else limit()


def any_free() -> bool:
    """Unlike `free`, it takes no longer with more open."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return not ran_out(error)
    return True


def ran_out(error: OSError) -> bool:
    return error.errno == errno.EMFILE


def shortage(whose: str, its_limit: int, wanted: int, rank: int | None = None) -> Cause:
    """The advice leaves room for `wanted` more, even if every one allowed now is in use."""
    enough = its_limit + max(its_limit, wanted + SPARE)
    text = (
        f"{whose} process may open only {its_limit} descriptors, which is too few; "
        f"raise that to {enough} or more (ulimit -n)"
    )
    return Cause("rendezvous", text, () if rank is None else (rank,))


def own_shortage(wanted: int = 0) -> Cause:
    return shortage("this", limit(), wanted)
