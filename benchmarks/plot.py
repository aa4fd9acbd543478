"""One picture of a comparison: our speed over each rival's, in a panel for each kind of work."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cases import Case
from benchmarks.report import Document
from stateless_pg.cli._bench.files import size_name

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#7b3294")
_COLUMNS = 4


def draw(results: Document, path: Path) -> None:
    panels: dict[str, list[Document]] = {}
    for one in results["targets"]:
        if one["ratio"] and not one["ceiling"] and (title := _title(one)):
            panels.setdefault(title, []).append(one)
    columns = max(1, min(_COLUMNS, len(panels)))
    rows = max(1, -(-len(panels) // columns))
    figure = Figure(figsize=(max(8, 4 * columns), 3.4 * rows + 0.6), layout="constrained")
    for number, (title, members) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_title(title, fontsize="medium")
        (_lines if members[0]["case"]["size"] else _points)(axes, members)
        axes.grid(alpha=0.25)
    place = results["hardware"]
    figure.suptitle(
        "The rival's time over ours: above 1, stateless-pg is faster. Bars span the rounds, "
        "and dotted lines leave the source unchanged.\n"
        f"{place['cpu']}, {place['cores']} cores"
    )
    figure.savefig(path, dpi=100)


def _title(one: Document) -> str | None:
    case, section = Case(**one["case"]), one["section"]
    if section == "crowded":
        return None
    if not case.size:
        return "objects of 200 B" if one["against"] != "vLLM's group" else None
    if section == "hosts":
        return f"two hosts of two ranks, against {one['against']}"
    work = case.operation + ' with backend="gloo"' * (one["library"] == "ours-gloo")
    work += ", CUDA" * (case.device == "cuda") + ", host side" * case.host_only
    return f"{work}, against {one['against']}"


def _spread(members: list[Document]) -> list[list[float]]:
    return [
        [max(0, one["ratio"] - min(one["round_ratios"])) for one in members],
        [max(0, max(one["round_ratios"]) - one["ratio"]) for one in members],
    ]


def _lines(axes: Axes, members: list[Document]) -> None:
    series: dict[tuple[str, bool], list[Document]] = {}
    for one in sorted(members, key=lambda one: (one["case"]["ranks"], one["case"]["size"])):
        case = Case(**one["case"])
        name = case.operation if case.hosts > 1 else f"{case.ranks} ranks"
        series.setdefault((name, case.unchanged), []).append(one)
    names = list(dict.fromkeys(name for name, _ in series))
    for (name, unchanged), own in series.items():
        axes.errorbar(
            [one["case"]["size"] for one in own],
            [one["ratio"] for one in own],
            _spread(own),
            fmt="s:" if unchanged else "o-",
            color=_COLOURS[names.index(name) % len(_COLOURS)],
            markerfacecolor="white" if unchanged else None,
            markersize=4,
            elinewidth=0.7,
            label=name + ", unchanged" * unchanged,
        )
    axes.axhline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    sizes = sorted({one["case"]["size"] for one in members})
    if len(sizes) > 4:
        sizes = [size for size in sizes if size in (8, 1 << 10, 1 << 16, 1 << 20, 1 << 26)]
    axes.set_xticks(sizes, list(map(size_name, sizes)), fontsize="small")
    axes.tick_params(axis="x", which="minor", bottom=False)
    if max(one["ratio"] for one in members) > 20:
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=0)
    axes.legend(fontsize="x-small", loc="lower right", ncols=2)


def _points(axes: Axes, members: list[Document]) -> None:
    labels = [
        f"{one['case']['operation']}, {one['case']['ranks']} ranks\nagainst {one['against']}"
        for one in members
    ]
    places = range(len(members))
    axes.errorbar([one["ratio"] for one in members], places, xerr=_spread(members), fmt="o")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log")
    axes.set_yticks(places, labels, fontsize="x-small")
    axes.invert_yaxis()
