"""Holds a round's journal to the failure contract. It uses nothing of the package.

An error must be explained by something that the journal shows to have happened before it, to the
very ranks that it names, and must come in time after that.
"""

import math
from collections import Counter
from typing import NamedTuple

from tests.chaos.plan import (
    OBJECT_COLLECTIVES,
    RECEIVES,
    SERVER,
    SHORT,
    TENSOR_COLLECTIVES,
    TRANSFERS,
)

#: The contract's bound on news of a death or an abort, and on overrunning a timeout.
PROMISE = 1.0
#: Added to each bound, as a round's dozens of threads share a few cores with other rounds.
ALLOWANCE = 1.0

_FORMING = ("join", "subgroup", "split", "shrink")
_NEEDS_ALL = (*OBJECT_COLLECTIVES, *TENSOR_COLLECTIVES, "split", "communicator")
_STOPS = ("pause", "stall", "freeze")
_TOLD = ("PeerLostError", "AbortedError")


class Span(NamedTuple):
    """Peers may know of an event from `began`, and are owed the news from `sure`."""

    began: float
    sure: float
    killed: bool = False


class Oracle:
    def __init__(self, plan, calls, blows):
        self._plan = plan
        self._calls = calls
        self._blows = blows
        exits = {blow.victim: blow.began for blow in blows if blow.kind == "exit"}
        # An exit cuts its daemon threads short, in whatever way.
        self._judged = [c for c in calls if c.outcome and c.ended < exits.get(c.process, math.inf)]

    def problems(self):
        found = [(call, self._objection(call)) for call in self._judged]
        zero = self._calls[0].began if self._calls else 0
        return [f"{problem}: {call.describe(zero)}" for call, problem in found if problem]

    def injected(self):
        """Each fault that struck, by its victim and by what the victim's cue was doing."""
        struck = Counter()
        for blow in self._blows:
            struck[blow.kind, "server" if blow.victim == SERVER else "rank", self._phase(blow)] += 1
        for call in self._calls:
            struck["abort", "rank", self._phase_at(call.group, call.step)] += call.name == "abort"
        return +struck

    def outcomes(self):
        return Counter(call.outcome for call in self._judged)

    def notices_of_kills(self):
        lost = [call for call in self._judged if call.outcome == "PeerLostError"]
        return [
            self._delay(call, kills)
            for call in lost
            if (kills := [span for span in self._causes(call) or () if span.killed])
        ]

    def _objection(self, call):
        if call.outcome == "wrong":
            return "wrong data"
        stops = [blow for blow in self._stops(call, call.process) if blow.until > call.began]
        stopped = sum(min(blow.until, call.ended) - blow.began for blow in stops)
        if call.ended - call.began - stopped > call.timeout + PROMISE + ALLOWANCE:
            return "it outlasted its timeout"
        if call.name == "again":
            return self._object_to_repeat(call)
        if call.outcome == "ok":
            return self._object_to_success(call)
        if not self._is_touched(call):
            return "an error in a group that no fault touched"
        if call.outcome == "KeyboardInterrupt":
            return self._object_to_interrupt(call)
        if call.outcome == "GroupTimeoutError":
            return self._object_to_timeout(call)
        if call.outcome == "RendezvousError" and call.name == "shrink":
            return None if self._came_late(call) else "left out of a shrink that it called in time"
        if call.outcome not in _TOLD:
            return "not an error that the contract gives for these faults"
        if not (causes := self._causes(call)):
            return "it names ranks that had done no such thing"
        return "late news" if self._delay(call, causes) > PROMISE + ALLOWANCE else None

    def _is_touched(self, call):
        victims = {fault.victim for fault in self._plan.faults_on(call.group)}
        aborts = [c for c in self._calls if c.name == "abort" and c.group == call.group]
        blows = [blow for blow in self._blows if blow.victim in victims]
        return any(event.began < call.ended for event in aborts + blows)

    def _object_to_success(self, call):
        if call.name in _NEEDS_ALL or call.name == "join":
            came = {c.process for c in self._alike(call) if c.began < call.ended}
            if call.name in (*OBJECT_COLLECTIVES, "tensor_barrier", "join") and came != set(
                call.members
            ):
                return "it returned before every rank had called it"
        return None

    def _object_to_repeat(self, call):
        first = next(c for c in self._of(call.process, call.scope) if c.failed)
        if call.outcome == "KeyboardInterrupt" or (call.outcome, call.ranks) == (
            first.outcome,
            first.ranks,
        ):
            return None
        return "a broken group did not raise the same cause again"

    def _object_to_interrupt(self, call):
        for blow in self._blows:
            if (blow.kind, blow.victim) == ("interrupt", call.process):
                late = call.ended - max(call.began, blow.landed) > PROMISE + ALLOWANCE
                return "Ctrl-C was seen late" if late else None
        return "nobody interrupted it"

    def _causes(self, call):
        """The events that explain its error, or None unless each rank that it names has one."""
        named = [call.members[rank] for rank in call.ranks]
        if call.outcome == "AbortedError":
            each = [self._aborts(process, call) for process in named]
        elif named:
            each = [self._departures(process, call) for process in named]
        else:
            each = [] if self._server(call) in call.members else [self._server_ends(call)]
        each = [[span for span in spans if span.began < call.ended] for spans in each]
        return [span for spans in each for span in spans] if all(each) else None

    def _aborts(self, process, call):
        return [
            Span(c.began, c.began if c.name == "shrink" else c.ended)
            for c in self._calls
            if c.process == process
            and {c.scope, c.forms} & ({call.scope, call.forms} - {None})
            and (c.name in ("abort", "unwind", "shrink") or c.outcome == "KeyboardInterrupt")
        ]

    def _departures(self, process, call):
        spans = [self._end(b) for b in self._blows if (b.kind, b.victim) == ("kill", process)]
        theirs = self._of(process, call.scope)
        # What returned on a rank completes on the others, though that rank then leaves in order.
        if call.name in _NEEDS_ALL and any(
            c.step == call.step and c.name == call.name and c.outcome == "ok" for c in theirs
        ):
            return spans
        spans += [self._end(b) for b in self._blows if (b.kind, b.victim) == ("exit", process)]
        # A rank that aborts and then leaves has aborted, but its reason travels by the server.
        told = not self._stops(call, self._server(call))
        if told and call.name not in _FORMING and any(c.name == "unwind" for c in theirs):
            unwinding = [c for c in theirs if c.outcome == "KeyboardInterrupt"]
            if not any(c.name == "close" for c in unwinding):
                return spans
        for c in self._calls:
            closes = c.name in ("close", "unwind") and c.scope == call.scope
            closes = closes and c.communicator in (None, call.communicator)
            gives_up = c.outcome != "ok" and c.forms and c.forms in (call.scope, call.forms)
            if c.process == process and (closes or gives_up):
                spans.append(Span(c.began, c.ended))
        return spans + (self._server_ends(call) if process == self._server(call) else [])

    def _server_ends(self, call):
        """An embedded server that is left in order stays for as long as others use it."""
        server, root = self._server(call), f"g{call.group}"
        spans = [
            self._end(blow)
            if blow.kind == "kill" or server == SERVER
            else Span(blow.began, math.inf)
            for blow in self._blows
            if blow.victim == server and blow.kind in ("kill", "exit")
        ]
        for c in self._of(server, root):
            closes = c.name in ("close", "unwind") and not c.communicator
            if closes or (c.name == "join" and c.failed):
                spans.append(Span(c.began, math.inf))
        return spans

    def _delay(self, call, causes):
        owed = max(call.began, min(span.sure for span in causes))
        return call.ended - self._thawed(call, owed, self._server(call))

    def _object_to_timeout(self, call):
        server = self._server(call)
        stopped = {b.victim for b in self._blows if b.kind in _STOPS[1:] and b.began < call.ended}
        if call.name != "join" and not stopped & {server, *self._plan.groups[call.group].members}:
            return "a timeout, though nobody was frozen"
        if call.name in _NEEDS_ALL and not stopped & {server, call.process}:
            finished = {c.process for c in self._alike(call) if c.outcome == "ok"}
            for blow in self._blows:
                needed = blow.kind == "kill" and blow.victim in set(call.members) - finished
                if needed and call.ended - max(call.began, blow.landed) > PROMISE + ALLOWANCE:
                    return "a timeout, long after a death that it should have told of"
        # The first call to run out of time gives its cause to all the others.
        expired = [
            c
            for c in self._calls
            if (c.scope, c.members) == (call.scope, call.members)
            and c.began + c.timeout <= min(c.ended, call.ended)
        ]
        if not expired:
            return "a timeout before any call had run out of time"
        named = [call.members[rank] for rank in call.ranks]
        if not named:
            gone = call.name == "join" and self._server_ends(call)
            outside = server not in call.members and (server in stopped or gone)
            # Gloo is judged by call counts, which say nothing of a rank that stopped in the call.
            nameless = [c for c in expired if c.outcome == call.outcome and not c.ranks]
            on_gloo = [c for c in (call, *nameless) if self._is_on_gloo(c)]
            begun = {c.process for one in on_gloo for c in self._alike(one) if c.began < call.ended}
            inside = stopped & begun
            return None if outside or inside else "a timeout that names nobody"
        if call.name == "recv_any" and "from any rank" in call.text:
            left = [p for p in call.members if self._has_left(p, call)]
            if call.process in named or {call.process, *named, *left} != set(call.members):
                return "a receive from any rank did not name the ranks that could have sent"
            named = [call.members[call.members.index(call.process) - 1]]  # the one that was to
        # A server that runs again names those who have not got through, though it held them up.
        if call.name != "barrier" and any(b.until < call.ended for b in self._stops(call, server)):
            return None
        # So does a rank that runs again just before the deadline of a call that has several steps.
        if call.name in ("communicator", "split") and any(
            0 < c.began + c.timeout - blow.until < ALLOWANCE and blow.kind == "stall"
            for c in expired
            for blow in self._stops(call, c.process)
        ):
            return None
        if any(all(p in stopped or self._was_absent(p, c) for p in named) for c in expired):
            return None
        return "a timeout that names a rank that was there"

    def _was_absent(self, process, call):
        """Whether `process` was elsewhere as `call` ran out of time, and had not done its part."""
        due = call.began + call.timeout
        theirs = [c for c in self._calls if (c.process, c.group) == (process, call.group)]
        step = call.step - (call.name in RECEIVES)
        for c in theirs:
            if c.step == step and c.name not in ("abort", "again") and c.began < due - ALLOWANCE:
                return c.outcome != "ok" and (c.ended < call.ended or self._has_ended(process, due))
        return True

    def _has_left(self, process, call):
        return any(span.began < call.ended for span in self._departures(process, call))

    def _has_ended(self, process, when):
        ends = [b for b in self._blows if b.victim == process and b.kind in ("kill", "exit")]
        return any(blow.began < when for blow in ends)

    def _came_late(self, call):
        first = min(c.began for c in self._alike(call))
        return call.timeout == SHORT and (
            self._thawed(call, call.began, self._server(call)) > first + call.timeout - ALLOWANCE
        )

    def _thawed(self, call, when, *others):
        """`when`, or the end of a stop that held the call up, if that is later."""
        stops = self._stops(call, call.process, *others)
        return max([when] + [min(blow.until, call.ended) for blow in stops])

    def _stops(self, call, *processes):
        blows = [blow for blow in self._blows if blow.kind in _STOPS and blow.victim in processes]
        return [blow for blow in blows if blow.began < call.ended]

    def _is_on_gloo(self, call):
        group = self._plan.groups[call.group]
        return (group.script + group.recovery)[call.communicator or call.step].detail == "gloo"

    def _phase(self, blow):
        fault = next(fault for fault in self._plan.faults if fault.victim == blow.victim)
        calls = [c for c in self._calls if (c.process, c.group) == (fault.cue, fault.group)]
        begun = [call.step for call in calls if call.began < blow.landed]
        return self._phase_at(fault.group, max(begun, default=0))

    def _phase_at(self, number, step):
        group = self._plan.groups[number]
        name = (group.script + group.recovery)[step].name
        if name in (*TENSOR_COLLECTIVES, *TRANSFERS):
            return "tensors"
        phases = {"join": "join", "communicator": "start-up", "close": "teardown"}
        return phases.get(name, "deriving" if name in _FORMING else "objects")

    def _server(self, call):
        return self._plan.groups[call.group].server

    def _of(self, process, scope):
        return [c for c in self._calls if (c.process, c.scope) == (process, scope)]

    def _alike(self, call):
        """The same call on every rank."""
        key = call.scope, call.step, call.name
        return [
            c for c in self._calls if (c.scope, c.step, c.name) == key and c.process in call.members
        ]

    @staticmethod
    def _end(blow):
        return Span(blow.began, blow.landed, killed=blow.kind == "kill")
