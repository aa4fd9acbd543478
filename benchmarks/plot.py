"""One picture of a comparison: a panel for each operation and world size. Lower is faster."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.cases import OBJECT_OPERATIONS, Case
from benchmarks.report import Document
from benchmarks.targets import NAMES
from stateless_pg.cli._bench.files import size_name

_COLOURS = {
    "ours": "#d62728",
    "mpich": "#0072b2",
    "openmpi": "#56b4e9",
    "gloo": "#009e73",
    "vllm": "#e69f00",
    "nccl": "#7b3294",
    "copy": "#888888",
}
_COLUMNS = 4


def draw(results: Document, path: Path) -> None:
    panels: dict[str, list[Document]] = {}
    for one in sorted(results["figures"], key=_position):
        if one["case"]["dtype"] == "float32":
            panels.setdefault(_title(Case(**one["case"])), []).append(one)
    columns = min(_COLUMNS, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(8, 3.7 * columns), 3 * rows + 1), layout="constrained")
    for number, (title, members) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, yscale="log")
        axes.set_title(title, fontsize="medium")
        (_lines if members[0]["case"]["size"] else _bars)(axes, members)
        axes.grid(axis="y", alpha=0.3)
        axes.set_axisbelow(True)
        axes.set_ylabel("µs a call" if (number - 1) % columns == 0 else "")
    keys = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        keys = dict(zip(labels, handles, strict=True)) | keys
    labels = [name for name in NAMES.values() if name in keys]
    figure.legend([keys[name] for name in labels], labels, loc="outside lower center", ncols=7)
    place = results["hardware"]
    figure.suptitle(
        f"Median time on the slowest rank; lower is faster\n{place['cpu']}, {place['cores']} cores"
    )
    figure.savefig(path, dpi=110)


def _position(one: Document) -> tuple[object, ...]:
    case = Case(**one["case"])
    objects = case.operation in OBJECT_OPERATIONS
    return case.device, objects, case.operation != "all_reduce", case.operation, case[1:3]


def _title(case: Case) -> str:
    if case.operation in OBJECT_OPERATIONS:
        return f"objects, {case.ranks} ranks"
    where = ", host side" if case.host_only else ", CUDA" if case.device == "cuda" else ""
    return f"{case.operation}, {case.ranks} ranks{where}"


def _lines(axes: Axes, members: list[Document]) -> None:
    for library, colour in _COLOURS.items():
        if own := [one for one in members if one["library"] == library]:
            sizes, rounds = [one["case"]["size"] for one in own], [one["rounds_us"] for one in own]
            axes.plot(
                sizes,
                [one["median_us"] for one in own],
                "--" if library == "copy" else "o-",
                color=colour,
                markersize=4,
                linewidth=2.2 if library == "ours" else 1.3,
                label=NAMES[library],
            )
            low, high = list(map(min, rounds)), list(map(max, rounds))
            axes.fill_between(sizes, low, high, color=colour, alpha=0.15, linewidth=0)
    axes.set_xscale("log", base=2)
    sizes = sorted({one["case"]["size"] for one in members})
    if len(sizes) > 5:
        sizes = [size for size in sizes if size in (8, 1 << 10, 1 << 16, 1 << 20, 1 << 26)]
    axes.set_xticks(sizes, list(map(size_name, sizes)), fontsize="small")
    axes.tick_params(axis="x", which="minor", bottom=False)


def _bars(axes: Axes, members: list[Document]) -> None:
    operations = list(dict.fromkeys(one["case"]["operation"] for one in members))
    for one in members:
        library, median = one["library"], one["median_us"]
        place = operations.index(one["case"]["operation"]) + (-0.2 if library == "ours" else 0.2)
        spread = [[median - min(one["rounds_us"])], [max(one["rounds_us"]) - median]]
        axes.bar(place, median, 0.38, yerr=spread, color=_COLOURS[library], label=NAMES[library])
    axes.set_xticks(range(len(operations)), operations, fontsize="small")
    axes.set_ylim(bottom=min(one["median_us"] for one in members) / 10)
