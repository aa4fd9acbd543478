"""The files of `--json` and `--plot`."""

from __future__ import annotations

import itertools
import json
import os
from pathlib import Path
from typing import Any


def check(json_file: Path | None, plot_file: Path | None) -> None:
    """Refuse now what would otherwise fail once everything has been measured."""
    for flag, path in (("--json", json_file), ("--plot", plot_file)):
        if path and (path.is_dir() or not _writable(path)):
            raise ValueError(f"{flag}: cannot write to {path}")
    if plot_file:
        try:
            from matplotlib.backend_bases import FigureCanvasBase
        except ImportError:
            raise ValueError("--plot needs matplotlib; in a clone: pip install '.[plot]'") from None
        if plot_file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise ValueError(f"--plot: {plot_file} must end in a format such as .png or .svg")


def write(report: dict[str, Any], json_file: Path | None, plot_file: Path | None) -> None:
    if json_file:
        json_file.write_text(json.dumps(report, indent=2) + "\n")
    if plot_file:
        _plot(report, plot_file)


def size_name(size: float) -> str:
    power = min(3, (max(1, int(size)).bit_length() - 1) // 10)
    return f"{size / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _writable(path: Path) -> bool:
    return path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)


def _plot(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    latency, bandwidth = figure.subplots(1, 2)
    series = itertools.groupby(report["rows"], lambda row: (row["type"], row["redop"]))
    for (dtype, op), members in series:
        rows = list(members)
        sizes, label = [row["size"] for row in rows], f"{dtype} {op}".removesuffix(" none")
        latency.plot(sizes, [row["time_us"] for row in rows], "o-", markersize=4, label=label)
        bandwidth.plot(sizes, [row["busbw_gb_s"] for row in rows], "o-", markersize=4)
    latency.set(yscale="log", ylabel="time of a call (µs)")
    bandwidth.set(ylim=(0, None), ylabel="bus bandwidth (GB/s)")
    for axes in (latency, bandwidth):
        axes.set_xscale("log", base=2)
        axes.set_xlabel("size")
        axes.tick_params(axis="x", labelrotation=30)
        axes.xaxis.set_major_formatter(lambda size, _: size_name(size))
        axes.grid(alpha=0.3)
    latency.legend(fontsize="small", ncols=1 + len(latency.lines) // 15)
    place = report["hardware"][0]
    figure.suptitle(f"{report['title']}\n{place['gpu'] or place['cpu']}")
    figure.savefig(path, dpi=130)
