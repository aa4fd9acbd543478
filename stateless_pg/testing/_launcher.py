"""`run_ranks`: start the ranks, collect what they return, and leave nothing behind."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from stateless_pg._comm import cuda
from stateless_pg._core import arguments
from stateless_pg._core.deadline import SLICE, Deadline, Timeout, to_seconds
from stateless_pg._group import find_token, start_on
from stateless_pg.testing import _rank
from stateless_pg.testing._rank import Assignment, Mishap
from stateless_pg.testing._waits import Lookout

_T = TypeVar("_T")
Variables = Mapping[str, str | None]

#: How long the other ranks get, after one has failed, to show an earlier cause.
_AFTERMATH_SECONDS = 1.0
#: The group outlasts the launcher, so that a hang shows stacks rather than a group's timeout.
_GROUP_MARGIN_SECONDS = 10.0


class RankError(RuntimeError):
    """A rank raised, died or hung. `__cause__` is its exception, where that pickles."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        #: The first rank to fail; None for a hang.
        self.rank = rank


def run_ranks(
    fn: Callable[..., _T],
    world_size: int,
    *args: Any,
    timeout: Timeout = 60,
    start_method: str | None = None,
    env: Variables | Sequence[Variables] | Callable[[int], Variables] | None = None,
    may_die: Iterable[int] = (),
) -> list[_T]:
    """Call `fn(group, *args)` in `world_size` new processes, and return the results by rank.

    `start_method` is "fork", the default until this process initialises CUDA, or "spawn", for which
    `fn` and `args` must pickle. `env` holds variables for all ranks, or is a list or a function of
    the rank that gives each its own; None unsets one. A rank in `may_die` may be killed or exit,
    and its result is then None. Raises `RankError` if any rank fails.
    """
    size, seconds = arguments.world_size(world_size), to_seconds(timeout)
    method = start_method or ("spawn" if cuda.is_initialized() else "fork")
    if method not in ("fork", "spawn"):
        raise ValueError(f"start_method must be 'fork' or 'spawn', not {start_method!r}")
    environments, mortal = _per_rank(env, size), _mortal_ranks(may_die, size)
    deadline, token = Deadline(seconds), find_token(None)
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="stateless-pg-"))
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        ranks: list[_Rank] = []
        for rank, variables in enumerate(environments):
            job = Assignment(
                fn,
                args,
                rank,
                size,
                address,
                token,
                rank in mortal,
                seconds + _GROUP_MARGIN_SECONDS,
                variables,
                f"{folder}/{rank}",
                os.getpid(),
            )
            ranks.append(_Rank(job, method, listener))
            cleanup.callback(ranks[-1].end)
        # Here rather than in rank 0, so that any rank may end first; and only now, as forking is
        # safest before there are threads.
        ref = start_on(listener, token)
        cleanup.callback(ref.server.stop)
        return _collect(ranks, deadline, Lookout(address))


class _Rank:
    def __init__(self, job: Assignment, method: str, listener: socket.socket) -> None:
        self.number = job.rank
        self.result: Any = None
        self.mishap: Mishap | None = None
        self.reported = False
        self.exited = False
        self._may_die = job.may_die
        self._stack_file = Path(job.stack_file)
        context: Any = multiprocessing.get_context(method)
        self.pipe: Connection
        self.pipe, report = context.Pipe(duplex=False)
        inherited = listener if method == "fork" else None
        self.process: BaseProcess = context.Process(
            target=_rank.main, args=(job, report, inherited), name=f"rank {job.rank}"
        )
        # Some variables are read as libraries load, which in a new interpreter precedes our code.
        with report, _rank.environment(job.environment if method == "spawn" else {}):
            self.process.start()

    def update(self) -> None:
        # Not by the pipe's end or the sentinel: a process that the rank forked keeps those open.
        code = self.process.exitcode
        if not self.pipe.closed and self.pipe.poll():
            with self.pipe, contextlib.suppress(EOFError, OSError):
                self._take(self.pipe.recv_bytes())
        self.exited = code is not None
        if code is not None and not self.mishap and (code or not self.reported):
            if self._may_die:
                self.result, self.reported = None, False
                return
            how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
            when = "after" if self.reported else "before"
            self.mishap = Mishap(time.monotonic(), f"{how} {when} its function returned")

    def _take(self, report: bytes) -> None:
        self.reported = True
        try:
            succeeded, outcome = pickle.loads(report)
        except Exception as error:
            summary = f"returned a result that does not unpickle: {error!r}"
            succeeded, outcome = False, Mishap(time.monotonic(), summary)
        self.result, self.mishap = (outcome, None) if succeeded else (None, outcome)

    def ask_for_stack(self) -> None:
        if self._stack_file.exists() and self.process.pid:
            os.kill(self.process.pid, _rank.DUMP_SIGNAL)
            os.kill(self.process.pid, signal.SIGCONT)

    def stack(self) -> str:
        return self._stack_file.read_text(errors="replace") if self._stack_file.exists() else ""

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid or 0, signal.SIGKILL)
        self.process.kill()
        self.process.join()
        self.process.close()
        self.pipe.close()


def _collect(ranks: list[_Rank], deadline: Deadline, lookout: Lookout) -> list[Any]:
    aftermath = None
    while running := [rank for rank in ranks if not rank.exited]:
        if aftermath and (aftermath.passed() or all(rank.reported for rank in running)):
            break
        if not aftermath and deadline.passed():
            raise _hang(ranks, running, deadline, lookout.waits())
        lookout.check()
        pipes = [rank.pipe for rank in running if not rank.pipe.closed]
        wait([*pipes, *(rank.process.sentinel for rank in running)], SLICE)
        for rank in running:
            rank.update()
            if rank.mishap and not aftermath:
                aftermath = Deadline(_AFTERMATH_SECONDS)
    if mishaps := {rank.number: rank.mishap for rank in ranks if rank.mishap}:
        raise _first_failure(mishaps)
    return [rank.result for rank in ranks]


def _first_failure(mishaps: dict[int, Mishap]) -> RankError:
    def precedence(rank: int) -> tuple[int, bool, float]:
        mishap = mishaps[rank]
        return mishap.precedence, bool(mishap.text), mishap.when  # a death is noticed late

    rank = min(mishaps, key=precedence)
    mishap = mishaps[rank]
    if not mishap.text:
        return RankError(f"rank {rank} {mishap.summary}", rank)
    error = RankError(f"rank {rank} raised {mishap.summary}\n\n{mishap.text.rstrip()}", rank)
    with contextlib.suppress(Exception):
        error.__cause__ = pickle.loads(mishap.pickled or b"")
    return error


def _hang(
    ranks: list[_Rank], running: list[_Rank], deadline: Deadline, waits: list[str]
) -> RankError:
    for rank in running:
        rank.ask_for_stack()
    patience, seen = Deadline(2.0), None
    while not patience.passed():
        time.sleep(SLICE)
        stacks = [rank.stack() for rank in running]
        if all(stacks) and stacks == seen:
            break
        seen = stacks
    lines = [f"the ranks were still running after {deadline.seconds:g} s", *waits]
    for rank in ranks:
        state = "has finished" if rank.exited else "returned, but has not exited"
        unreported = "has died" if rank.exited else "is here"
        lines.append(f"\nrank {rank.number} {state if rank.reported else unreported}")
        if not rank.exited:
            lines.append(rank.stack().rstrip() or "(it was still starting)")
    return RankError("\n".join(lines))


def _per_rank(
    env: Variables | Sequence[Variables] | Callable[[int], Variables] | None, size: int
) -> list[Variables]:
    if env is None or isinstance(env, Mapping):
        each = [env or {}] * size
    else:
        each = [env(rank) for rank in range(size)] if callable(env) else list(env)
    if len(each) != size:
        raise ValueError(f"env has {len(each)} entries for {size} ranks")
    return [{name: v if v is None else str(v) for name, v in one.items()} for one in each]


def _mortal_ranks(may_die: Iterable[int], size: int) -> set[int]:
    if not isinstance(may_die, Iterable) or isinstance(may_die, str | bytes):
        raise TypeError(f"may_die must be a list of ranks, such as [{size - 1}], not {may_die!r}")
    return {arguments.rank(rank, size, "each of may_die") for rank in may_die}


def _signal_name(number: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"
