"""Where the trainer listens for the servers' workers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from stateless_pg._os.address import Endpoint, parse_host, parse_port


class Place(NamedTuple):
    #: What the workers dial.
    host: str | None
    port: int
    bind_host: str | None

    @classmethod
    def parse(cls, host: str | None, port: int | str, bind_host: str | None) -> Place:
        shown, bound = (each if each is None else parse_host(each) for each in (host, bind_host))
        if shown in ("0.0.0.0", "::"):
            shown, bound = None, bound or shown  # the workers cannot dial a wildcard
        return cls(shown, parse_port(port), bound)

    def hosts(self, own: Iterable[Endpoint]) -> tuple[str, str]:
        """What to dial, and what to bind. `own` are this host's ends of its ways to the peers."""
        shown = self.host or min(own, key=lambda each: each.is_loopback).numeric_host()
        return shown, self.bind_host or shown
