"""Drives the coordinator through seeded orders of calls, faults, `grow` and restarts."""

import itertools
from collections import Counter

import pytest

from stateless_pg._group.client.memory import Memory
from stateless_pg._group.protocol import messages
from tests.group.simulation.member import COMM, Member
from tests.group.simulation.world import World

CALLS = "join", "subgroup", "shrink", "grow", "enlist"
OUTCOMES = {f"broken: {kind}" for kind in ("lost", "timeout", "mismatch", "aborted")}
OUTCOMES |= {f"{call}: seated by a later server" for call in CALLS[:-1]}
OUTCOMES |= {"grow: too few", "handed", "shrunk to fewer", "caught up", "store: rolled back"}
OUTCOMES |= {"store: ok", "calls: agreed", "retired", "say: clear"}
for call in (*CALLS, "collective", "send", "recv", "await"):
    OUTCOMES |= {f"{call}: ok", f"{call}: error"}
#: Each gives a server whose groups can resume.
SEEDS = range(1, 60, 5)
RARE = {"grow: nobody", "store: repeated", "left a message behind"}
RARE |= {"enlist: seated by a later server"}


@pytest.mark.parametrize(
    ("runs", "wanted"), [(200, OUTCOMES), pytest.param(3000, RARE, marks=pytest.mark.long)]
)
def test_every_waiter_gets_exactly_one_answer_and_nothing_is_lost(runs, wanted):
    seen = Counter()
    for seed in range(runs):
        world = World(seed)
        try:
            world.play()
        except Exception as error:
            raise AssertionError(f"World({seed}).play() failed") from error
        seen += world.seen
    assert not wanted - set(seen), "the generated orders no longer reach every outcome"


def formed(size, seed=1):
    world = World(seed)
    members = [Member(world, ["join", "job", size, rank]) for rank in range(size)]
    world.settle()
    return world, members


def killed_before(world, is_fatal, count):
    """The server dies just before it sends the `count`-th such message."""
    out, sent = world.server.coordinator.out, 0
    while True:
        if out.messages and is_fatal(out.messages[0][1]):
            if (sent := sent + 1) == count:
                return world.server.restart(world.random, is_cut=False)
            world.server.write(None)
        elif out.messages:
            world.server.write(None)
        else:
            assert not world.run(1), "it sent too few"


def is_seat(message):
    return message[:2] == ["ok", 0]


def test_a_grow_that_failed_on_one_member_fails_on_the_rest():
    for seed in SEEDS:
        world, members = formed(3, seed)
        for member in members:
            member.do("collective", member.grow(1))
        world.settle()
        world.expire(members[0].joining)
        killed_before(world, lambda message: message[:2] == ["error", 0], 2)
        world.settle()
        assert world.seen["grow: too few"] == 3


@pytest.mark.parametrize("heard", [0, 1])
def test_a_shrink_forms_whoever_had_heard_of_it(heard):
    for seed in SEEDS:
        world, members = formed(3, seed)
        for member in members:
            member.do("derive", member.subgroup_or_shrink("shrink"))
        killed_before(world, is_seat, heard + 1)
        world.settle()
        assert world.seen["shrink: ok"] == 3


@pytest.mark.parametrize("then", ["closes the parent", "asks for another"])
def test_a_rank_gets_the_subgroup_that_its_fellow_has_gone_on_from(then):
    for seed in SEEDS:
        world, members = formed(2, seed)
        for member in members:
            member.do("derive", member.subgroup_or_shrink("subgroup", [0, 1]))
        killed_before(world, is_seat, 2)
        first, second = (member.joining for member in members)
        while members[0].joining:
            assert not world.run(1)
        first.process = "a keeper that is slow"
        world.frozen.add(first.process)
        again = members[0].subgroup_or_shrink("subgroup", [0, 1])
        members[0].close() if then == "closes the parent" else members[0].do("derive", again)
        world.run(1000)
        world.frozen.clear()
        world.run(1000)
        assert second.group is first.group


def test_a_survivor_is_not_given_up_while_its_parent_waits_for_a_frozen_rank():
    world, members = formed(3)
    world.frozen.add(members[2].process)
    for member in members[:2]:
        member.do("derive", member.subgroup_or_shrink("shrink"))
    world.settle()
    survivors = [member.joining for member in members[:2]]
    world.expire(survivors[0])
    killed_before(world, is_seat, 2)
    world.settle()
    assert survivors[0].group and survivors[0].group is survivors[1].group


@pytest.mark.parametrize("by", ["barrier", "message"])
def test_a_store_that_lost_a_dead_ranks_change_says_so(by):
    world, members = formed(3)
    reader, _, writer = members
    for member in members:
        del member.threads["keeper"]  # so that nobody copies the change
    writer.do("store", writer.use_store(["add", b"a", 1]))
    world.run(1000)
    if by == "barrier":
        for member in members:
            member.do("collective", member.meet("barrier"))
    else:
        writer.do("send", writer.send_letter(0))
        reader.do("recv", reader.receive(2))
    world.run(1000)
    writer.stop("died", "died")
    for member in members[:2]:
        member.start("keeper", member.keep())
    for _ in range(2):
        world.server.restart(world.random, is_cut=False)
        world.settle()
        reader.do("store", reader.use_store(["get", [b"a"]]))
        world.settle()
    assert world.seen["store: error"] == 2


def test_no_rank_may_abort_after_a_restart_while_another_is_holding():
    for seed in SEEDS:
        world, (hasty, holder) = formed(2, seed)
        holder.say("holding")
        world.settle()
        hasty.say("leaving")
        hasty.say("impatient")
        world.server.restart(world.random, is_cut=False)
        world.settle()
        assert "clear" not in hasty.news


def test_calls_are_reported_again_in_the_same_batches():
    memory, ends = Memory(), (0, 2, 3, 6)
    reports = [messages.calls(COMM, -1, a, ["x"] * (b - a)) for a, b in itertools.pairwise(ends)]
    for report in reports:
        memory.sent(report)
    memory.terms = {"rank": 0}
    memory.heard(["agreed", COMM, -1, 2])
    again = [message for message in memory.replay() if message[0] == "calls"]
    assert again == [messages.calls(COMM, -1, 2, []), *reports[1:]]
