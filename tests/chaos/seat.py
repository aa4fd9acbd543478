"""One rank of one group: runs the script as a careful user would, and notes every call."""

import threading
import time
import traceback
from typing import NamedTuple

from stateless_pg import (
    GroupTimeoutError,
    PyNcclCommunicator,
    StatelessError,
    StatelessProcessGroup,
)
from tests.chaos import operations
from tests.chaos.plan import (
    LOOKS_BACK,
    OBJECT_COLLECTIVES,
    OPENERS,
    SERVER,
    TENSOR_COLLECTIVES,
    TRANSFERS,
)
from tests.chaos.waiting import Asynchronous
from tests.support import HOST, mixed

_BREAKING = (*OBJECT_COLLECTIVES, *TENSOR_COLLECTIVES, *TRANSFERS, "split", "communicator")
_GROWS = ("grow", "enlist")
#: How often, and how many seconds apart, members look for a newcomer that a fault may keep away.
_LOOKS, _LOOK_SECONDS = 60, 0.025


class Leaving(BaseException):
    """The process is to exit normally, closing nothing."""


class Scope(NamedTuple):
    name: str
    #: None in a group that has grown.
    members: list[int] | None
    communicator: int | None = None
    handle: StatelessProcessGroup | PyNcclCommunicator | None = None


class Seat:
    def __init__(self, worker, number):
        self._worker = worker
        self._process = worker.number
        self._plan = plan = worker.plan
        self._number = number
        self._group = plan.groups[number]
        self._steps = self._group.script + self._group.recovery
        self._cues = [f for f in plan.faults if (f.cue, f.group) == (self._process, number)]
        self._step = 0
        #: The name of the last call that raised.
        self._failed = None
        #: Everything that it opened and has not closed.
        self._open = []

    def run(self):
        try:
            if self._process in self._group.members:
                self._block(Scope(f"g{self._number}", list(self._group.members)), 0)
            elif self._worker.await_summons():
                self._block(Scope(f"g{self._number}+", []), self._group.grows_at)
        except KeyboardInterrupt as error:
            for scope in reversed(self._open):
                self._leave_by(error, scope)

    def _block(self, parent, first):
        """Run from an opener to its `close`, and return the step after that.

        An error ends the block of the group that it happened in. The parent's goes on.
        """
        depth, last = 0, first
        while depth := depth + _nesting(self._steps[last]):
            last += 1
        self._reach(first, parent)
        try:
            scope = self._make(parent, self._steps[first])
        except StatelessError:
            if self._steps[first].name in ("join", "shrink") or not parent.handle:
                return last + 1
            raise
        if scope:
            try:
                self._body(scope, first + 1, last)
            except StatelessError:
                if scope.communicator:
                    self._close(scope, last)
                    raise
                if self._failed in _BREAKING:
                    self._again(scope)
                if first == 0:
                    self._block(scope, len(self._group.script))
            self._close(scope, last)
        return last + 1

    def _body(self, scope, step, last):
        while step < last:
            op = self._steps[step]
            if op.name in OPENERS:
                step = self._block(scope, step)
                continue
            self._reach(step, scope)
            sources = [n for n in range(step) if self._steps[n].name in LOOKS_BACK.get(op.name, ())]
            label = f"{self._plan.seed} {self._number} {max(sources, default=step)}"
            handle = scope.handle
            if scope.members:
                data = operations.Data(label, scope.members, scope.members.index(self._process))
            else:
                data = operations.Data(label, range(handle.world_size), handle.rank)
            if self._process in (op.detail or ()):
                handle = Asynchronous(handle, data.waiter)
            action, is_right = getattr(operations, op.name)(handle, data)
            self._call(scope, op.name, action, is_right, timed=not scope.communicator)
            step += 1

    def _make(self, parent, op):
        """The scope that an opener makes, or None if this rank stays out of it."""
        if op.name == "grow":
            return self._grow(parent, op.detail)
        group = parent.handle
        rank = parent.members.index(self._process) if parent.members else group.rank
        name, members, communicator = f"{parent.name}.{self._step}", parent.members, None
        if op.name in ("subgroup", "split"):
            color, key = op.detail[self._process]
            alike = [p for p in members if op.detail[p][0] == color and color is not None]
            members = sorted(alike, key=lambda p: op.detail[p][1])
            if op.name == "subgroup" and not members:
                return None
        elif op.name != "shrink":
            name, communicator = parent.name, self._step or None

        def action(timeout):
            match op.name:
                case "join":
                    return self._join(rank, timeout)
                case "subgroup":
                    return group.subgroup(map(parent.members.index, members), timeout=timeout)
                case "split":
                    return group.split(color, key, timeout=timeout)
                case "shrink":
                    return group.shrink(timeout=timeout)
            return mixed.communicator(group, op.detail, timeout=timeout)

        def is_right(made):
            if made is None:
                return not members
            found = (
                [parent.members[r] for r in made.parent_ranks] if op.name == "shrink" else members
            )
            self._open.append(Scope(name, found, communicator, made))
            if found is None:
                return (made.rank, made.world_size) == (group.rank, group.world_size)
            return made.world_size == len(found) and found[made.rank] == self._process

        forms = None if communicator else name
        made = self._call(parent, op.name, action, is_right, timed=True, forms=forms)
        return made and self._open[-1]

    def _grow(self, parent, count):
        """A member's side of it or a newcomer's. None if nobody came."""
        old, name = parent.handle, f"g{self._number}+"

        def enlist(timeout):
            where = self._worker.addresses[self._number]
            if self._group.server == SERVER:
                return StatelessProcessGroup.join(where, f"g{self._number}", timeout=timeout)
            return StatelessProcessGroup.join(f"{HOST}:{where}", timeout=timeout)

        def grow(timeout):
            until = time.monotonic() + timeout
            for _ in range(_LOOKS * (1 if self._plan.faults_on(self._number) else 10)):
                if (new := old.grow(count, timeout=max(0, until - time.monotonic()))) is not old:
                    return new
                time.sleep(_LOOK_SECONDS)
            return None

        def is_right(made):
            if made is None:
                return count is None
            self._open.append(Scope(name, None, None, made))
            kept = made.world_size - len(self._group.newcomers)
            ranks = [*range(kept), *[None] * len(self._group.newcomers)]
            seated = (made.rank, kept) == (old.rank, old.world_size) if old else made.rank >= kept
            return seated and made.parent_ranks == ranks

        self._worker.summon_newcomers()
        call = ("grow", grow) if old else ("enlist", enlist)
        return self._call(parent, *call, is_right, timed=True, forms=name) and self._open[-1]

    def _join(self, rank, timeout):
        size, where = len(self._group.members), self._worker.addresses[self._number]
        if self._group.server == SERVER:
            return StatelessProcessGroup.join(
                where, f"g{self._number}", size, rank, timeout=timeout
            )
        return StatelessProcessGroup.create(HOST, where, rank, size, timeout=timeout)

    def _again(self, scope):
        try:
            self._call(scope, "again", scope.handle.barrier, timed=True)
        except StatelessError:
            return

    def _close(self, scope, step):
        self._reach(step, scope)
        handle = scope.handle
        self._call(scope, "close", handle.destroy if scope.communicator else handle.close)
        self._open.remove(scope)

    def _leave_by(self, error, scope):
        self._call(scope, "unwind", lambda: scope.handle.__exit__(type(error), error, None))

    def _reach(self, step, scope):
        self._step = step
        for fault in list(self._cues):
            if step < fault.step or (fault.kind == "abort" and not scope.handle):
                continue
            self._cues.remove(fault)
            if fault.kind == "abort":
                self._worker.start(threading.Timer(fault.delay, self._abort, [scope, step]))
            elif fault.kind == "exit" and fault.victim != SERVER:
                time.sleep(fault.delay)
                raise Leaving
            else:
                self._worker.cue(fault)

    def _abort(self, scope, step):
        self._call(scope, "abort", lambda: scope.handle.abort("chaos"), step=step)

    def _call(self, scope, name, action, is_right=None, timed=False, forms=None, step=None):
        journal, timeout = self._worker.journal, self._plan.timeout(self._number, name)
        self._worker.stop_if_exiting()
        place = self._number, self._step if step is None else step, name, *scope[:3]
        key = journal.begin(self._process, *place, forms, timeout)
        returned = []
        try:
            options = {"timeout": timeout} if timed else {}
            self._worker.interruptibly(action, options, returned)
        except BaseException as error:
            ours = isinstance(error, StatelessError)
            text = str(error) if ours else traceback.format_exc()
            kind = GroupTimeoutError if isinstance(error, GroupTimeoutError) else type(error)
            journal.end(key, time.monotonic(), kind.__name__, ours and error.ranks, text)
            if returned and is_right:  # Ctrl-C came just too late, and what was made must be closed
                is_right(returned[0])
            self._failed = name
            self._worker.stop_if_exiting()
            raise
        ended, (result,) = time.monotonic(), returned
        seat = [result.rank, result.parent_ranks] if result is not None and name in _GROWS else None
        journal.end(key, ended, "ok" if not is_right or is_right(result) else "wrong", seat=seat)
        return result


def _nesting(op):
    return (op.name in OPENERS) - (op.name == "close")
