"""Run seeded rounds of faults against overlapping groups, and hold them to the failure contract."""

import argparse
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed

from tests.chaos import conductor, oracle, plan, processes

_PHASES = ("join", "deriving", "start-up", "objects", "tensors", "teardown")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="how many (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the first round's; the rest count up")
    parser.add_argument("--jobs", type=int, default=4, help="rounds at a time (%(default)s)")
    parser.add_argument("--repeat", type=int, default=1, help="runs of each round, to catch a race")
    options = parser.parse_args(arguments)
    seeds = range(options.seed, options.seed + options.rounds)
    conductor.warm_up()
    began, verdicts, fork = time.monotonic(), [], multiprocessing.get_context("fork")
    with ProcessPoolExecutor(options.jobs, fork, processes.die_with_parent) as pool:
        plans = [plan.draw(seed) for seed in seeds] * options.repeat
        for future in as_completed([pool.submit(conductor.play, each) for each in plans]):
            verdicts.append(verdict := future.result())
            if verdict.problems:
                print(f"\n=== seed {verdict.seed} FAILED", *verdict.problems, sep="\n! ")
                print(verdict.account, flush=True)
    wall, cpu = time.monotonic() - began, sum(os.times()[2:4])
    print(f"\n{len(verdicts)} rounds, seeds {seeds[0]} to {seeds[-1]}", end=", ")
    print(f"in {wall:.0f} s, with {cpu:.0f} s of CPU")
    return _summarise(verdicts)


def _summarise(verdicts):
    injected = sum((verdict.injected for verdict in verdicts), Counter())
    print(f"{'injected, during':18}", *(f"{phase:>9}" for phase in (*_PHASES, "all")))
    for victim, kind in sorted({(victim, kind) for kind, victim, _ in injected}):
        counts = [injected[kind, victim, phase] for phase in _PHASES]
        print(f"{victim:7}{kind:11}", *(f"{count:9}" for count in (*counts, sum(counts))))
    had = Counter(" and ".join(sorted(verdict.features)) or "neither" for verdict in verdicts)
    print("rounds with:", ", ".join(f"{what}: {count}" for what, count in sorted(had.items())))
    outcomes = sum((verdict.outcomes for verdict in verdicts), Counter())
    print("calls:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    if notices := sorted(seconds for verdict in verdicts for seconds in verdict.notices):
        median, late = notices[len(notices) // 2], sum(n > oracle.PROMISE for n in notices)
        print(f"notices of a kill: {len(notices)}, median {median:.3f} s", end=", ")
        print(f"slowest {notices[-1]:.3f} s; {late} took over {oracle.PROMISE:g} s")
    print(f"every bound had an allowance of {oracle.ALLOWANCE:g} s for a crowded machine")
    failed = sorted(verdict.seed for verdict in verdicts if verdict.problems)
    print(f"FAILED: seeds {failed}" if failed else "every round kept the contract")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
