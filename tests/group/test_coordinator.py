"""Drives the coordinator through generated orders of join, operation, timeout, death and shrink.

Messages wait in a queue for each direction of each connection, so they cross as on a network.
"""

from collections import Counter, deque
from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st

from stateless_pg._group.server.coordinator import Coordinator, Peer

SIZES = {"a": 3, "b": 2}


@dataclass(eq=False)
class Client:
    """Keeps to the protocol as a member does, and records what it was told."""

    request: list
    parent: "Client | None"
    peer: Peer = field(default_factory=lambda: Peer("host", 1, "machine", hosting=False))
    outbox: deque = field(default_factory=deque)
    inbox: deque = field(default_factory=deque)
    #: Unanswered requests by number: ("join",), ("arrive", call), ("send" or "recv", rank).
    waiting: dict = field(default_factory=lambda: {0: ("join",)})
    asked: int = 1
    terms: dict | None = None
    broken: list | None = None
    alive: bool = True
    arrivals: list = field(default_factory=list)
    completed: int = 0
    sent: Counter = field(default_factory=Counter)
    taken: Counter = field(default_factory=Counter)

    def ask(self, kind, detail, *fields):
        self.asked += 1
        self.waiting[self.asked] = kind, detail
        self.outbox.append([kind, self.asked, detail, *fields])

    def arrive(self, call, keys, posted):
        self.waiting[1] = "arrive", call
        self.outbox.append(["arrive", call, call == "gather", keys, posted])

    def is_in(self, kind, detail=None):
        return any(w[0] == kind and detail in (None, w[-1]) for w in self.waiting.values())


class World:
    def __init__(self):
        self.coordinator = Coordinator(10**6, self.fetch)
        self.clients = {}
        self.seats = {}
        self.shrunk = {}
        self.keys = set()
        self.seen = Counter()
        self.fetches = 0

    def fetch(self, key, size):
        """Every third time, an arrival has overtaken its write."""
        self.fetches += 1
        assert key in self.keys
        return bytes(size) if self.fetches % 3 else None

    def connect(self, request, parent=None):
        client = Client(request, parent)
        client.outbox.append(request)
        self.clients[client.peer] = client

    def deliver(self, client):
        """The coordinator takes one of the client's messages. None stands for its socket's end."""
        if (message := client.outbox.popleft()) is None:
            self.coordinator.leave(client.peer, "died")
        else:
            self.coordinator.receive(client.peer, message, 0.0)
        out = self.coordinator.out
        for peer, answer in out.messages:
            self.clients[peer].inbox.append(answer)
            if answer[:2] == ["ok", 0]:
                self.seat(self.clients[peer], answer[2])
        self.keys -= set(out.spent_keys)
        self.keys -= {key for key in self.keys if key.startswith(tuple(out.spent_prefixes))}
        for effects in (out.messages, out.spent_keys, out.spent_prefixes):
            effects.clear()

    def seat(self, client, terms):
        seats = self.seats.setdefault(terms["id"], {})
        assert terms["rank"] not in seats, "a rank was given twice"
        for _, others in seats.values():
            assert all(terms[k] == others[k] for k in ("name", "world_size", "parent_ranks"))
        seats[terms["rank"]] = client, terms
        kind, *fields = client.request
        if kind == "join":
            assert [terms["name"], terms["world_size"]] == fields[:2]
            assert fields[2] in (None, terms["rank"])
            return
        old = terms["parent_ranks"]
        assert len(old) == terms["world_size"] and old[terms["rank"]] == fields[1]
        if kind == "subgroup":
            assert old == fields[2]
        else:
            assert old == sorted(old)
            assert self.shrunk.setdefault(fields[0], terms["id"]) == terms["id"], "two successors"
            self.seen["shrunk to fewer"] += len(old) < client.parent.terms["world_size"]

    def fellows(self, client):
        return {rank: each for rank, (each, _) in self.seats[client.terms["id"]].items()}

    def hear(self, client):
        kind, *fields = client.inbox.popleft()
        if not client.alive:
            return
        if kind == "broken":
            assert client.broken is None, "told twice that the group broke"
            client.broken = fields[0]
            assert all(c.broken in (None, fields[0]) for c in self.fellows(client).values())
            self.seen[f"broken: {fields[0][0]}"] += 1
            client.waiting.clear()
            return
        assert fields[0] in client.waiting, "a request was answered twice"
        request = client.waiting.pop(fields[0])
        self.seen[f"{client.request[0] if fields[0] == 0 else request[0]}: {kind}"] += 1
        if kind == "ok":
            self.succeed(client, request, fields[1])
        elif request == ("join",):
            self.end(client)
        else:
            assert request[0] != "arrive", "a collective failed without breaking its group"

    def succeed(self, client, request, value):
        if request == ("join",):
            client.terms = value
            assert sorted(self.fellows(client)) == list(range(value["world_size"]))
            return
        rank, fellows = client.terms["rank"], self.fellows(client)
        if request[0] == "arrive":
            for each in fellows.values():
                assert each.arrivals[client.completed :][:1] == [request[1]], "released too early"
            if value is False:
                self.seen["again"] += 1
                client.arrive(request[1], self.write(client, f"c{client.completed + 1}"), 0)
                return
            client.completed += 1
            self.seen["handed"] += value is not None
            if request[1] != "barrier" and value is None:
                assert self.key(client, f"c{client.completed}") in self.keys, "deleted unread"
                client.outbox.append(["read"])
        elif request[0] == "recv":
            src = request[1]
            client.taken[src] += 1
            assert client.taken[src] <= fellows[src].sent[rank], "received what was never sent"
            assert self.key(client, f"m{src}>{rank}#{client.taken[src]}") in self.keys
            client.outbox.append(["took", src])

    def key(self, client, name):
        return f"{client.terms['id']}/{name}"

    def write(self, client, name):
        self.keys.add(self.key(client, name))
        return [name]

    def end(self, client):
        client.alive = False
        client.waiting.clear()
        client.outbox.append(None)

    def act(self, client, action, number):
        if action == "die":
            return self.end(client)
        if action == "expire":
            return client.outbox.extend(["expire", n, 1.0] for n in list(client.waiting)[:1])
        if client.terms is None:
            return None
        group, rank, size = (client.terms[name] for name in ("id", "rank", "world_size"))
        other = number % size
        if action == "shrink":
            if not any(c.parent is client and c.request[0] == "shrink" for c in self.joiners()):
                self.connect(["shrink", group, rank], client)
        elif client.broken:
            pass
        elif action == "subgroup" and rank < 2:
            self.connect(["subgroup", group, rank, [1, 0][-size:]], client)
        elif action == "abort":
            client.outbox.append(["fail", ["aborted", "on purpose", [rank], ""]])
        elif action in ("barrier", "gather") and not client.is_in("arrive"):
            client.arrivals.append(action)
            keys = self.write(client, f"c{len(client.arrivals)}") if action == "gather" else []
            large = number == 0 or number == rank
            client.arrive(action, keys, 0 if large or not keys else 100)
        elif action == "send" and not client.is_in("send", other):
            client.sent[other] += 1
            keys = self.write(client, f"m{rank}>{other}#{client.sent[other]}")
            client.ask("send", other, keys, 4096)
        elif action == "recv" and not client.is_in("recv", other):
            client.ask("recv", other, "recv_obj")
        return None

    def living(self):
        return [client for client in self.clients.values() if client.alive]

    def joiners(self):
        return [client for client in self.living() if client.terms is None]

    def moves(self):
        clients = self.clients.values()
        moves = [(self.deliver, client) for client in clients if client.outbox]
        return moves + [(self.hear, client) for client in clients if client.inbox]

    def run(self, random, most):
        while most and (moves := self.moves()):
            move, client = random.choice(moves)
            move(client)
            most -= 1

    def settle(self, random):
        self.run(random, 10_000)
        assert not self.moves()
        for client in self.living():
            for request in client.waiting.values():
                self.check_still_possible(client, request)

    def check_still_possible(self, client, request):
        """With nothing in flight, a wait may remain only for a living rank that has yet to act."""
        if request[0] == "arrive":
            fellows = self.fellows(client).values()
            assert all(each.alive for each in fellows), "waiting for the dead"
            assert not all(each.is_in("arrive") for each in fellows), "all came, and still wait"
        elif request[0] == "recv":
            sender = self.fellows(client)[request[1]]
            assert sender.alive and sender.sent[client.terms["rank"]] == client.taken[request[1]]
        elif client.request[0] == "shrink":
            came = {each.parent for each in self.joiners() if each.request[0] == "shrink"}
            assert any(c.alive and c not in came for c in self.fellows(client.parent).values())

    def finish(self, random):
        self.settle(random)
        for seats in self.seats.values():
            living = [client for client, _ in seats.values() if client.alive]
            assert len({(client.completed, str(client.broken)) for client in living}) <= 1
        for client in self.living():
            client.outbox.extend(["expire", number, 1.0] for number in client.waiting)
        self.settle(random)
        assert not any(client.waiting for client in self.living()), "a waiter got no answer"
        for client in self.living():
            self.end(client)
        self.settle(random)
        self.coordinator.receive(Peer("host", 1, "machine", False), ["status"], 0.0)
        assert [message for _, message in self.coordinator.out.messages] == [["ok", 0, None]]
        assert not self.keys and not self.coordinator.undelivered()


ACTIONS = ["join", "barrier", "gather", "send", "recv", "subgroup", "shrink"] * 3
ACTIONS += ["expire", "expire", "die", "die", "abort"]
STEP = st.tuples(
    st.sampled_from(ACTIONS),
    st.integers(0, 11),  # who
    st.booleans(),  # whether its whole group does the same
    st.integers(0, 5),  # the rank or name that it concerns
    st.sampled_from([0, 1, 3, None, None]),  # how many messages then move; None for all
)


def test_every_waiter_gets_exactly_one_answer_and_survivors_agree():
    seen = Counter()

    @settings(max_examples=500)
    @given(st.lists(STEP, min_size=5, max_size=30), st.randoms(use_true_random=True))
    def check(steps, random):
        world = World()
        for action, who, together, number, moves in [("join", 0, True, 0, None), *steps]:
            if action == "join":
                name = "ab"[number % 2]
                ranks = range(SIZES[name]) if together else [[None, 0, 1][who % 3]]
                for rank in ranks:
                    world.connect(["join", name, SIZES[name], rank])
            elif living := world.living():
                actors = [living[-1 - who % len(living)]]
                if together and actors[0].terms and action not in ("die", "abort"):
                    actors = [each for each in world.fellows(actors[0]).values() if each.alive]
                for actor in actors:
                    world.act(actor, action, number)
            world.settle(random) if moves is None else world.run(random, moves)
        world.finish(random)
        seen.update(world.seen)

    check()
    wanted = {f"broken: {kind}" for kind in ("lost", "timeout", "mismatch", "aborted")}
    wanted |= {"arrive: ok", "again", "handed", "shrunk to fewer"}
    for call in ("join", "subgroup", "shrink", "send", "recv"):
        wanted |= {f"{call}: ok", f"{call}: error"}
    assert wanted <= set(+seen), "the generated orders no longer reach every outcome"
