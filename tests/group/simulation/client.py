"""What a member's lifeline, data line and keeper do, around the real `Memory`.

Each thread is a generator, which yields the condition that it waits for.
"""

import itertools

from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.client.data import Piece, batches
from stateless_pg._group.client.memory import Memory
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.messages import ANY, CLOSED_IT, RECORD
from tests.group.simulation.network import Link, Transfer, over_the_wire


def parse(payload):
    return framing.parse(payload, len(payload))


class Client:
    def __init__(self, world, request, parent):
        self.world, self.server = world, world.server
        self.request, self.parent = request, parent
        #: Shared by the groups of one process.
        self.process = parent.process if parent else object()
        self.ticket = world.random.randbytes(8)
        self.memory = Memory()
        self.link, self.phase, self.losses, self.lost_at = None, "up", 0, 0.0
        #: By request number, None until it has come.
        self.answers = {}
        self.cause = self.refusal = None
        #: How it ended: "died", "closed", "given up" or "refused".
        self.end = None
        self.is_leaving = self.is_released = False
        self.threads = {}
        self._numbers, self._store_calls = itertools.count(2), itertools.count(1)
        self._must_upload = self._is_in_store = False
        self.start("join", self._join())

    @property
    def terms(self):
        return self.memory.terms

    def start(self, name, thread):
        if name not in self.threads:
            self.threads[name] = thread, lambda: True

    def moves(self):
        moves = [(self._step, name) for name, (_, is_due) in self.threads.items() if is_due()]
        return moves + [(self._hear, None)] * bool(self.link and self.link.down)

    def stop(self, end, how):
        self.end = end
        self.threads.clear()
        if self.link:
            self.link.up.append(how)
            self.link.transfers.clear()

    def send(self, *message):
        self.memory.sent(list(message))
        if self.phase == "up":
            self.link.up.append(over_the_wire(list(message)))

    def call(self, kind, *fields):
        number = next(self._numbers)
        self.send(kind, number, *fields)
        return (yield from self.answer(number))

    def answer(self, number):
        self.answers[number] = None
        yield lambda: self.answers[number] or self.cause
        answer = self.answers.pop(number)
        self.memory.give_up(number)
        if not answer or answer[0] == "error":
            raise Failure(Cause.from_wire(answer[2]) if answer else self.cause)
        return answer[2]

    def put(self, pieces):
        for piece in pieces:
            self.memory.keep(piece)
        for request, parts in batches(pieces):
            yield from self.ask(request, b"".join(parts))

    def ask(self, request, payload=b""):
        answer = None
        while answer is None:
            yield lambda: self.phase == "up"
            answer = yield from self._try(Transfer(request, payload))
        return answer

    def call_store(self, request, witness):
        yield lambda: not self._is_in_store
        self._is_in_store, serial, answer = True, next(self._store_calls), None
        try:
            while answer is None:
                yield lambda: self.phase == "up"
                head = ["store", serial, self.memory.store_version]
                transfer = Transfer(head, framing.pack(request), lambda: witness(serial))
                answer = yield from self._try(transfer)
        finally:
            self._is_in_store = False
        result, changes = parse(answer)
        if changes:
            self.memory.update_store(changes)
        return result

    def close(self):
        self.is_leaving = True
        self.threads = {name: each for name, each in self.threads.items() if name == "keeper"}
        self._is_in_store = False
        if self.server.is_resumable:
            self.send("leaving", CLOSED_IT)
        else:
            self.stop("closed", CLOSED_IT)

    def _step(self, name):
        thread, _ = self.threads[name]
        is_due = next(thread, None)
        if is_due is None:
            self.threads.pop(name, None)
        elif name in self.threads:
            self.threads[name] = thread, is_due

    def _hear(self, _):
        if (message := self.link.down.popleft()) is None:
            self.link, self.phase, self.lost_at = None, "down", self.server.now
            self.losses += 1
        else:
            self._note(message)

    def _note(self, message):
        match message:
            case ["resumed", completed, found, _]:
                self.phase = "resumed"
                self.world.seen["resumed"] += 1
                if answer := self.memory.catch_up(completed, found):
                    self.world.seen["caught up"] += 1
                    self._note(answer)
            case ["error", 0, _] if self.terms:
                self.stop("closed" if self.is_leaving else "given up", "gave up")
                self.note_given_up()
            case ["upload"]:
                self._must_upload = True
            case ["released"]:
                assert self.is_leaving
                self.is_released = True
                self.stop("closed", CLOSED_IT)
            case _ if self.memory.heard(message):
                pass
            case ["ok" | "error", number, _]:
                assert self.is_leaving or self.answers.get(number, 0) is None, "answered twice"
                self.answers[number] = message
            case ["broken", fields]:
                self.cause = self.cause or Cause.from_wire(fields)
                self.note_broken(Cause.from_wire(fields))
            case _:
                self.note_news(message)

    def _join(self):
        parent, attempts = self.parent, 0
        while not self.answers.get(0):
            if parent:
                yield lambda: parent.end or parent._is_back()
                if parent.end:
                    return self.stop("refused", "gave up")
            self.link, self.phase = Link(self.server, self.ticket, attempts > 0), "up"
            self.answers[0], attempts = None, attempts + 1
            self.send(*self.request)
            yield lambda: self.answers[0] or self.phase == "down"
        kind, _, value = self.answers.pop(0)
        if kind == "error":
            self.refusal = Cause.from_wire(value)
            self.stop("refused", "gave up")
        elif self.server.is_resumable:
            self.start("keeper", self.keep())
            if parent:
                parent.memory.heard(["derived", value])
        return self.note_joined(attempts)

    def _is_back(self):
        return self.phase == "up" and self.link.life == self.server.life

    def _try(self, transfer):
        """None if the server was lost meanwhile."""
        losses = self.losses
        self.link.transfers.append(transfer)
        yield lambda: transfer.answer is not None or self.losses != losses
        if self.losses != losses:
            return None
        if isinstance(transfer.answer, Failure):
            raise transfer.answer
        return transfer.answer

    def keep(self):
        memory = self.memory
        while True:
            yield (
                lambda: (
                    self.phase in ("down", "resumed")
                    or self._must_upload
                    or (
                        self.phase == "up"
                        and not self.is_leaving
                        and (memory.bequests or (memory.is_behind and not self._is_in_store))
                    )
                )
            )
            if self.phase == "down":
                yield from self._resume()
            elif self.phase == "resumed":
                self.link.up.extend(map(over_the_wire, memory.replay()))
                self.phase = "up"
            elif self._must_upload:
                self._must_upload = False
                copy = framing.pack([memory.store_version, memory.store])
                yield from self._chore(Transfer(["load"], copy))
            elif memory.bequests:
                yield from self._inherit(memory.bequests.pop())
            else:
                yield from self._update_store()

    def _chore(self, transfer):
        """Only the keeper reconnects, so it cannot wait for that."""
        try:
            return None if self.phase == "down" else (yield from self._try(transfer))
        except Failure:
            return None

    def _resume(self):
        self.link, self.phase, self._must_upload = Link(self.server), "greeted", False
        request = self.memory.request(self.server.now - self.lost_at)
        pieces, facts = self.memory.report()
        self.answers[0] = None
        self.link.up.append(over_the_wire(request))
        yield lambda: self.answers.get(0) or self.phase == "down"
        self.answers.pop(0, None)
        for put, parts in batches(pieces):
            yield from self._chore(Transfer(put, b"".join(parts)))
        if self.phase != "down":
            self.link.up.extend(map(over_the_wire, facts))
            self.phase = "restoring"

    def _inherit(self, src):
        if (listed := (yield from self._chore(Transfer(["bequest", src], b"")))) is None:
            return
        for number, weight, serial in parse(listed):
            slot, pieces = (src, number, self.memory.rank), []
            for writer, index in ((ANY, RECORD), (src, 0)):
                data = yield from self._chore(Transfer(["get", *slot, writer, index], b""))
                if data is None:
                    return
                pieces.append(Piece(slot, src, index, [data]))
            if all(piece.parts[0] for piece in pieces):
                self.memory.inherit(slot, pieces, weight, serial)
        self.send("inherited", src)

    def _update_store(self):
        self.memory.is_behind, self._is_in_store = False, True
        for is_second in (False, True):
            head = ["store", next(self._store_calls), self.memory.store_version]
            answer = yield from self._chore(Transfer(head, framing.pack(["nothing"])))
            if answer and (changes := parse(answer)[1]):
                self.memory.update_store(changes)
                self.memory.is_behind |= is_second
        self._is_in_store = False
