"""Holds a round's journal to the failure contract. It uses nothing of the package.

An error must be explained by something that the journal shows to have happened before it, to the
very ranks that it names, and must come in time after that.
"""

import itertools
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from tests.chaos.plan import (
    OBJECT_COLLECTIVES,
    RECEIVES,
    RESTARTS,
    SERVER,
    SHORT,
    TENSOR_COLLECTIVES,
    TRANSFERS,
)

#: The contract's bound on news of a death or an abort, and on overrunning a timeout.
PROMISE = 1.0
#: Added to each bound, as a round's dozens of threads share a few cores with other rounds.
ALLOWANCE = 1.0
#: However late its server is, a group's absent member is waited for this long after the others.
QUIET = 1.0

_FORMING = ("join", "subgroup", "split", "shrink", "grow", "enlist")
_NEEDS_ALL = (*OBJECT_COLLECTIVES, *TENSOR_COLLECTIVES, "split", "grow", "communicator")
_STOPS = ("pause", "stall", "freeze")
_ENDS = ("kill", "exit")
_TOLD = ("PeerLostError", "AbortedError")


class Span(NamedTuple):
    """Peers may know of an event from `began`, and are owed the news from `sure`."""

    began: float
    sure: float
    killed: bool = False


def judge(plan, calls, blows):
    """A newcomer that was struck may never have said its rank, so each possible one is tried."""
    seats = {c.process: c.seat[0] for c in calls if c.seat}
    grown = next((c for c in calls if c.seat), None)
    if not grown:
        return Oracle(plan, calls, blows)
    kept = next((c.members for c in calls if c.name == "grow" and c.forms == grown.forms), [])
    orders = [
        [*kept, *order] for order in itertools.permutations(plan.groups[grown.group].newcomers)
    ]
    fitting = [order for order in orders if all(order[r : r + 1] == [p] for p, r in seats.items())]
    oracles = [
        Oracle(plan, [replace(c, members=order) if c.members is None else c for c in calls], blows)
        for order in fitting or orders
    ]
    return min(oracles, key=lambda oracle: len(oracle.problems()))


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

    def features(self):
        had = {"a restart" for blow in self._blows if blow.kind in RESTARTS}
        return had | {"grow" for call in self._calls if call.name == "grow"}

    def notices_of_kills(self):
        """Counted from when each was owed, which an outage puts off."""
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
        if call.outcome == "RendezvousError" and call.name in _FORMING and self._overslept(call):
            return None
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
        if call.name in ("grow", "enlist"):
            return self._object_to_growth(call)
        if call.name in _NEEDS_ALL or call.name == "join":
            came = {c.process for c in self._alike(call) if c.began < call.ended}
            if call.name in (*OBJECT_COLLECTIVES, "tensor_barrier", "join") and came != set(
                call.members
            ):
                return "it returned before every rank had called it"
        return None

    def _object_to_growth(self, call):
        parties = self._parties(call)
        newcomers = self._plan.groups[call.group].newcomers
        members = next((c.members for c in parties if c.name == "grow"), [None])
        came = {c.process for c in parties if c.began < call.ended}
        if not came >= {*members, *(newcomers if call.seat else ())}:
            return "it returned before every rank had called it"
        seats = [c.seat for c in parties if c.outcome == "ok"]
        if len({str(seat and seat[1]) for seat in seats}) > 1:
            return "the ranks disagree on the result of a grow"
        if call.seat:
            return "a rank was given twice" if seats.count(call.seat) > 1 else None
        since = self._thawed(call, call.began, self._server(call), *newcomers)
        waiting = [c for c in parties if c.name == "enlist" and c.ended > call.ended]
        if any(
            max(since, c.began) < call.ended - ALLOWANCE
            for c in waiting
            if not self._has_ended(c.process, call.ended)
        ):
            return "it did not admit a newcomer that was waiting"
        return None

    def _object_to_shortfall(self, call):
        """A timeout of a `grow` for want of newcomers, or of a newcomer for want of a `grow`."""
        parties, server = self._parties(call), self._server(call)
        if not (expired := [c for c in parties if c.began + c.timeout <= min(c.ended, call.ended)]):
            return "a timeout before any call had run out of time"
        grows = [c for c in parties if c.name == "grow"]
        needed = set(self._plan.groups[call.group].newcomers) - {call.process}
        if call.name == "enlist":
            if not any(c.seat for c in grows) and any(c.outcome == "ok" for c in grows):
                return None  # those calls answer for having left it out
            needed |= set(grows[0].members if grows else [None])
        stopped = [b for b in self._stops(call, server, call.process, *needed) if b.kind != "pause"]
        ended = any(span.began < call.ended for span in self._server_ends(call))
        if stopped or ended or any(self._fell_in_outage(c) for c in expired):
            return None
        if any(self._was_absent(process, c) for process in needed for c in expired):
            return None
        return "a timeout of a grow to which all had come"

    def _parties(self, call):
        return [c for c in self._calls if c.group == call.group and c.name in ("grow", "enlist")]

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
        elif self._server(call) in call.members:
            each = []
        else:
            each = [self._server_ends(call) + self._overslept(call)]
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
        spans += self._given_up(process, call)
        theirs = self._of(process, call.scope)
        # What returned on a rank completes on the others, though that rank then leaves in order.
        if call.name in _NEEDS_ALL and any(
            c.step == call.step and c.name == call.name and c.outcome == "ok" for c in theirs
        ):
            return spans
        spans += [self._end(b) for b in self._blows if (b.kind, b.victim) == ("exit", process)]
        # A rank that aborts and then leaves has aborted, but its reason travels by the server.
        told = not self._stops(call, self._server(call)) and not (
            call.communicator and any(back > call.began for _, back in self._outages(call))
        )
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
            self._not_back(call, blow)
            if server == SERVER and self._plan.resume_within
            else self._end(blow)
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

    def _not_back(self, call, blow):
        """A member waits for its server from when it could see the loss, and no less."""
        within = self._plan.resume_within
        seen = max([blow.landed] + [stop.until for stop in self._stops(call, call.process)])
        return Span(blow.began + within, seen + within)

    def _restarts(self, call):
        blows = [b for b in self._blows if b.kind in RESTARTS and b.began < call.ended]
        return blows if self._server(call) == SERVER else []

    def _given_up(self, process, call):
        """A member that stays stopped for as long as a restarted server waits counts as lost."""
        within = self._plan.resume_within
        return [
            Span(restart.began + within, self._latest_resume(restart))
            for restart in self._restarts(call)
            for stop in self._stops(call, process)
            if stop.kind != "pause"
            and stop.began < restart.until + ALLOWANCE
            and stop.until > restart.began + within
        ]

    def _overslept(self, call):
        """Such a member learns of it when it wakes."""
        return [s for s in self._given_up(call.process, call) if s.began < call.ended]

    def _latest_resume(self, restart):
        return max(restart.landed + self._plan.resume_within, restart.until + QUIET)

    def _outages(self, call):
        """From each restart until its group could resume: at once, unless a member is away."""
        outages = []
        for restart in self._restarts(call):
            back, latest = restart.until, self._latest_resume(restart)
            for began, until in self._absences(call):
                if began < restart.until + ALLOWANCE and until > restart.began:
                    back = max(back, min(until, latest))
            # One that was itself stopped only then begins to wait for those who have left.
            for stop in self._stops(call, call.process):
                if self._overslept(call) and stop.until > restart.began:
                    back = max(back, stop.until + self._plan.resume_within)
            outages.append((restart.began, back))
        return outages

    def _absences(self, call):
        """When members could not come back to a new server, which had no word of that."""
        members = {
            *call.members,
            *(self._plan.groups[call.group].newcomers * ("+" in (call.forms or ""))),
        }
        spans = [
            (b.began, b.until) for b in self._blows if b.victim in members and b.kind in _STOPS
        ]
        ends = [(b.began, b.landed) for b in self._blows if b.victim in members and b.kind in _ENDS]
        # One that gave up on a group as it formed has no memory of it.
        ends += [
            (c.began, c.ended)
            for c in self._calls
            if c.failed and c.forms and c.forms in (call.scope, call.forms) and c is not call
        ]
        for began, landed in ends:
            if any(r.began < landed + PROMISE for r in self._restarts(call)):
                spans.append((began, math.inf))
        return spans

    def _fell_in_outage(self, call):
        """Whether it ran out of time before its group was back, so no server could say why."""
        due = call.began + call.timeout
        return any(
            began < call.ended and due < back + PROMISE for began, back in self._outages(call)
        )

    def _delay(self, call, causes):
        owed = max(call.began, min(span.sure for span in causes))
        return call.ended - self._thawed(call, owed, self._server(call))

    def _object_to_timeout(self, call):
        server = self._server(call)
        if call.name == "enlist" or (call.name == "grow" and "newcomers came" in call.text):
            return self._object_to_shortfall(call)
        stopped = {b.victim for b in self._blows if b.kind in _STOPS[1:] and b.began < call.ended}
        frozen = stopped & {server, *self._plan.groups[call.group].processes}
        if (
            call.name != "join"
            and not frozen
            and not (call.name == "grow" and self._fell_in_outage(call))
        ):
            return "a timeout, though nobody was frozen"
        if call.name in _NEEDS_ALL and not stopped & {server, call.process}:
            finished = {c.process for c in self._alike(call) if c.outcome == "ok"}
            for blow in self._blows:
                needed = blow.kind == "kill" and blow.victim in set(call.members) - finished
                if needed and call.ended - self._resumed(call, blow.landed) > PROMISE + ALLOWANCE:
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
            if any(self._fell_in_outage(c) for c in expired):
                return None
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
        return max([self._resumed(call, when)] + [min(blow.until, call.ended) for blow in stops])

    def _resumed(self, call, when):
        backs = [min(back, call.ended) for _, back in self._outages(call)]
        return max(call.began, when, *backs)

    def _stops(self, call, *processes):
        blows = [blow for blow in self._blows if blow.kind in _STOPS and blow.victim in processes]
        return [blow for blow in blows if blow.began < call.ended]

    def _is_on_gloo(self, call):
        group = self._plan.groups[call.group]
        backend = (group.script + group.recovery)[call.communicator or call.step].detail
        return backend in ("gloo", "mixed", "mixed, 0 alone", "mixed, dealt")

    def _phase(self, blow):
        fault = next(fault for fault in self._plan.faults if fault.victim == blow.victim)
        fault = fault if blow.fault is None else self._plan.faults[blow.fault]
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
