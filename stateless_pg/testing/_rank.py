"""What runs in each process that `run_ranks` starts."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import io
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from stateless_pg import StatelessError, StatelessProcessGroup

GROUP_NAME = "run_ranks"
#: Makes a rank write all its threads' stacks, even from inside C code.
DUMP_SIGNAL = signal.SIGRTMIN + 7

_PR_SET_PDEATHSIG = 1


class Withdrawal(Exception):
    """A rank gave up without failing, as a test does when it skips."""


@dataclass
class Assignment:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    rank: int
    world_size: int
    address: str
    token: bytes | None
    may_die: bool
    seconds: float
    environment: Mapping[str, str | None]
    stack_file: str
    parent: int


@dataclass
class Mishap:
    when: float
    summary: str
    text: str = ""
    pickled: bytes | None = None
    #: The lowest is reported: a failure of its own, then a withdrawal, then what either causes.
    precedence: int = 0


def main(job: Assignment, report: Connection, inherited: socket.socket | None) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != job.parent:
        os._exit(1)
    os.setpgid(0, 0)  # so that what it starts is ended along with it
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    if inherited is not None:
        inherited.close()
    faulthandler.register(DUMP_SIGNAL, os.open(job.stack_file, os.O_WRONLY | os.O_CREAT))
    if isinstance(sys.stdout, io.TextIOWrapper):  # it may be killed, with no chance to flush
        sys.stdout.reconfigure(line_buffering=True)
    set_environment(job.environment)
    # Ranks share the cores. And after a fork, OpenMP would wait for threads that are not there.
    torch.set_num_threads(1)
    group = None
    try:
        with environment({"STATELESS_PG_TOKEN": None}):  # the server's counts, even if it has none
            group = StatelessProcessGroup.join(
                job.address,
                GROUP_NAME,
                job.world_size,
                job.rank,
                timeout=job.seconds,
                token=job.token,
            )
        result = job.function(group, *job.arguments)
        # Plain pickle: multiprocessing's would share a tensor by a descriptor that dies with us.
        report.send_bytes(pickle.dumps((True, result)))
    except BaseException as error:
        if job.may_die and isinstance(error, SystemExit | KeyboardInterrupt):
            raise
        mishap = _describe(error)
        report.send_bytes(pickle.dumps((False, mishap)))
        if group is not None:
            group.abort(mishap.summary)


def set_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    try:
        set_environment(changes)
        yield
    finally:
        set_environment(before)


def _describe(error: BaseException) -> Mishap:
    mishap = Mishap(time.monotonic(), f"{type(error).__name__}: {error}")
    frames = error.__traceback__ and error.__traceback__.tb_next
    mishap.text = "".join(traceback.format_exception(type(error), error, frames))
    mishap.precedence = 2 if isinstance(error, StatelessError) else isinstance(error, Withdrawal)
    with contextlib.suppress(Exception):
        mishap.pickled = pickle.dumps(error)
    return mishap
