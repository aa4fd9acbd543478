"""What a member remembers, so that its group can be restored on a server that kept nothing.

It is a state machine with no socket or clock, and learns only from the messages that pass it. So
what it reports is always what the last server was told, or said.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from stateless_pg._group.client.data import Piece
from stateless_pg._group.protocol import messages
from stateless_pg._group.protocol.framing import Message, ProtocolError
from stateless_pg._group.protocol.messages import (
    ANY,
    CHILDREN_KEPT,
    COLLECTIVE,
    COLLECTIVES,
    JOIN_REQUEST,
    RECORD,
    Departure,
    Slot,
)

_REQUESTS = ("room", "send", "recv", "recv_any", "await")
_ITEMS_AT_ONCE = 128
#: A communicator's peers may need its last words for a little after it has ended here.
_ENDED_COMMUNICATORS = 16


class _Kept:
    """One collective's or message's pieces, and for a message that is queued, its place."""

    def __init__(self) -> None:
        self.pieces: dict[tuple[Slot, int], Piece] = {}
        self.weight_and_serial: tuple[int, int] | None = None


class Memory:
    def __init__(self) -> None:
        #: Its place in the group, once that has formed.
        self.terms: dict[str, Any] | None = None
        #: Its copy of `group.store`.
        self.store: dict[bytes, bytes] = {}
        self.store_version = 0
        #: What the server has asked of it: to copy these ranks' messages, or to update its store.
        self.bequests: set[int] = set()
        self.is_behind = False
        self._answered = 0
        self._found_newcomers = False
        self._reading = 0
        self._taken: dict[int, int] = {}
        #: By source and destination, and then by number.
        self._kept: dict[tuple[int, int], dict[int, _Kept]] = {}
        #: Each request that has had no answer, and its `expire` if it has one.
        self._pending: dict[int, list[Message]] = {}
        self._departures: dict[int, Departure] = {}
        #: The latest of each kind of notice that it passes on to a new server as it is.
        self._notices: dict[str, Message] = {}
        #: The notices of the groups just formed from this one, whose seats some may not know.
        self._children: dict[str, Message] = {}
        #: Its `fail` and `leaving`.
        self._last_words: dict[str, Message] = {}
        self._communicators = _Communicators()

    @property
    def rank(self) -> int:
        assert self.terms
        return int(self.terms["rank"])

    @property
    def is_new(self) -> bool:
        """Once a collective has been completed, every rank is known to have its seat."""
        return not self._answered

    def sent(self, message: Message) -> None:
        match message:
            case ["arrive", _, reads, record]:
                number = self._answered + 1
                self._pending[COLLECTIVE], self._reading = [message], number * reads
                if record:
                    self.keep(Piece((COLLECTIVES, number, ANY), self.rank, RECORD, [record]))
            case ["read"]:
                self._reading = 0
            case ["took", src, count]:
                self._taken[src] = count
                self._forget(src, self.rank, count)
            case [kind, number, *_] if kind in _REQUESTS:
                self._pending[number] = [message]
            case ["expire", number, _]:
                self._pending.get(number, [])[1:] = [message]
            case ["fail" | "leaving" as kind, _]:
                self._last_words.setdefault(kind, message)
            case _:
                self._communicators.sent(message)

    def heard(self, message: Message) -> bool:
        """Whether the message was for it alone."""
        match message:
            case ["ok", 0, terms] if not self.terms:
                self.terms = messages.membership(terms)
            case _ if not self.terms:
                pass
            case ["ok", 1, value]:
                self._note_answer(value)
            case ["ok", int(number), _] if number != JOIN_REQUEST:
                self._pending.pop(number, None)
            case ["error", int(number), _]:
                request = self._pending.pop(number, [[None]])[0]
                if request[0] == "send":
                    self.discard((self.rank, request[3], request[2]))
            case ["broken", _]:
                self._notices["broken"] = message
                self._pending.clear()
            case ["agreed", int(comm_id), int(lane), int(count)]:
                self._communicators.note_agreed(comm_id, lane, count)
            case _:
                return self._note(message)
        return False

    def give_up(self, number: int) -> None:
        self._pending.pop(number, None)

    def keep(self, piece: Piece) -> None:
        """Its parts must not change."""
        self._entry(piece.slot).pieces[piece.slot, piece.number] = piece

    def inherit(self, slot: Slot, pieces: list[Piece], weight: int, serial: int) -> None:
        if slot[1] > self._taken.get(slot[0], 0):
            for piece in pieces:
                self.keep(piece)
            self._entry(slot).weight_and_serial = weight, serial

    def has_place(self, slot: Slot) -> bool:
        kept = self._kept.get((slot[0], slot[2]), {}).get(slot[1])
        return bool(kept and kept.weight_and_serial)

    def forget_collectives(self) -> None:
        """Every rank is known to have read the last."""
        self._forget(COLLECTIVES, ANY, self._answered)

    def discard(self, slot: Slot) -> None:
        """A message that was not sent after all."""
        self._kept.get((slot[0], slot[2]), {}).pop(slot[1], None)

    def update_store(self, changes: object) -> None:
        match changes:
            case [int(version), bool(whole), dict(entries)]:
                store = {} if whole else self.store
                for name, value in entries.items():
                    if value is None:
                        store.pop(name, None)
                    else:
                        store[name] = value
                self.store, self.store_version = store, version
            case _:
                raise ProtocolError("the store's changes are malformed")

    def request(self, elapsed: float) -> Message:
        assert self.terms
        names = ["id", "name", "lineage", "seconds", "replaces", "world_size"]
        names += ["tickets", "parent_ranks"] * self.is_new
        return ["resume", {name: self.terms.get(name) for name in names}, self.rank, elapsed]

    def report(self) -> tuple[list[Piece], list[Message]]:
        """What to write to a new server, and what to tell it then."""
        pieces: list[Piece] = []
        facts = [*self._notices.values(), *self._children.values(), *self._communicators.report()]
        for (src, dst), numbered in self._kept.items():
            for number, kept in numbered.items():
                pieces += kept.pieces.values()
                if kept.weight_and_serial:
                    facts.append(["kept", src, dst, number, *kept.weight_and_serial])
        departures = [list(each) for each in self._departures.values()]
        for start in range(0, len(departures), _ITEMS_AT_ONCE):
            facts.append(["departed", departures[start : start + _ITEMS_AT_ONCE]])
        progress = self._answered, self._found_newcomers, self._reading
        taken = list(self._taken), list(self._taken.values())
        return pieces, [*facts, ["ready", *progress, *taken, self.store_version]]

    def catch_up(self, completed: int, found_newcomers: bool) -> Message | None:
        """The answer to its collective, if other ranks had theirs from the last server."""
        if completed <= self._answered:
            return None
        return ["ok", COLLECTIVE, found_newcomers or None]

    def replay(self) -> Iterator[Message]:
        """What to say once the group has resumed, as the server may not have heard it."""
        yield from (["took", src, count] for src, count in self._taken.items())
        if not self._reading or self._reading > self._answered:
            yield ["read"]
        yield from self._communicators.replay()
        for request in self._pending.values():
            yield from request
        yield from (self._last_words[k] for k in ("fail", "leaving") if k in self._last_words)

    def _note(self, message: Message) -> bool:
        match message:
            case ["queued", int(dst), int(number), int(weight), int(serial)]:
                if kept := self._kept.get((self.rank, dst), {}).get(number):
                    kept.weight_and_serial = weight, serial
            case ["taken", int(dst), int(count)]:
                self._forget(self.rank, dst, count)
            case ["departed", list(departures)]:
                self._departures |= {d.rank: d for d in map(Departure.from_wire, departures)}
            case ["derived", {"id": str(child), "replaces": list(replaces)}] if self.terms:
                if replaces[-1:] == [self.terms["id"]]:  # for good, as it can be shrunk only once
                    self._notices["shrunk"] = message
                else:
                    self._children[child] = message
                if len(self._children) > CHILDREN_KEPT:
                    del self._children[next(iter(self._children))]
            case ["not_grown" | "stored" as kind, int(), *_]:
                self._notices[kind] = message
            case ["inherit", int(src)]:
                self.bequests.add(src)
            case ["behind"]:
                self.is_behind = True
            case ["noted", int(comm_id), int(calls)]:
                self._communicators.note_retired(comm_id, calls)
            case _:
                return False
        return True

    def _note_answer(self, value: object) -> None:
        """Every rank has arrived at this collective, and so has read the last."""
        self._pending.pop(COLLECTIVE, None)
        self._children.clear()
        self._forget(COLLECTIVES, ANY, self._answered)
        self._answered += 1
        self._found_newcomers = value is True
        if value:
            self._reading = 0

    def _entry(self, slot: Slot) -> _Kept:
        src, number, dst = slot
        numbered = self._kept.setdefault((src, ANY if src == COLLECTIVES else dst), {})
        return numbered.get(number) or numbered.setdefault(number, _Kept())

    def _forget(self, src: int, dst: int, count: int) -> None:
        numbered = self._kept.get((src, dst), {})
        while numbered and (oldest := next(iter(numbered))) <= count:
            del numbered[oldest]


class _Communicators:
    """What this rank's communicators have told the coordinator, and it must still know."""

    def __init__(self) -> None:
        self._watching = 0
        #: The latest `waiting`, and for each communicator its `mark` or its unconfirmed `retire`.
        self._latest: dict[int | None, Message] = {}
        #: By communicator and lane: the reports that have had no answer, each of which is owed one
        #: of its own. The first has no calls, and says how many had been agreed.
        self._calls: defaultdict[int, dict[int, deque[Message]]] = defaultdict(dict)
        self._words: defaultdict[int, list[object]] = defaultdict(list)
        self._ended: list[int] = []

    def sent(self, message: Message) -> None:
        match message:
            case ["watch" | "unwatch" as kind]:
                self._watching += 1 if kind == "watch" else -1
            case ["waiting", *_]:
                self._latest[None] = message
            case ["waited"]:
                self._latest.pop(None, None)
            case ["mark" | "retire", comm_id, *_]:
                self._latest[comm_id] = message
            case ["calls", comm_id, lane, before, _, _]:
                if lane not in self._calls[comm_id]:
                    self._calls[comm_id][lane] = deque([messages.calls(comm_id, lane, before, [])])
                self._calls[comm_id][lane].append(message)
            case ["say", comm_id, word] if word != "asking" and word not in self._words[comm_id]:
                self._words[comm_id].append(word)
                self._ended += [comm_id] * (word == "safe")
                if len(self._ended) > _ENDED_COMMUNICATORS:
                    oldest = self._ended.pop(0)
                    self._calls.pop(oldest, None)
                    self._words.pop(oldest, None)

    def note_agreed(self, comm_id: int, lane: int, count: int) -> None:
        if reports := self._calls.get(comm_id, {}).get(lane):
            agreed = reports.popleft()[3]
            while reports and (end := reports[0][3] + len(reports[0][5])) <= count:
                agreed = end
                reports.popleft()
            reports.appendleft(messages.calls(comm_id, lane, agreed, []))

    def note_retired(self, comm_id: int, calls: int) -> None:
        if self._latest.get(comm_id, [])[:3] == ["retire", comm_id, calls]:
            del self._latest[comm_id]

    def report(self) -> list[Message]:
        return [
            ["holding", comm_id] for comm_id, words in self._words.items() if "holding" in words
        ]

    def replay(self) -> Iterator[Message]:
        yield from self._latest.values()
        yield from [["watch"]] * self._watching
        for lanes in self._calls.values():
            for reports in lanes.values():
                yield from reports
        for comm_id, words in self._words.items():
            yield from (["say", comm_id, word] for word in words)
