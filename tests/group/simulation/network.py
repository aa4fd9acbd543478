"""A server that can be restarted, and its connections, on which messages wait and cross."""

from collections import deque
from dataclasses import dataclass

from stateless_pg._core.failure import Failure
from stateless_pg._group.protocol import framing
from stateless_pg._group.server.coordinator import Coordinator, Peer, Storage

WITHIN = 5.0


def over_the_wire(message):
    packed = framing.pack(message)
    return framing.parse(packed, len(packed))


class DictStore(dict):
    def append(self, key, data):
        self[key] = super().get(key, b"") + bytes(data)

    def get(self, key, size):
        assert len(self[key]) == size
        return self[key]

    def delete(self, key, size):
        assert len(self.pop(key)) == size


@dataclass
class Transfer:
    """A request on a data connection. `witness` is called as the server answers it."""

    request: list
    payload: bytes
    witness: object = None
    answer: bytes | Failure | None = None


class Link:
    """One client's two connections. A string going up, or None coming down, is their end."""

    def __init__(self, server, ticket=bytes(8), is_repeating=False):
        self.peer = Peer("host", 1, "machine", False, ticket, is_repeating)
        self.life = server.life
        self.up, self.down, self.transfers = deque(), deque(), deque()
        server.links[self.peer] = self


class Server:
    def __init__(self, is_resumable):
        self.is_resumable = is_resumable
        self.life, self.now = 0, 0.0
        self._start()

    def _start(self):
        self.values = DictStore()
        self.storage = Storage(self.values, 1 << 30)
        self.coordinator = Coordinator(10**6, self.storage, WITHIN * self.is_resumable)
        self.links = {}

    def restart(self, random, is_cut):
        """A process that is killed loses what it had yet to send. A host that is cut off may also
        lose what was on its way, on each connection by itself."""
        for link in self.links.values():
            for _ in range(random.randint(0, len(link.down)) * is_cut):
                link.down.pop()
            link.down.append(None)
        self.life += 1
        self._start()

    def moves(self):
        moves = [(self._read, link) for link in self.links.values() if link.up]
        moves += [(self._transfer, link) for link in self.links.values() if link.transfers]
        moves += [(Storage.write_back, self.storage)] * bool(self.storage.unwritten)
        return moves + [(self.write, None)] * 3 * bool(self.coordinator.out.messages)

    def _read(self, link):
        if isinstance(message := link.up.popleft(), str):
            del self.links[link.peer]
            self.coordinator.leave(link.peer, message, self.now)
        else:
            self.coordinator.receive(link.peer, message, self.now)

    def _transfer(self, link):
        transfer = link.transfers.popleft()
        witnessed = transfer.witness and transfer.witness()
        try:
            answer = self.coordinator.transfer(
                link.peer, over_the_wire(transfer.request), transfer.payload, self.now
            )
        except Failure as failure:
            transfer.answer = failure
        else:
            transfer.answer = bytes(answer)
            if witnessed:
                witnessed(transfer.answer)

    def write(self, _):
        peer, message = self.coordinator.out.messages.pop(0)
        if peer in self.links:
            self.links[peer].down.append(over_the_wire(message))
