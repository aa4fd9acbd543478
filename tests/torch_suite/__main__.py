"""Runs the `distributed_test` of torch's wheel on the backend "stateless".

It fails unless the tests that fail are exactly those of `KNOWN`.
"""

import argparse
import collections
import fnmatch
import re
import sys
import tempfile
import unittest

from tests.torch_suite import cases

#: docs/torch.md gives the same reasons.
KNOWN = {
    "test_monitored_barrier_*": "torch keeps monitored_barrier for Gloo",
    "test_barrier_timeout_*": "it wants Gloo's words in the error",
}
_NEEDS_A_GPU = re.compile(r"CUDA|accelerator|GPU")
#: Only their skips by the backend's name kept these from a machine with no GPU.
_USES_A_GPU = re.compile(r"all_to_all.*cuda|irecv_op_err|irecv_mixed_backend_err")


def known(name):
    return next((why for pattern, why in KNOWN.items() if fnmatch.fnmatch(name, pattern)), None)


def outcome_of(test):
    """The outcome's kind, and what to show of it."""
    if _USES_A_GPU.search(test._testMethodName):
        return "needs a GPU", ""
    result = unittest.TestResult()
    test.run(result)
    why = known(test._testMethodName)
    for _, reason in result.skipped:
        return ("needs a GPU" if _NEEDS_A_GPU.search(reason) else "skipped"), reason
    for _, trace in result.failures + result.errors:
        return ("failed, as known", why) if why else ("FAILED", f"\n{trace}")
    return ("PASSED, but is listed as failing", why) if why else ("passed", "")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.torch_suite", description=__doc__)
    parser.add_argument("-k", default="", help="run only the tests whose names match this")
    parser.add_argument("--cpu-backend", choices=["shm", "gloo"], default="shm")
    parser.add_argument("--world-size", type=int, default=4)
    options = parser.parse_args()
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        case = cases.load(options.world_size, options.cpu_backend, folder)
        case.setUpClass()
        for name in unittest.defaultTestLoader.getTestCaseNames(case):
            if re.search(options.k, name):
                kind, detail = outcome_of(case(name))
                counts[kind] += 1
                if kind != "needs a GPU":
                    print(f"{name}: {kind}{detail and ': '}{detail}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return not counts["passed"] or any(kind.startswith(("FAILED", "PASSED")) for kind in counts)


if __name__ == "__main__":
    sys.exit(main())
