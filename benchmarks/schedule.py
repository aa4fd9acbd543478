"""Chooses each library's best setting, then measures the libraries in turn, round after round."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.cases import OBJECT_OPERATIONS, Case, Cell, Request, Setting
from benchmarks.targets import MPIS
from benchmarks.team import Team
from tests.support.namespaces import Network

#: A burst's buffers stay within this many bytes, and so in the cache, where a size allows.
_BURST_BYTES = 1 << 20
_LONGEST_BURST = {"cpu": 200, "cuda": 20}
_FEWEST_BURSTS = 2
_FEWEST_OBJECT_CALLS = 2
_MOST_TO_BIND = 4


class Effort(NamedTuple):
    rounds: int
    #: About how long one library spends on one case in one round.
    seconds: float
    #: None tries both.
    in_place: bool | None = None
    bound: bool | None = None


@dataclass
class Figure:
    request: Request
    #: Each round's median over its bursts, in seconds a call.
    rounds: list[float] = field(default_factory=list)
    #: The most, in any round, that crossed between the hosts for each call.
    link_bytes: float = 0.0

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


def measure(cells: Iterable[Cell], effort: Effort) -> tuple[dict[Cell, Figure], dict[str, str]]:
    """The figures, and the versions of the libraries. One world's processes live at a time."""
    worlds: dict[tuple[str, int, int, int | None], list[Cell]] = {}
    for cell in sorted(set(cells)):
        case = cell.case
        worlds.setdefault((case.device, case.hosts, case.ranks, case.cores), []).append(cell)
    figures: dict[Cell, Figure] = {}
    versions: dict[str, str] = {}
    for (device, count, ranks, _), members in sorted(worlds.items(), key=lambda item: item[0][:3]):
        began = time.monotonic()
        where = f"{count} hosts" if count > 1 else device
        print(f"{ranks} ranks, {where}: {len(members)} figures", file=sys.stderr, flush=True)
        with contextlib.ExitStack() as cleanup:
            teams, hosts = {}, cleanup.enter_context(Network(count)) if count > 1 else []
            for library in dict.fromkeys(cell.library for cell in members):
                teams[library] = Team(library, members[0].case, hosts)
                cleanup.callback(teams[library].close)
                versions |= teams[library].connect()
            figures |= _interleave(members, teams, effort)
        print(f"  took {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
    return figures, versions


def _interleave(cells: list[Cell], teams: dict[str, Team], effort: Effort) -> dict[Cell, Figure]:
    # Those that are compared run next to each other, and every other round runs backwards.
    order = sorted(cells, key=lambda cell: (cell.case.operation, cell.case.size, cell.case[3:]))
    figures = {cell: Figure(_best_request(teams[cell.library], cell, effort)) for cell in order}
    for number in range(effort.rounds):
        for cell in order[:: -1 if number % 2 else 1]:
            team, figure = teams[cell.library], figures[cell]
            figure.rounds.append(statistics.median(team.measure(figure.request)))
            figure.link_bytes = max(figure.link_bytes, team.link_bytes)
    return figures


def _best_request(team: Team, cell: Cell, effort: Effort) -> Request:
    """These trials also warm the library up. None of their times is reported."""
    case, settings = cell.case, _settings(cell, effort)
    probe = Request(case, settings[0], 1, _calls(case, effort.seconds, effort.seconds))
    team.measure(probe)
    if case.size > _BURST_BYTES and case.device == "cpu":  # one call fills a turn
        return min(
            (probe._replace(setting=one) for one in settings),
            key=lambda request: team.measure(request)[0] if len(settings) > 1 else 0,
        )._replace(bursts=_FEWEST_BURSTS)
    calls = _calls(case, team.measure(probe)[0], effort.seconds)
    began = time.monotonic()
    team.measure(probe._replace(calls=calls))
    bursts = int(effort.seconds / (time.monotonic() - began) * (1 + case.unchanged))
    requests = [Request(case, one, max(_FEWEST_BURSTS, bursts), calls) for one in settings]
    if len(requests) == 1:
        return requests[0]
    return min(requests, key=lambda request: statistics.median_low(team.measure(request)))


def _calls(case: Case, seconds_a_call: float, seconds: float) -> int:
    most = min(_LONGEST_BURST[case.device], _BURST_BYTES // max(1, case.size))
    if case.device == "cuda":
        return _LONGEST_BURST["cuda"] if case.size <= _BURST_BYTES else 2
    calls = max(1, min(most, int(seconds / seconds_a_call)))
    if case.operation == "broadcast_obj":  # every rank is the root equally often
        return max(1, calls // case.ranks) * case.ranks
    return max(calls, _FEWEST_OBJECT_CALLS) if case.operation in OBJECT_OPERATIONS else calls


def _settings(cell: Cell, effort: Effort) -> list[Setting]:
    def either(forced: bool | None) -> tuple[bool, ...]:
        return (True, False) if forced is None else (forced,)

    operation, places, bindings = cell.case.operation, either(effort.in_place), either(effort.bound)
    if cell.library in ("gloo", "nccl") or operation in ("broadcast", *OBJECT_OPERATIONS):
        places = (True,)
    elif cell.library == "copy" or cell.case.unchanged:
        places = (False,)
    may_spin = cell.library in (*MPIS, "queue", "ours") and cell.case.ranks <= _MOST_TO_BIND
    if (operation in OBJECT_OPERATIONS and not may_spin) or cell.case.device == "cuda":
        bindings = (bool(effort.bound),)  # these ranks wait asleep, or leave it to the GPU
    return [Setting(*pair) for pair in itertools.product(places, bindings)]
