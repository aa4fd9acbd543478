"""Asks the server of `run_ranks` who is waiting for whom."""

from __future__ import annotations

import logging
from collections import defaultdict
from typing import Any

from stateless_pg._core.deadline import Deadline
from stateless_pg._core.text import name_ranks
from stateless_pg._group import server_status
from stateless_pg.errors import StatelessError

#: A wait this long may be a hang, so the user is told where to ask about it.
_SUSPECT_SECONDS = 10.0
_ANSWER_SECONDS = 2.0
_log = logging.getLogger("stateless_pg.testing")


class Lookout:
    def __init__(self, address: str) -> None:
        self._address = address
        self._next: Deadline | None = Deadline(_SUSPECT_SECONDS)

    def check(self) -> None:
        """Warn of the first long wait. Cheap until it is time to ask."""
        if self._next is None or not self._next.passed():
            return
        self._next = Deadline(_SUSPECT_SECONDS / 10)
        if waits := self.waits(_SUSPECT_SECONDS):
            self._next = None
            _log.warning(
                "run_ranks may be stuck; to look, run `stateless-pg status %s`\n%s",
                self._address,
                "\n".join(waits),
            )

    def waits(self, at_least: float = 0) -> list[str]:
        """A line for each group in which a rank has waited that many seconds."""
        try:
            groups = server_status(self._address, _ANSWER_SECONDS)
        except StatelessError:  # it must not hide the hang that it was to explain
            return []
        return [line for group in groups if (line := _describe(group, at_least))]


def _describe(group: dict[str, Any], at_least: float) -> str | None:
    waits = [(member["rank"], wait) for member in group["members"] for wait in member["waiting"]]
    if not any(wait["seconds"] >= at_least for _, wait in waits):
        return None
    callers: defaultdict[str, list[int]] = defaultdict(list)
    for rank, wait in waits:
        callers[wait["call"]] += [] if rank is None else [rank]
    calls = [f"{name_ranks(ranks) if ranks else 'a member'} in {c}" for c, ranks in callers.items()]
    missing = f"; waiting for {name_ranks(group['missing'])}" if group["missing"] else ""
    return f'group "{group["name"]}": {", ".join(calls)}{missing}'
