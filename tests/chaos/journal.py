"""What happened in a round. Each process appends to one file, so its words outlive it."""

import json
import math
import os
import time
from dataclasses import dataclass


@dataclass
class Call:
    process: int
    group: int
    step: int
    name: str
    #: Its group, that group's processes by rank, and the step that made its communicator. No
    #: rank of a group that has grown knows the others' processes, so those are left to the oracle.
    scope: str
    members: list[int] | None
    communicator: int | None
    #: The group that it makes, if any.
    forms: str | None
    timeout: float
    began: float
    ended: float = math.inf
    #: "ok", "wrong" or an exception's class name. None if it never ended.
    outcome: str | None = None
    ranks: list[int] | None = None
    text: str = ""
    #: For a call that gave a group with newcomers: its rank there, and the `parent_ranks`.
    seat: list | None = None

    @property
    def failed(self):
        return self.outcome not in (None, "ok")

    def describe(self, zero):
        where = f"process {self.process} in {self.scope} {self.members}"
        times = f"{self.began - zero:.3f} to {self.ended - zero:.3f} s"
        result = f"{self.outcome} {self.ranks} {self.text}" if self.failed else self.outcome
        seat = f" {self.seat}" if self.seat else ""
        return f"{times}: {where}, {self.step}:{self.name}: {result}{seat}"


@dataclass
class Blow:
    """A fault that struck, some time from `began` to `landed`. It runs again from `until`."""

    kind: str
    victim: int
    began: float
    landed: float
    until: float = math.inf
    #: For a restart, of which there may be several, its index among the plan's faults.
    fault: int | None = None


class Journal:
    def __init__(self, path):
        self._path = path
        self.folder = path.parent
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def begin(self, *fields):
        """Returns what `end` takes."""
        key = [fields[0], time.monotonic()]
        self._write("begin", key, [*fields, key[1]])
        return key

    def end(self, key, ended, outcome, ranks=None, text="", seat=None):
        self._write("end", key, [ended, outcome, ranks, text, seat])

    def blow(self, *fields):
        self._write("blow", None, fields)

    def read(self):
        calls, blows = {}, []
        # A kill can cut a line short.
        lines = [line for line in self._path.read_text().splitlines() if line.endswith("]]")]
        for kind, key, fields in map(json.loads, lines):
            if kind == "blow":
                blows.append(Blow(*fields))
            elif kind == "begin":
                calls[tuple(key)] = Call(*fields)
            else:
                call = calls[tuple(key)]
                call.ended, call.outcome, call.ranks, call.text, call.seat = fields
        return sorted(calls.values(), key=lambda call: call.began), blows

    def close(self):
        os.close(self._file)

    def _write(self, *record):
        os.write(self._file, f"\n{json.dumps(record)}\n".encode())
