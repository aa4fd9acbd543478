"""A member's calls. Each checks its own result against what the other members really did."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.client.data import Piece
from stateless_pg._group.protocol import messages
from stateless_pg._group.protocol.messages import ANY, COLLECTIVE, COLLECTIVES, NOBODY, RECORD
from tests.group.simulation.client import Client, parse

COMM = 7


@dataclass(eq=False)
class Change:
    caller: tuple
    result: object
    contents: dict
    version: int
    is_lost: bool = False


@dataclass
class Truth:
    """Of one group."""

    terms: dict
    members: dict = field(default_factory=dict)
    #: The store's history. None once a member that was given up may have a store of its own.
    changes: list | None = field(default_factory=list)
    #: The outcome of each `grow`, by the number of its collective.
    growths: dict = field(default_factory=dict)
    successor: "Truth | None" = None


@dataclass
class Letter:
    text: bytes
    #: The changes to the store that its sender knew of.
    known: set
    is_confirmed: bool = False


def apply(contents, request):
    """The store's reference: the result, and the contents afterwards."""
    kind, key, *rest = request
    key = key[0] if kind in ("set", "get") else key
    queue = contents.get(("queue", key), ())
    match kind:
        case "set":
            return None, contents | {key: rest[0][0]}
        case "get":
            return [contents[key]] if key in contents else None, contents
        case "add":
            total = int(contents.get(key, 0)) + rest[0]
            return total, contents | {key: b"%d" % total}
        case "delete" if key in contents:
            return True, {name: value for name, value in contents.items() if name != key}
        case "push":
            return None, contents | {("queue", key): (*queue, rest[0])}
        case "pop" if queue:
            return queue[0], contents | {("queue", key): queue[1:]}
    return False if kind == "delete" else None, contents


class Member(Client):
    def __init__(self, world, request, parent=None):
        super().__init__(world, request, parent)
        self.group = self.rank = self.joining = self.broken = None
        #: Each collective's call, and what it knew of the store as it arrived.
        self.arrivals, self.completed = [], 0
        self.sent, self.taken, self.deaths = defaultdict(list), Counter(), []
        self.known, self.waits_for = set(), None
        self.calls, self.report_ends, self.agreed = [], [], 0
        self.words, self.news, self.holders = set(), set(), set()
        self.has_expired = self.has_aborted = self.has_given_up = False
        world.members.append(self)

    @property
    def is_active(self):
        return bool(self.group) and not (self.end or self.is_leaving)

    def fellow(self, rank):
        """Even one that has yet to hear of its seat."""
        if rank in self.group.members or "tickets" not in self.terms:
            return self.group.members.get(rank)
        ticket = self.terms["tickets"][8 * rank : 8 * rank + 8]
        return next(each for each in self.world.members if each.ticket == ticket)

    def fellows(self):
        return list(filter(None, map(self.fellow, range(self.terms["world_size"]))))

    def do(self, name, call):
        def checked():
            try:
                yield from call
                self.world.seen[f"{name.split()[0]}: ok"] += 1
            except Failure as failure:
                self.world.seen[f"{name.split()[0]}: error"] += 1
                self.check_cause(failure.cause)

        self.start(name, checked())

    def check_cause(self, cause):
        named = [self.fellow(rank) for rank in cause.ranks]
        if cause.kind == "lost":
            assert named and all(
                not each or self.is_gone(each) or each.has_given_up for each in named
            ), cause
        elif cause.kind == "aborted":
            assert all(each.has_aborted for each in named), cause
        elif cause.kind == "timeout":
            assert any(each.has_expired for each in self.fellows()), cause
        elif cause.kind == "mismatch":
            one, other = named
            pairs = [*zip(one.calls, other.calls, strict=False)]
            pairs += [(a[0], b[0]) for a, b in zip(one.arrivals, other.arrivals, strict=False)]
            assert any(a != b for a, b in pairs), cause
        else:
            assert (
                self.process in self.world.overslept
                or self.has_expired
                or any(
                    each.has_expired or each.process in self.world.overslept or self.is_gone(each)
                    for each in self.fellows()
                )
            ), cause

    def is_gone(self, other):
        elsewhere = other.group not in (None, self.group)
        overslept = self.world.overslept & {other.process, self.process}
        return bool(other.end or other.is_leaving or overslept or elsewhere)

    def has_vanished(self, other):
        """Whether it may have taken with it what only it and a lost server knew."""
        has_handed_over = other.is_released and self.process not in self.world.overslept
        return self.server.life and self.is_gone(other) and not has_handed_over

    def note_joined(self, attempts):
        kind, seen = self.request[0], self.world.seen
        seen[f"{kind}: {'error' if self.refusal else 'ok'}"] += 1
        if self.refusal:
            return
        terms = self.terms
        self.group = self.world.groups.setdefault(terms["id"], Truth(terms))
        self.rank, old = terms["rank"], terms["parent_ranks"]
        assert self.group.members.setdefault(self.rank, self) is self, "a rank was given twice"
        assert all(terms[k] == self.group.terms[k] for k in ("name", "world_size", "parent_ranks"))
        seen[f"{kind}: seated by a later server"] += attempts > 1 and len(self.group.members) > 1
        if kind == "join":
            assert [terms["name"], terms["world_size"]] == self.request[1:3]
            assert self.request[3] in (None, self.rank)
            return
        assert len(old) == terms["world_size"]
        assert old[self.rank] == (self.parent and self.parent.rank)
        for other in self.fellows():
            assert other.group in (None, self.group) or self.world.may_forget(self, other), (
                "one join was given two groups"
            )
        if kind == "subgroup":
            assert old == self.request[3]
        elif kind == "shrink":
            assert old == sorted(old)
            seen["shrunk to fewer"] += len(old) < self.parent.terms["world_size"]
            earlier, self.parent.group.successor = self.parent.group.successor, self.group
            assert earlier in (None, self.group) or self.world.may_forget(
                self, *earlier.members.values()
            ), "two successors"
        elif kind == "grow":
            size, count = self.parent.terms["world_size"], self.request[4]
            assert old == [*range(size), *[None] * (count or max(1, len(old) - size))]

    def note_given_up(self):
        assert self.is_leaving or self.process in self.world.overslept, "given up, though in time"

    def note_broken(self, cause):
        self.world.seen[f"broken: {cause.kind}"] += 1
        assert self.broken in (None, cause) or self.server.life, "the cause changed"
        self.broken = cause
        if self.group:
            self.check_cause(cause)

    def note_news(self, message):
        match message:
            case ["agreed", _, _, count]:
                self.agreed = count
                if self.terms["world_size"] == len(fellows := self.fellows()):
                    assert all(each.calls[:count] == self.calls[:count] for each in fellows)
                assert count <= len(self.calls)
            case ["retired", _, rank, counts]:
                assert counts == [rank, self.terms["rank"], 0]
                self.news.add(rank)
            case ["clear", _]:
                self.news.add("clear")
                exposed = [e for e in self.fellows() if "safe" not in e.words and e is not self]
                exposed = {each for each in exposed if not self.is_gone(each)}
                assert not exposed or "impatient" in self.words, "cleared too early"
                assert not exposed & self.holders, "cleared while a rank was holding"
            case _:
                assert message[0] == "left", message

    def meet(self, call, style=""):
        """A "small" record goes with the arrival, and a "large" one is written first."""
        self.arrivals.append((call, set(self.known)))
        number = len(self.arrivals)
        slot, record = (COLLECTIVES, number, ANY), b"%d.%d " % (number, self.rank)
        if style == "large":
            yield from self.put([Piece(slot, self.rank, i, [record]) for i in (0, RECORD)])
        self.send("arrive", call, bool(style), record * (style == "small"))
        value = yield from self.answer(COLLECTIVE)
        self.completed += 1
        fellows = self.fellows()
        assert len(fellows) == self.terms["world_size"]
        for each in fellows:
            assert each.arrivals[number - 1 :], "released too early"
            assert each.arrivals[number - 1][0] == call
            self.known |= each.arrivals[number - 1][1]
        if not style:
            return value
        self.world.seen["handed"] += bool(value)
        if not value:
            value = yield from self.ask(["get", *slot, ANY, RECORD])
            self.send("read")
        expected = {b"%d.%d" % (number, each.rank): each for each in fellows}
        records = value.split()
        assert len(records) == len(set(records)) and set(records) <= set(expected)
        for missing in expected.keys() - records:
            writer = expected[missing]
            assert self.has_vanished(writer) or (self.world.was_cut and writer.end), "a lost record"
        return None

    def send_letter(self, dst):
        letters = self.sent[dst]
        letter = Letter(self.world.random.randbytes(6), set(self.known))
        slot = self.rank, len(letters) + 1, dst
        yield from self.put([Piece(slot, self.rank, i, [letter.text]) for i in (0, RECORD)])
        letters.append(letter)
        yield from self.call("send", dst, len(letters), 4096)
        letter.is_confirmed = True

    def receive(self, src):
        if src != ANY:
            yield from self.call("recv", src, "recv_obj")
        else:
            try:
                src, taken = yield from self.call("recv_any", len(self.deaths), "recv_obj")
            except Failure as failure:
                if failure.cause.kind == "lost" and not self.cause:
                    self._check_death(failure.cause.ranks)
                raise
            assert taken == self.taken[src]
        slot, sender = (src, self.taken[src] + 1, self.rank), self.fellow(src)
        assert len(sender.sent[self.rank]) >= slot[1], "received what was never sent"
        letter = sender.sent[self.rank][slot[1] - 1]
        for writer, index in ((ANY, RECORD), (src, 0)):
            text = yield from self.ask(["get", *slot, writer, index])
            if not text and self.has_vanished(sender):
                return
            assert text == letter.text, "a message was lost, doubled or reordered"
        self.taken[src] += 1
        self.known |= letter.known
        self.send("took", src, self.taken[src])

    def _check_death(self, ranks):
        others = [each for each in self.fellows() if each is not self]
        if not all(map(self.is_gone, others)):
            assert ranks not in self.deaths, "told twice of one death"
        self.deaths.append(ranks)

    def use_store(self, request):
        group, seen = self.group, set()

        def witness(serial):
            live = self.server.coordinator._groups.get(self.terms["id"])
            if live and self.process in self.world.overslept:
                group.changes = None
            if not live or group.changes is None:
                return None
            self._roll_back(live.store.version)
            return lambda answer: check(serial, parse(answer)[0], live.store.version)

        def check(serial, result, version):
            contents = group.changes[-1].contents if group.changes else {}
            expected, after = apply(contents, request)
            if done := [each for each in group.changes if each.caller == (self, serial)]:
                self.world.seen["store: repeated"] += 1
                expected = done[0].result
            elif after is not contents:
                group.changes.append(Change((self, serial), expected, after, version))
            assert result == expected, "the store differs from its reference"
            assert not any(each.is_lost for each in self.known), "the store went back in time"
            seen.clear()
            seen.update(group.changes)

        yield from self.call_store(request, witness)
        self.known |= seen

    def _roll_back(self, version):
        """A change that no member which remains had seen need not outlive the server."""
        group = self.group
        while group.changes and group.changes[-1].version > version:
            change = group.changes.pop()
            change.is_lost = True
            self.world.seen["store: rolled back"] += 1
            if not any(self.has_vanished(each) for each in self.fellows()):
                assert not any(change in each.known for each in self.fellows()), "a change was lost"

    def await_key(self, key):
        yield from self.call("await", b"k", key, "store.get")

    def derive(self, kind, *fields):
        """Returns the new member, whether or not it was given a seat."""
        self.has_aborted |= kind == "shrink"
        self.joining = new = Member(self.world, [kind, self.terms["id"], self.rank, *fields], self)
        yield lambda: new.end or new.group
        self.joining = None
        return new

    def subgroup_or_shrink(self, kind, *fields):
        new = yield from self.derive(kind, *fields)
        if new.refusal and not (kind == "shrink" and self._was_shrunk()):
            self.check_cause(new.refusal)

    def _was_shrunk(self):
        earlier = [
            each for each in self.world.members if each.request[:2] == ["shrink", self.terms["id"]]
        ]
        is_second = sum(each.parent is self for each in earlier) > 1
        return is_second or any(each.has_expired for each in earlier)

    def grow(self, count):
        found = yield from self.meet(f"grow({count or ''})")
        number, outcome = self.completed, "same"
        if count or found:
            new = yield from self.derive("grow", number, count)
            cause = new.refusal or (None if new.group else Cause("lost", "gave up", [self.rank]))
            self.has_given_up |= not (new.refusal or new.group)
            if cause and cause != NOBODY and not cause.text.endswith(messages.STILL_USABLE):
                self.send("fail", cause.to_wire())
                raise Failure(cause)
            if cause:
                self.memory.heard(["not_grown", number, cause.to_wire()])
                self.world.seen["grow: nobody" if cause == NOBODY else "grow: too few"] += 1
            outcome = new.group or ("same" if cause == NOBODY else cause and "too few")
        first, expected = self.group.growths.setdefault(number, (self, outcome))
        assert not outcome or outcome == expected or self.world.may_forget(self, first), (
            "the members disagree on a grow"
        )

    def report_calls(self, count, is_odd):
        before = len(self.calls)
        self.calls += [f"call {before + n}" + "!" * is_odd for n in range(count)]
        self.report_ends.append(len(self.calls))
        self.send(*messages.calls(COMM, COLLECTIVES, before, self.calls[before:]))

    def say(self, word):
        if word == "impatient" and "leaving" not in self.words:
            word = "leaving"
        if word == "retire":
            size = self.terms["world_size"]
            self.send("retire", COMM, self.rank, list(range(size)), [0] * size)
        elif word == "impatient" or "safe" not in self.words:
            if word == "impatient" and word not in self.words:
                self.holders = set(self.world.holders)
            self.send("say", COMM, word)
        else:
            return
        self.words.add(word)
