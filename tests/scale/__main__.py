"""Measure large groups, long use and low descriptor limits. Exits with 1 on a miss."""

import argparse
import math
import resource
import sys
import time
from operator import attrgetter

from tests.chaos.conductor import warm_up
from tests.scale import endurance, limits, sizes

#: CPU time may grow as members to this power. Linear is 1, and quadratic 2.
_STEEPEST = 1.4
_MUST_BE_LINEAR = ("join", "barrier")
_RESUME_SECONDS = 10
#: A virtual machine may hand free memory back to its host, and then the first large run pays
#: several times over for each page that it touches.
_RUNS = 3


def _median_costs(measure, count):
    runs = [measure(count) for _ in range(_RUNS)]
    return {
        p: sorted((run[p] for run in runs), key=attrgetter("cpu"))[_RUNS // 2] for p in sizes.PHASES
    }


def _sizes(measure, kind, counts):
    print(f"\nOne group of {kind}: wall / CPU milliseconds, with the server's, median of {_RUNS}")
    print(f"{'members':>8}", *(f"{phase:>18}" for phase in sizes.PHASES))
    rows = []
    for count in counts:
        rows.append(row := _median_costs(measure, count))
        cells = [f"{row[p].wall * 1e3:.1f} / {row[p].cpu * 1e3:.1f}" for p in sizes.PHASES]
        print(f"{count:8}", *(f"{cell:>18}" for cell in cells), flush=True)
    span = counts[-1] / counts[0]
    powers = {p: math.log(rows[-1][p].cpu / rows[0][p].cpu, span) for p in sizes.PHASES}
    print(f"{'power':>8}", *(f"{power:18.2f}" for power in powers.values()))
    steep = [phase for phase in _MUST_BE_LINEAR if powers[phase] > _STEEPEST]
    misses = [f"{phase} among {kind} grows as members^{powers[phase]:.2f}" for phase in steep]
    if (seconds := rows[-1]["resume"].wall) > _RESUME_SECONDS:
        misses.append(f"{counts[-1]} {kind} took {seconds:.1f} s to resume")
    return misses


def _endurance(title, run, *args):
    began, ranks, misses = time.monotonic(), run(*args), []
    print(f"\n{title}, in {time.monotonic() - began:.0f} s: after a warm-up -> at the end")
    for kind in ranks[0][0]:
        cells = [f"{first[kind]} -> {last[kind]}" for first, last in ranks if kind in first]
        print(f"{kind:>16}", *(f"{cell:>20}" for cell in cells), flush=True)
    for rank, readings in enumerate(ranks):
        misses += [f"{title}: {kind} grew on rank {rank}" for kind in endurance.misses(*readings)]
    return misses


def _limits():
    print("\nToo few descriptors. Each case then ran under the limit that its error named.")
    misses = []
    for case in limits.CASES:
        try:
            print(f"{case.__name__}: {case(200)}", flush=True)
        except AssertionError as error:
            misses.append(f"{case.__name__}: {error}")
    return misses


_PARTS = {
    "processes": lambda: _sizes(sizes.of_processes, "processes", (32, 64, 128, 256)),
    "threads": lambda: _sizes(sizes.of_threads, "threads", (128, 256, 512, 1024)),
    "operations": lambda: _endurance("100,000 operations", endurance.operations, 100_000),
    "shm": lambda: _endurance("1,000 rebuilds on shm", endurance.rebuilds, 1000, "shm"),
    "gloo": lambda: _endurance("1,000 rebuilds on gloo", endurance.rebuilds, 1000, "gloo"),
    "limits": _limits,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.scale", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    options = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    warm_up()
    misses = [miss for part in options.only for miss in _PARTS[part]()]
    print("", *(f"MISS: {miss}" for miss in misses or ()), sep="\n")
    print(f"{len(misses)} misses")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
