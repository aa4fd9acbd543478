"""Draws actions and faults, moves messages, and checks that whatever waits has a reason to."""

import random
from collections import Counter

from stateless_pg._group.protocol.messages import ANY
from tests.group.simulation.member import Member
from tests.group.simulation.network import Server

SIZES = {"a": 3, "b": 2, "c": 4}
#: A run keeps to a few of these, so that their calls often meet each other and its faults.
THEMES = (
    ("barrier", "small", "large"),
    ("send", "send", "recv", "recv_any"),
    ("store", "store", "store", "await", "barrier"),
    ("subgroup", "subgroup", "shrink"),
    ("grow", "grow", "enlist", "expire"),
    ("calls", "calls", "say", "say", "say"),
    ("join", "expire"),
)
FAULTS = ("die", "close", "close", "abort", "expire", "freeze", "thaw")


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.server = Server(is_resumable=seed % 5 > 0)
        self.members, self.groups, self.seen = [], {}, Counter()
        #: Processes: those that make no move, and those that a new server has waited for in vain.
        self.frozen, self.overslept = set(), set()
        #: The members whose word "holding" some server has had.
        self.holders = set()
        self.was_cut = False

    def play(self):
        rng, server = self.random, self.server
        actions = [action for theme in rng.sample(THEMES, rng.randint(1, 3)) for action in theme]
        actions = actions * 3 + rng.sample(FAULTS, rng.randint(0, 4))
        may_cut, restarts = rng.random() < 0.5, rng.choice((0.15, 0.4)) * server.is_resumable
        for action in ["join", *rng.choices(actions, k=rng.randint(4, 16))]:
            self._choose(action)
            while rng.random() < restarts:
                self.run(rng.randrange(rng.choice((10, 30, 60))))
                is_cut = may_cut and rng.random() < 0.7
                self.was_cut |= is_cut
                server.restart(rng, is_cut)
            self.settle() if rng.random() < 0.5 else self.run(rng.randrange(30))
        self._finish()

    def may_forget(self, member, *knowers):
        """Whether a result that only `knowers` had heard may have been lost, notices and all."""
        lost = all(each.end or each.process in self.overslept for each in knowers)
        return self.was_cut and (lost or member.process in self.overslept)

    def _choose(self, action):
        rng, number = self.random, self.random.randrange(60)
        awake = [each for each in self.members if not each.end and each.process not in self.frozen]
        if action == "thaw":
            self.frozen.clear()
        elif action == "join" or not awake:
            name = rng.choice(list(SIZES))
            whole = rng.random() < 0.8 or not self.members
            for rank in range(SIZES[name]) if whole else [rng.choice((None, 0, 1))]:
                Member(self, ["join", name, SIZES[name], rank])
        elif action == "enlist":
            Member(self, ["enlist", self.members[0].request[1]])
        else:
            actors = [rng.choice(awake[-6:] if rng.random() < 0.7 else awake)]
            if actors[0].group and action not in FAULTS and rng.random() < 0.8:
                actors = [each for each in actors[0].fellows() if each in awake]
            for actor in actors:
                self._act(actor, action, number)

    def _act(self, member, action, number):
        if action == "freeze":
            self.frozen.add(member.process)
        elif action == "die":
            if member.request[0] == "grow" and not member.group:  # before its parent hears of it
                member.parent.has_given_up = True
            for each in (member, member.joining):
                if each and not each.end:
                    each.stop("died", "died")
        elif action == "expire":
            self.expire(member)
        elif not member.is_active:
            pass
        elif action == "close":
            if not member.joining and "collective" not in member.threads:
                member.close()
        elif action == "shrink":
            if "collective" not in member.threads or member.cause:
                member.do("derive", member.subgroup_or_shrink("shrink"))
        elif action == "store":
            key, value = b"ab"[number % 2 :][:1], b"%d" % self.random.randrange(100)
            requests = [["set", [key], [value]], ["get", [key]], ["delete", key], ["add", key, 3]]
            requests += [["add", key, 1], ["push", key, value], ["pop", key]]
            member.do("store", member.use_store(self.random.choice(requests)))
        elif action == "say":
            words = "leaving", "holding", "impatient", "impatient", "safe", "retire"
            member.say(self.random.choice(words))
        elif not member.cause:
            self._call(member, action, number)

    def _call(self, member, action, number):
        size = member.terms["world_size"]
        other = (member.rank + number) % size
        if action == "abort":
            member.has_aborted = True
            member.send("fail", ["aborted", "on purpose", [member.rank], ""])
        elif action in ("barrier", "small", "large"):
            member.do("collective", member.meet(action, action * (action != "barrier")))
        elif action == "grow" and "derive" not in member.threads:
            member.do("collective", member.grow((None, None, 1, 2)[number % 4]))
        elif action == "subgroup" and member.rank < 2 and "collective" not in member.threads:
            member.do("derive", member.subgroup_or_shrink("subgroup", [1, 0][-size:]))
        elif action == "send" and not any(not e.is_confirmed for e in member.sent[other]):
            member.do(f"send {other}", member.send_letter(other))
        elif action in ("recv", "recv_any"):
            if "recv" not in member.threads:
                member.waits_for = other if action == "recv" else ANY
            member.do("recv", member.receive(member.waits_for))
        elif action == "await":
            member.do("await", member.await_key(b"a"))
        elif action == "calls" and "safe" not in member.words:
            member.report_calls(self.random.randint(1, 3), self.random.random() < 0.02)

    def expire(self, member, most=1):
        waiting = [number for number, answer in member.answers.items() if answer is None]
        for number in [n for n in waiting if (n or not member.terms) and member.link][:most]:
            member.has_expired = True
            if member.parent:
                member.parent.has_expired = True
            member.send("expire", number, 1.0)

    def run(self, most):
        """True if it ran out of moves."""
        for _ in range(most):
            awake = list(filter(self._is_awake, self.members))
            actors = [*awake, *[self.server] * (1 + len(awake) // 2)]
            self.random.shuffle(actors)
            if not (moves := next(filter(None, (each.moves() for each in actors)), None)):
                return True
            move, argument = self.random.choice(moves)
            move(argument)
        return False

    def settle(self):
        """Until nothing is in flight, and every group has resumed."""
        server = self.server
        assert self.run(20_000)
        for restoration in server.coordinator._restorations.values():
            self._check_restoration(restoration)
        while server.coordinator.is_restoring:
            self.overslept |= self.frozen
            server.now += 0.5
            server.coordinator.tick(server.now)
            assert self.run(20_000)
        for member in self.members:
            if self._is_awake(member):
                self.holders.update([member] * ("holding" in member.words))
                self._check_waits(member)

    def _is_awake(self, member):
        return not member.end and member.process not in self.frozen

    def _is_in_doubt(self, member):
        return not member.end and member.process in self.frozen | self.overslept

    def _check_restoration(self, restoration):
        """Only for a rank that has vanished does a group wait out the time."""
        if self.overslept or not (group := self.groups.get(restoration.group.id)):
            return
        fellows = next(iter(group.members.values())).fellows()
        away = [each for each in fellows if not self._is_awake(each) or each.group is not group]
        # Of an orderly departure only the witnesses know, and they may be away too.
        assert away and (self.was_cut or not all(each.is_released for each in away)), "in vain"

    def _check_waits(self, member):
        """With nothing in flight, a wait may remain only for a living rank that has yet to act."""
        if not member.group:
            return self._check_join(member)
        assert member.phase == "up"
        fellows = member.fellows()
        if any(self._is_in_doubt(each) for each in fellows):
            return None
        assert not member.is_leaving, "never released"
        present = [each for each in fellows if each.is_active and not member.is_gone(each)]
        assert len({(each.completed, str(each.broken)) for each in present}) == 1
        assert not [name for name in member.threads if name.split()[0] in ("send", "store")]
        if "collective" in member.threads and not member.joining:
            assert len(present) == len(fellows), "waiting for the dead"
            assert any("collective" not in each.threads or each.joining for each in fellows)
        if "recv" in member.threads:
            senders = fellows if member.waits_for == ANY else [member.fellow(member.waits_for)]
            assert any(each in present for each in senders), "waiting for the dead"
            for each in senders:
                assert not self._unread(each, member), "waiting for what has been sent"
        for last in (member.group.changes or [])[-1:] * ("await" in member.threads):
            if any(last in each.known for each in present):
                assert b"a" not in last.contents, "waiting for a key that is there"
        self._check_communicator(member, fellows, present)
        return None

    def _unread(self, sender, receiver):
        letters = sender.sent[receiver.rank][receiver.taken[sender.rank] :]
        return any(each.is_confirmed for each in letters) and not receiver.has_vanished(sender)

    def _check_communicator(self, member, fellows, present):
        if len(present) == len(fellows) and not member.cause:
            least = min(len(each.calls) for each in fellows)
            assert all(each.calls[:least] == member.calls[:least] for each in fellows), "unnoticed"
            owed = max((end for end in member.report_ends if end <= least), default=0)
            assert member.agreed >= owed, "calls that all have made were never confirmed"
            self.seen["calls: agreed"] += owed > 0
        others = [each for each in present if each is not member]
        if "leaving" in member.words and all("safe" in each.words for each in others):
            assert "clear" in member.news, "never cleared"
            self.seen["say: clear"] += 1
        for each in others:
            if "retire" in each.words and not self.was_cut:
                assert each.rank in member.news, "never told that a rank had retired"
                self.seen["retired"] += 1

    def _check_join(self, member):
        kind, parent = member.request[0], member.parent
        if not parent or any(map(self._is_in_doubt, parent.fellows())):
            return
        asking = [e for e in parent.fellows() if e.joining and e.joining.request[0] == kind]
        others = [e for e in parent.fellows() if e not in asking and not parent.is_gone(e)]
        if kind == "grow":
            assert not others, "waiting for a rank that has finished with this grow"
            lobby = [
                each for each in self.members if each.request == ["enlist", parent.terms["lineage"]]
            ]
            assert sum(self._is_awake(e) and not e.group for e in lobby) < (member.request[4] or 0)
        else:
            assert any(kind == "shrink" or each.rank < 2 for each in others), "all came, and wait"

    def _finish(self):
        self.frozen.clear()
        self.settle()
        for _ in range(3):  # an answer may lead to another wait, as in `grow`
            for member in self.members:
                if not member.end:
                    self.expire(member, 100)
            self.settle()
        living = [each for each in self.members if not each.end]
        assert all(set(each.threads) <= {"keeper"} for each in living), "a waiter got no answer"
        for member in living:
            for sender in member.fellows():
                self._drain(sender, member)
            member.do("store", member.use_store(["get", [b"a"]]))
            self.run(20_000)
        for member in living:
            member.close() if self.random.random() < 0.8 else member.stop("died", "died")
        self.settle()
        coordinator = self.server.coordinator
        assert not coordinator.status(0.0) and not coordinator.undelivered()
        assert (self.server.storage.used, self.server.values) == (0, {})
        assert not coordinator._resumption._seats

    def _drain(self, sender, member):
        while (
            not member.cause
            and member.process not in self.overslept
            and self._unread(sender, member)
        ):
            before = member.taken[sender.rank]
            member.do("recv", member.receive(sender.rank))
            self.run(20_000)
            assert member.taken[sender.rank] == before + 1, "a message was lost"
            self.seen["left a message behind"] += bool(sender.is_released and self.server.life)
