"""Fuzz one target with atheris: `make fuzz` runs this for each.

Runs share a corpus. An input that fails is saved, and `--replay FILE` runs it again.
"""

import argparse
import gc
import hashlib
import importlib
import logging
import mmap
import os
import random
import resource
import signal
import sys
import time
import tracemalloc
import types
import warnings
from pathlib import Path

import atheris
import torch

import stateless_pg

from . import TARGETS
from .mutator import Mutator
from .oracle import judge

_PACKAGE = os.path.dirname(stateless_pg.__file__)
_LONGEST_INPUT = 1 << 14
#: How far the address space may grow over a whole run, and for one input.
_CAP_BYTES = 1 << 30
_STEP_BYTES = 32 << 20


class AddressSpace:
    """Sees what torch and C libraries reserve, even if they never touch it and free it again."""

    def __init__(self):
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self._ballast = []
        cap = self._read()[0] + _CAP_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

    def watch(self, function, *arguments):
        before, size = self._read()
        if before - size > 1 << 20:  # the kernel's peak cannot be lowered, so rise to meet it
            self._ballast.append(mmap.mmap(-1, before - size, mmap.MAP_PRIVATE, prot=0))
        result = function(*arguments)
        growth = self._read()[0] - before
        assert growth <= _STEP_BYTES, f"the address space grew by {growth:,} bytes"
        return result

    def _read(self):
        status = os.pread(self._status, 1024, 0)
        words = status[status.index(b"VmPeak:") :].split(maxsplit=5)
        return int(words[1]) << 10, int(words[4]) << 10


class Run:
    def __init__(self, name, target, seconds):
        self._name, self._target = name, target
        self._space = AddressSpace()
        self._inputs = self._slowest = self._largest = 0
        self._start, self._seconds = time.process_time(), seconds

    def try_input(self, data):
        cost = self._space.watch(judge, self._target, data)
        self._inputs += 1
        self._slowest = max(self._slowest, cost.seconds)
        self._largest = max(self._largest, cost.nbytes)
        if time.process_time() - self._start >= self._seconds:
            self.finish()

    def finish(self):
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(
            f"{self._name}: {self._inputs} inputs in {time.process_time() - self._start:.0f} s of "
            f"CPU; the slowest took {self._slowest * 1000:.0f} ms and the largest "
            f"{self._largest >> 10} KiB; the process peaked at {resident} MiB",
            flush=True,
        )
        os._exit(0)  # libFuzzer has no way to be told to stop


def instrument():
    """atheris's import hook does not see through an editable install's loader."""
    for each in gc.get_objects():
        if type(each) is types.FunctionType and each.__code__.co_filename.startswith(_PACKAGE):
            atheris.instrument_func(each)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60, help="of CPU (%(default)s)")
    parser.add_argument("--folder", type=Path, default="build/fuzz", help="for corpus and failures")
    parser.add_argument("--replay", type=Path)
    options = parser.parse_args()

    torch.set_num_threads(1)  # a new thread reserves address space
    warnings.simplefilter("ignore")
    logging.getLogger("stateless_pg").addHandler(logging.NullHandler())
    target = importlib.import_module(f"tests.fuzz.{options.target}").TARGET
    instrument()
    corpus = options.folder / "corpus" / options.target
    corpus.mkdir(parents=True, exist_ok=True)
    seeds = target.seeds()
    for seed in seeds:
        target.run(seed)  # unmeasured, as the first use of a feature may import modules
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    gc.freeze()
    tracemalloc.start()
    run = Run(options.target, target, options.seconds)
    if options.replay:
        run.try_input(options.replay.read_bytes())
        run.finish()

    def mutate(data, most, seed):
        def flip(part):
            return atheris.Mutate(part or b"\0", len(part) + 64)

        return target.mutate(data, Mutator(random.Random(seed), seeds, flip))[:most]

    flags = [f"-max_len={_LONGEST_INPUT}", f"-artifact_prefix={options.folder}/{options.target}-"]
    flags.append("-timeout=60")  # by the clock, for an input that never returns to be judged
    flags += ["-handle_int=0", "-handle_term=0"]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: run.finish())
    atheris.Setup([sys.argv[0], *flags, str(corpus)], run.try_input, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
