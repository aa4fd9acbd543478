"""The ranks of one library at one world size, as the driver sees them."""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from benchmarks import launch
from benchmarks.cases import Case, Request
from benchmarks.libraries.base import Seat
from stateless_pg.testing import get_open_port
from tests.support.namespaces import Host

_PATIENCE_SECONDS = 180
_EXIT_SECONDS = 5


class BenchmarkError(RuntimeError):
    pass


class Team:
    def __init__(self, library: str, case: Case, hosts: Sequence[Host]) -> None:
        #: In the last measurement, the most that crossed to and from one host, for each call.
        self.link_bytes = 0.0
        self._library = library
        self._ranks = 1 if library == "copy" else case.ranks
        self._folder = tempfile.TemporaryDirectory(prefix="bench-")
        self._lines: list[Connection] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{self._folder.name}/driver")
        self._listener.listen(self._ranks)
        seat = Seat(0, self._ranks, case.device, self._folder.name, get_open_port())
        if hosts:
            seat = seat._replace(ip=hosts[0].ip, interface=hosts[0].interface)
        cores = sorted(os.sched_getaffinity(0))[: case.cores]
        self._processes = launch.start(library, seat, cores, hosts)

    def connect(self) -> dict[str, str]:
        """Wait until the ranks are ready, and return the versions that they report."""
        while len(self._lines) < self._ranks:
            self._wait_for([self._listener])
            self._lines.append(Connection(self._listener.accept()[0].detach()))
        return self._hear()[0]

    def measure(self, request: Request) -> list[float]:
        """The slowest rank's seconds a call, for each burst."""
        self._tell(request)
        while (replies := self._hear())[0] is None:  # the ranks are lining up
            self._tell(None)
        if wrong := sum(reply.wrong for reply in replies):
            raise BenchmarkError(f"{self._library} gave {wrong} wrong values for {request}")
        self.link_bytes = max(reply.link_bytes for reply in replies)
        return [max(burst) for burst in zip(*(reply.seconds for reply in replies), strict=True)]

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._tell(None)
        for end in (launch.Process.terminate, launch.Process.kill, None):
            deadline = time.monotonic() + _EXIT_SECONDS
            while any(one.running() for one in self._processes) and time.monotonic() < deadline:
                time.sleep(0.01)
            for process in self._processes:
                if end and process.running():
                    end(process)
        for line in (*self._lines, self._listener):
            line.close()
        self._folder.cleanup()

    def _tell(self, message: Request | None) -> None:
        for line in self._lines:
            line.send(message)

    def _hear(self) -> list[Any]:
        messages = []
        for line in self._lines:
            self._wait_for([line])
            try:
                messages.append(line.recv())
            except (EOFError, ConnectionError):
                raise BenchmarkError(f"a rank of {self._library} failed") from None
        return messages

    def _wait_for(self, sources: list[Any]) -> None:
        for _ in range(_PATIENCE_SECONDS):
            if wait(sources, 1):
                return
            if not all(process.running() for process in self._processes):
                raise BenchmarkError(f"a rank of {self._library} ended early")
        raise BenchmarkError(f"{self._library} did not answer within {_PATIENCE_SECONDS} s")
