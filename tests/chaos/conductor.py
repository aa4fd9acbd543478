"""Plays one round: starts its processes, strikes on cue, and hands the journal to the oracle."""

import contextlib
import gc
import heapq
import multiprocessing
import os
import signal
import socket
import tempfile
import time
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg._group.client import board
from stateless_pg.testing import get_open_port
from tests.chaos import operations, processes
from tests.chaos.journal import Journal
from tests.chaos.oracle import judge
from tests.chaos.plan import RESTARTS, SERVER, TENSOR_COLLECTIVES
from tests.support import HOST

_HANG_SECONDS = 40.0
_SIGNALS = {"kill": signal.SIGKILL, "interrupt": signal.SIGINT}
_SIGNALS |= dict(zip(RESTARTS, (signal.SIGKILL, signal.SIGTERM), strict=True))


class Verdict(NamedTuple):
    seed: int
    problems: list[str]
    #: For a round with problems: its plan, its journal, and what its processes printed.
    account: str
    injected: Counter
    outcomes: Counter
    #: Seconds from a kill to each error that told of it.
    notices: list[float]
    #: Which of a restart and a group that grew it had.
    features: set[str]


class Hang(Exception):
    pass


def warm_up():
    """Load whatever is loaded on first use, so that no round pays for it or counts it as a leak."""
    torch.set_num_threads(1)
    with StatelessProcessGroup.create(HOST, 0, 0, 1) as group:
        for backend in ("shm", "gloo"):
            with PyNcclCommunicator(group, "cpu", backend=backend) as comm:
                for name in TENSOR_COLLECTIVES:
                    getattr(operations, name)(comm, operations.Data("", [0], 0))[0]()
    gc.collect()
    gc.freeze()


def play(plan):
    with tempfile.TemporaryDirectory(prefix="chaos-") as folder, contextlib.ExitStack() as cleanup:
        # Scripts are short, so a group must get its board early for faults to meet it.
        first_call = (1, 3, board.FIRST_CALL)[plan.seed % 3]
        cleanup.enter_context(mock.patch.object(board, "FIRST_CALL", first_call))
        return _Round(plan, Path(folder), cleanup).play()


class _Round:
    def __init__(self, plan, folder, cleanup):
        self._plan = plan
        self._folder = folder
        self._cleanup = cleanup
        self._journal = cleanup.enter_context(contextlib.closing(Journal(folder / "journal")))
        self._processes = {}
        self._pipes = {}
        self._killed = set()
        self._frozen = set()
        self._problems = []
        #: The numbers of the servers that have yet to start, and whether one is running.
        self._successors = []
        self._is_serving = True
        self._deadline = time.monotonic() + _HANG_SECONDS

    def play(self):
        try:
            self._start()
            self._conduct()
            self._take_census()
        except Hang as hang:
            self._problems.append(f"a hang: {hang}")
            self._dump_stacks()
        calls, blows = self._journal.read()
        oracle = judge(self._plan, calls, blows)
        problems = self._problems + oracle.problems()
        account = self._account(calls, blows) if problems else ""
        tallies = oracle.injected(), oracle.outcomes(), oracle.notices_of_kills()
        tallies += (oracle.features(),)
        return Verdict(self._plan.seed, problems, account, *tallies)

    def _start(self):
        groups, address = self._plan.groups, None
        if any(group.server == SERVER for group in groups):
            # Bound but not listening, so that nobody else is given the port during an outage.
            holder = self._cleanup.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((HOST, 0))
            restarts = sum(fault.kind in RESTARTS for fault in self._plan.faults)
            self._successors = [SERVER - 1 - each for each in range(restarts)]
            options = holder.getsockname()[1], self._plan.resume_within
            for number in (SERVER, *self._successors):
                self._fork(number, processes.serve, *options)
            self._pipes[SERVER].send("start")
            address = self._hear(SERVER)
        addresses = [address if group.server == SERVER else get_open_port() for group in groups]
        for number in self._plan.mains:
            self._fork(number, processes.work, number, self._plan, addresses, self._journal)
        for number in self._plan.mains:
            self._hear(number)
        for number in self._plan.mains:
            self._pipes[number].send("go")

    def _fork(self, number, body, *args):
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        log = self._folder / f"process {number}"
        process = context.Process(target=processes.main, args=(body, log, theirs, *args))
        process.start()
        theirs.close()
        for step in (ours.close, process.close, process.join, process.kill):
            self._cleanup.callback(step)
        self._processes[number], self._pipes[number] = process, ours

    def _conduct(self):
        """Until every worker that still runs is done, and every fault that was cued is over."""
        working, agenda = set(self._plan.mains), []
        newcomers = {number for group in self._plan.groups for number in group.newcomers}
        while working - self._frozen or agenda:
            if time.monotonic() > self._deadline:
                raise Hang(f"processes {sorted(working - self._frozen)} did not finish")
            if working - self._frozen <= newcomers:
                (self._folder / "dismissed").touch()
            until = agenda[0][0] if agenda else self._deadline
            pipes = {self._pipes[number]: number for number in working}
            for pipe in wait(list(pipes), max(0, until - time.monotonic())):
                if (fault := self._hear(pipes[pipe])) in (None, "done"):
                    working.remove(pipes[pipe])
                else:
                    heapq.heappush(agenda, (time.monotonic() + fault.delay, fault, ()))
            while agenda and agenda[0][0] <= time.monotonic():
                _, fault, stopped = heapq.heappop(agenda)
                if fault.kind in RESTARTS and stopped:
                    self._start_successor(fault, stopped)
                elif fault.kind in RESTARTS and not self._is_serving:  # it strikes the next one
                    heapq.heappush(agenda, (time.monotonic() + 0.05, fault, ()))
                elif stopped:
                    until = time.monotonic()  # first, as the victim may run before this does again
                    self._signal(fault.victim, signal.SIGCONT)
                    self._journal.blow(fault.kind, fault.victim, *stopped, until)
                elif stopped := self._strike(fault):
                    heapq.heappush(agenda, (stopped[1] + fault.seconds, fault, stopped))

    def _strike(self, fault):
        """Returns when it struck, if the victim is to be continued."""
        began = time.monotonic()
        if fault.kind == "exit":
            self._pipes.pop(SERVER).send("exit")
        else:
            self._signal(fault.victim, _SIGNALS.get(fault.kind, signal.SIGSTOP))
        self._is_serving &= fault.kind not in RESTARTS
        if fault.seconds:
            return began, time.monotonic()
        self._journal.blow(fault.kind, fault.victim, began, time.monotonic())
        if fault.kind == "freeze":
            self._frozen.add(fault.victim)
        return None

    def _start_successor(self, fault, struck):
        """It takes the server's number, and leaves its own to the one that has ended."""
        self._processes[SERVER].join(max(0, self._deadline - time.monotonic()))
        number = self._successors.pop()
        for table in (self._processes, self._pipes):
            table[SERVER], table[number] = table[number], table[SERVER]
        del self._pipes[number]
        if SERVER in self._killed:
            self._killed ^= {SERVER, number}
        self._pipes[SERVER].send("start")
        self._hear(SERVER)
        self._is_serving, index = True, self._plan.faults.index(fault)
        self._journal.blow(fault.kind, SERVER, *struck, time.monotonic(), index)

    def _take_census(self):
        for number in self._frozen:
            self._signal(number, signal.SIGKILL)
        asked = [number for number in self._pipes if number not in self._killed]
        for number in asked:
            with contextlib.suppress(ConnectionError):
                self._pipes[number].send("census")
        for number in asked:
            if leftovers := self._hear(number):
                self._problems.append(f"a leak: process {number} still holds {leftovers}")
        for number, process in self._processes.items():
            process.join(max(0, self._deadline - time.monotonic()))
            if process.exitcode is None:
                raise Hang(f"process {number} did not exit")
            if process.exitcode != (-signal.SIGKILL if number in self._killed else 0):
                self._problems.append(f"a crash: process {number} ended with {process.exitcode}")

    def _hear(self, number):
        """None if the process has ended, which its exit code then accounts for."""
        if not self._pipes[number].poll(max(0, self._deadline - time.monotonic())):
            raise Hang(f"process {number} says nothing")
        try:
            return self._pipes[number].recv()
        except (EOFError, ConnectionError):
            return None

    def _signal(self, number, which):
        if self._processes[number].exitcode is None:
            os.kill(self._processes[number].pid, which)
            if which == signal.SIGKILL:
                self._killed.add(number)

    def _dump_stacks(self):
        for number in self._processes:
            self._signal(number, signal.SIGUSR1)
        time.sleep(0.3)

    def _account(self, calls, blows):
        zero = calls[0].began if calls else 0
        events = [(call.began, call.describe(zero)) for call in calls]
        for blow in blows:
            times = f"{blow.began - zero:.3f} to {blow.until - zero:.3f} s"
            events.append((blow.began, f"{times}: *** {blow.kind} of process {blow.victim}"))
        logs = [(path.name, path.read_text()) for path in sorted(self._folder.glob("process *"))]
        printed = [f"{name} printed:\n{text}" for name, text in logs if text]
        return "\n".join([str(self._plan), *(text for _, text in sorted(events)), *printed])
