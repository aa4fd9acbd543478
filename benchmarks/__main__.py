"""Measure stateless-pg beside the other libraries that run on this machine."""

from __future__ import annotations

import argparse
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import launch, report, schedule, seal
from benchmarks.targets import MPIS, NAMES, Target, every_target, is_headline
from benchmarks.team import BenchmarkError
from stateless_pg._comm import cuda
from stateless_pg.cli._bench.flags import at_least, parse_size

_SWITCH = {"yes": True, "no": False, "best": None}
#: These listen on every interface.
_ONLY_SEALED = (*MPIS, "vllm", "queue")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if not 0 < options.seconds < float("inf"):
        parser.error("--seconds must be above 0")
    targets = [target for target in every_target() if _is_chosen(target, options)]
    unsealed = None if options.sealed else seal.obstacle()
    if not (options.sealed or unsealed):
        flags = sys.argv[1:] if argv is None else argv
        return seal.run([sys.executable, "-m", "benchmarks", "--sealed", *flags])
    cells = {cell for target in targets for cell in (target.ours, *target.rivals)}
    cells = {cell for cell in cells if cell.library in (options.libraries or NAMES)}
    if unsealed and any(cell.case.hosts > 1 for cell in cells):
        print(f"leaving out the section hosts: {unsealed}", file=sys.stderr)
        cells = {cell for cell in cells if cell.case.hosts == 1}
    for library in sorted({cell.library for cell in cells}):
        if reason := launch.missing(library) or (library in _ONLY_SEALED and unsealed):
            if options.libraries:
                parser.error(f"{library} cannot run: {reason}")
            print(f"leaving out {library}: {reason}", file=sys.stderr)
            cells = {cell for cell in cells if cell.library != library}
    if not cells:
        parser.error("these flags select nothing that can run here")
    options.out.mkdir(parents=True, exist_ok=True)
    switches = _SWITCH[options.in_place], _SWITCH[options.bind]
    effort = schedule.Effort(options.rounds, options.seconds, *switches)
    try:
        results = report.document(targets, *schedule.measure(cells, effort), effort)
    except BenchmarkError as error:
        print(f"benchmarks: {error}", file=sys.stderr)
        return 1
    if options.add and (earlier := options.out / "results.json").exists():
        results = report.merged(json.loads(earlier.read_text()), results)
    _write(results, options.out)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    sections = list(dict.fromkeys(target.section for target in every_target()))
    add("-s", "--sections", nargs="+", choices=sections, metavar="NAME", help=", ".join(sections))
    add("-l", "--libraries", nargs="+", choices=NAMES, metavar="NAME", help=", ".join(NAMES))
    add("--ranks", nargs="+", type=at_least(1), help="only these of the sections' world sizes")
    add("--sizes", nargs="+", type=parse_size, help="only these of their sizes, such as 8 or 64K")
    add("--headlines", action="store_true", help="only the rows of docs/performance.md")
    add("--rounds", type=at_least(1), default=5, help="turns for each library (%(default)s)")
    add("--seconds", type=float, default=0.02, help="about how long a turn is (%(default)s)")
    add("--in-place", choices=_SWITCH, default="best", help="where a library has both forms")
    add("--bind", choices=_SWITCH, default="best", help="hold each rank on one core")
    add("--out", type=Path, default=Path("build/bench"), help="the results' folder (%(default)s)")
    add("--add", action="store_true", help="keep that folder's other rows")
    add("--sealed", action="store_true", help=argparse.SUPPRESS)
    return parser


def _is_chosen(target: Target, options: argparse.Namespace) -> bool:
    case = target.case
    pairs = (
        (target.section, options.sections),
        (case.ranks, options.ranks),
        (case.size, options.sizes),
    )
    wanted = all(not chosen or value in chosen for value, chosen in pairs)
    wanted &= is_headline(target) or not options.headlines
    return wanted and (case.device == "cpu" or cuda.visible_gpus() > 0)


def _write(results: report.Document, folder: Path) -> None:
    text = report.markdown(results)
    print(text)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "results.md").write_text(text, encoding="utf-8")
    (folder / "results.png").unlink(missing_ok=True)
    if importlib.util.find_spec("matplotlib"):
        from benchmarks import plot

        plot.draw(results, folder / "results.png")
    else:
        print("no plot: matplotlib is not installed", file=sys.stderr)
    print(f"the results are in {folder}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
