"""A few rounds, and proof that the oracle objects when the package is broken on purpose."""

import os
import signal
import time

import pytest

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg._comm.plan.refusal_counts import Refusals
from stateless_pg._group.client.data import DataLine
from stateless_pg._group.client.inbox import Inbox
from stateless_pg._group.client.member import Member
from stateless_pg._group.client.memory import Memory
from stateless_pg._group.client.objects import Objects
from stateless_pg._group.server.coordinator.forming import Forming, Growth
from stateless_pg._group.server.coordinator.group import Group as Rules
from stateless_pg._group.server.coordinator.restoration import Restoration
from stateless_pg._group.server.coordinator.storage import Storage
from tests.chaos import conductor, operations, oracle, processes
from tests.chaos import plan as plans
from tests.chaos.__main__ import main
from tests.chaos.plan import SERVER, WITHIN, Fault, Group, Op, Plan
from tests.support import eventually

_COMMUNICATOR = Op("communicator", "shm"), Op("all_reduce"), Op("close")
_SCRIPT = Op("join"), Op("all_gather_obj"), *_COMMUNICATOR, *[Op("barrier")] * 300, Op("close")
_GROUP = Group((0, 1, 2), SERVER, _SCRIPT, (Op("shrink"), Op("all_gather_obj"), Op("close")))
QUIET = Plan(0, (_GROUP,), {0: 0, 1: 0, 2: 0}, ())
KILL = QUIET._replace(faults=(Fault("kill", victim=2, cue=2, group=0, step=6, delay=0),))


@pytest.mark.long
def test_seeded_rounds_keep_the_contract(crowd):
    assert crowd.start(main, ["--seed", "74", "--rounds", "8", "--jobs", "8"]).result(100) == 0


def _blame_rank_0(patch):
    loss = Rules.loss
    patch.setattr(Rules, "loss", lambda self, ranks: loss(self, ranks)._replace(ranks=[0]))


def _tell_late(patch):
    leave = Rules.leave

    def slowly(self, rank, how, *rest):
        time.sleep(0.3 * (how == "died"))
        leave(self, rank, how, *rest)

    patch.setattr(oracle, "PROMISE", 0.1)
    patch.setattr(oracle, "ALLOWANCE", 0.0)
    patch.setattr(Rules, "leave", slowly)


def _hang(patch):
    patch.setattr(conductor, "_HANG_SECONDS", 0.5)
    patch.setattr(StatelessProcessGroup, "barrier", lambda *_, **__: signal.pause())


def _replace(owner, name, function):
    return lambda patch: patch.setattr(owner, name, function)


def _last_of(waiting):
    return next(reversed(waiting or ()), None)


def _only(*steps):
    return QUIET._replace(groups=(_GROUP._replace(script=(Op("join"), *steps, Op("close"))),))


def _on_tensors(name):
    return _only(Op("communicator", "shm"), Op(name), Op("close"))


def _linger(group, d):
    """As a step: it lasts until the restart has been."""
    return lambda **_: eventually(lambda: group._member.lifeline.losses), bool


def _double_a_message(patch):
    """The new server has the first message again, in place of the second."""
    keep, report, firsts = Memory.keep, Memory.report, {}

    def noting(self, piece):
        firsts.setdefault(piece.number, piece.parts)
        keep(self, piece)

    def stale(self):
        pieces, facts = report(self)
        return [each._replace(parts=firsts[each.number]) for each in pieces], facts

    patch.setattr(Memory, "keep", noting)
    patch.setattr(Memory, "report", stale)


def _lose_messages(patch):
    report = Memory.report
    patch.setattr(plans, "LONG", 3.0)
    patch.setattr(Memory, "report", lambda self: ([], report(self)[1][-1:]))


def _without_the_store(restoration, now):
    return len(restoration._reports) == 3


_BEFORE, _AFTER = ("send_obj", "recv_obj", "send_obj", "store_write"), ("recv_obj", "store_read")
RESTART = _only(*map(Op, (*_BEFORE, "barrier", "linger", *_AFTER, "barrier")))._replace(
    faults=(Fault("kill+start", SERVER, cue=0, group=0, step=6, delay=0, seconds=0.001),),
    resume_within=WITHIN,
)
GROW = _only(Op("grow", 2), Op("all_gather_obj"), Op("close"))
GROW = GROW._replace(
    groups=(GROW.groups[0]._replace(newcomers=(3, 4)),), mains=dict.fromkeys(range(5), 0)
)
#: These take seconds each.
SLOW_SABOTAGE = {
    "doubled": (_double_a_message, RESTART, "wrong data"),
    "lost": (_lose_messages, RESTART, "no fault touched"),
    "store": (_replace(Restoration, "advance", _without_the_store), RESTART, "wrong data"),
    "ranks": (
        _replace(Growth, "members", lambda g: g.newcomers() + Forming.members(g)),
        GROW,
        "wrong data",
    ),
}
SABOTAGE = {
    "refused objects": (
        _replace(Member, "_with_refusals", lambda _, call: call),
        _only(Op("objects_refused_by_one")),
        "wrong data",
    ),
    "refused tensors": (
        _replace(Refusals, "note", lambda *_: None),
        _on_tensors("tensors_refused_by_one"),
        "wrong data",
    ),
    "objects": (_replace(Objects, "decode_all", lambda *_: []), QUIET, "wrong data"),
    "tensors": (_replace(PyNcclCommunicator, "all_reduce", lambda *_: None), QUIET, "wrong data"),
    "barrier": (
        _replace(PyNcclCommunicator, "barrier", lambda comm: time.sleep(0.5 * (comm.rank == 2))),
        _only(Op("communicator", "shm"), *[Op("tensor_barrier")] * 2, Op("close")),
        "before every rank",
    ),
    "order": (
        _replace(Inbox, "_first_for", lambda inbox, src: _last_of(inbox._waiting.get(src))),
        _only(*[Op("stream_objects")] * 5, Op("barrier")),
        "wrong data",
    ),
    "error": (
        _replace(StatelessProcessGroup, "barrier", lambda g, **_: g.abort() or g.split(0)),
        QUIET,
        "no fault",
    ),
    "blame": (_blame_rank_0, KILL, "had done no such thing"),
    "delay": (_tell_late, KILL, "late news"),
    "sockets": (
        _replace(DataLine, "close", lambda self, kept=[]: kept.append(self)),
        QUIET,
        "'descriptors'",
    ),
    "keys": (_replace(Storage, "free", lambda *_: None), QUIET, "'keys'"),
    "crash": (_replace(PyNcclCommunicator, "destroy", lambda _: os._exit(3)), QUIET, "a crash"),
    "hang": (_hang, QUIET, "a hang"),
}


def _play(plan, sabotage):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "_SETTLE_SECONDS", 0.2 if sabotage else 5)
        patch.setattr(operations, "linger", _linger, raising=False)
        conductor.warm_up()
        if sabotage:
            sabotage(patch)
        return conductor.play(plan)


def test_the_oracle_accepts_the_round_that_is_sabotaged_below(crowd):
    verdict = crowd.start(_play, KILL, None).result(60)
    assert not verdict.problems, verdict.account
    assert verdict.outcomes["PeerLostError"] == 4


@pytest.mark.long
@pytest.mark.parametrize(("plan", "feature"), [(RESTART, "a restart"), (GROW, "grow")])
def test_and_those_with_a_restart_and_with_newcomers(crowd, plan, feature):
    verdict = crowd.start(_play, plan, None).result(60)
    assert not verdict.problems, verdict.account
    assert (verdict.features, set(verdict.outcomes)) == ({feature}, {"ok"})


@pytest.mark.parametrize(
    "what", [*SABOTAGE, *(pytest.param(each, marks=pytest.mark.long) for each in SLOW_SABOTAGE)]
)
def test_the_oracle_objects_to_a_broken_package(crowd, what):
    sabotage, plan, objection = (SABOTAGE | SLOW_SABOTAGE)[what]
    verdict = crowd.start(_play, plan, sabotage).result(60)
    assert any(objection in problem for problem in verdict.problems), verdict.problems
    assert "group 0: processes (0, 1, 2)" in verdict.account
