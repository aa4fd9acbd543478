"""The results as a JSON document, and that document as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from benchmarks.cases import Case, Cell
from benchmarks.schedule import Effort, Figure
from benchmarks.targets import LINK_CEILING, NAMES, Target, is_headline, least_link_bytes
from stateless_pg.cli._bench import machine
from stateless_pg.cli._bench.files import size_name

FORMAT_VERSION = 1

Document = dict[str, Any]


def document(
    targets: Iterable[Target],
    figures: Mapping[Cell, Figure],
    versions: dict[str, str],
    effort: Effort,
) -> Document:
    return {
        "format": "stateless-pg comparison",
        "version": FORMAT_VERSION,
        "date": machine.now(),
        "hardware": machine.hardware(torch.device("cpu")),
        "versions": machine.versions(with_cuda=False) | versions,
        "rounds": effort.rounds,
        "targets": [_verdict(target, figures) for target in targets],
        "figures": [_figure(cell, figure) for cell, figure in figures.items()],
    }


def merged(earlier: Document, later: Document) -> Document:
    """A ratio is still of one run, as each target keeps the times that it was judged by."""

    def join(key: str, *names: str) -> list[Document]:
        rows = (*earlier[key], *later[key])
        return list({repr([row[name] for name in names]): row for row in rows}.values())

    return later | {
        "versions": earlier["versions"] | later["versions"],
        "targets": join("targets", "section", "case", "against", "library"),
        "figures": join("figures", "case", "library"),
    }


def markdown(results: Document) -> str:
    place = results["hardware"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    judged = [target["met"] for target in results["targets"] if target["met"] is not None]
    heading = ["Work", "Ranks", "Size", "Against", "Ours (µs)", "Theirs (µs)", "Ratio"]
    return "\n\n".join(
        [
            f"{place['cpu']}, {place['cores']} cores, {place['system']}. {versions}.",
            "## Headlines",
            _table(
                ["Work", "Ranks", "Against", *heading[4:6], "Speed", "Range", "Target"],
                (_headline(one) for one in results["targets"] if one["headline"] and one["ratio"]),
            ),
            "## Targets",
            f"{sum(judged)} of {len(judged)} targets are met. A ratio is one of medians over "
            f"{results['rounds']} rounds; its range is that of the single rounds' ratios.",
            _table([*heading, "Range", "Target", "Result"], map(_target_row, results["targets"])),
            "## Medians",
            "Microseconds a call on the slowest rank, with the fastest and slowest round. The "
            "setting chosen is `i` in place or `o` out of place, and `b` if bound to cores.",
            _medians(results["figures"]) + "\n",
        ]
    )


def _figure(cell: Cell, figure: Figure) -> Document:
    return {
        "case": cell.case._asdict(),
        "library": cell.library,
        **figure.request.setting._asdict(),
        "bursts": figure.request.bursts,
        "calls": figure.request.calls,
        "median_us": figure.median * 1e6,
        "rounds_us": [seconds * 1e6 for seconds in figure.rounds],
        "link_bytes": figure.link_bytes if cell.case.hosts > 1 else None,
    }


def _verdict(target: Target, figures: Mapping[Cell, Figure]) -> Document:
    verdict = {
        "section": target.section,
        "case": target.case._asdict(),
        "against": target.against,
        "goal": target.goal,
        "ceiling": target.ceiling,
        "every_round": target.every_round,
        "library": target.library,
        "headline": is_headline(target),
        "link_ratio": None,
    }
    verdict |= dict.fromkeys(("ours_us", "rival", "rival_us", "ratio", "round_ratios", "met"))
    ours = figures.get(target.ours)
    rivals = [cell for cell in target.rivals if cell in figures]
    if ours:
        verdict["ours_us"] = ours.median * 1e6
        if target.case.hosts > 1:
            verdict["link_ratio"] = ours.link_bytes / least_link_bytes(target.case)
    if not (ours and rivals):
        return verdict
    rival = min(rivals, key=lambda cell: figures[cell].median)
    over, under = (ours, figures[rival]) if target.ceiling else (figures[rival], ours)
    ratio = statistics.median(over.rounds) / statistics.median(under.rounds)
    ratios = [a / b for a, b in zip(over.rounds, under.rounds, strict=True)]
    # Beating some MPIs says nothing about the fastest.
    if target.goal is not None and len(rivals) == len(target.rivals):
        judged = min(ratio, *ratios) if target.every_round else ratio
        fast = judged <= target.goal if target.ceiling else judged >= target.goal
        verdict["met"] = fast and (verdict["link_ratio"] or 0) <= LINK_CEILING
    return verdict | {
        "rival": rival.library,
        "rival_us": figures[rival].median * 1e6,
        "ratio": ratio,
        "round_ratios": ratios,
    }


def _target_row(target: Document) -> list[str]:
    against, ratios, goal = target["against"], target["round_ratios"], target["goal"]
    if target["rival"] not in (None, "ours") and against != NAMES[target["rival"]]:
        against += f" ({NAMES[target['rival']]})"
    unit, sign = ("its time", "≤") if target["ceiling"] else ("its speed", "≥")
    unjudged = "" if goal is None else "not measured"
    work, ranks, size = _describe(Case(**target["case"]))
    result = {True: "met", False: "**missed**", None: unjudged}[target["met"]]
    if link := target["link_ratio"]:
        result += f"; {link:.2f}x the least bytes"
    return [
        work + ', `backend="gloo"`' * (target["library"] == "ours-gloo"),
        ranks,
        size,
        against,
        _number(target["ours_us"]),
        _number(target["rival_us"]),
        f"{_number(target['ratio'])}x {unit}" if ratios else "",
        _range(ratios) if ratios else "",
        "" if goal is None else f"{sign} {goal:g}" + " in every round" * target["every_round"],
        result,
    ]


def _headline(target: Document) -> list[str]:
    """As docs/performance.md has it."""
    work, ranks, size, _, ours, theirs, _, spread, _, _ = _target_row(target)
    work = work.replace(", float32", "").replace(", one root", "") + f", {size}" * bool(size)
    goal = "" if target["goal"] is None else f"{target['goal']:g}"
    goal += ", **missed**" * (target["met"] is False)
    rival, ratio = NAMES[target["rival"]], _number(target["ratio"])
    return [work, ranks, rival, ours, theirs, ratio, spread, goal]


def _medians(figures: list[Document]) -> str:
    libraries = [name for name in NAMES if any(one["library"] == name for one in figures)]
    rows: dict[Case, dict[str, str]] = {}
    for one in figures:
        case = Case(**one["case"])
        setting = ("i" if one["in_place"] else "o") * bool(case.size) + "b" * one["bound"]
        text = f"{_number(one['median_us'])} ({_range(one['rounds_us'])}) {setting}"
        rows.setdefault(case, {})[one["library"]] = text.strip()
    order = sorted(rows, key=lambda case: (_describe(case)[0], case.hosts, case.ranks, case.size))
    return _table(
        ["Work", "Ranks", "Size", *(NAMES[name] for name in libraries)],
        ([*_describe(case), *(rows[case].get(name, "") for name in libraries)] for case in order),
    )


def _describe(case: Case) -> list[str]:
    work = f"`{case.operation}`" + (f", {case.dtype}" if case.size else "")
    if case.device == "cuda":
        work += ", CUDA, host side" if case.host_only else ", CUDA"
    work += ", source unchanged" * case.unchanged + ", one root" * case.one_root
    ranks = f"{case.ranks} on {case.cores} cores" if case.cores else str(case.ranks)
    ranks += f" on {case.hosts} hosts" * (case.hosts > 1)
    return [work, ranks, size_name(case.size) if case.size else ""]


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _range(values: Sequence[float]) -> str:
    return f"{_number(min(values))} to {_number(max(values))}"


def _table(heading: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))
