"""The calls that move data, each with the result that plain Python or NumPy expects of it.

Each function takes the group or communicator and a `Data`, and returns the call to make and a test
of its result. Every value is a function of the seed, the step and its sender.
"""

import random

import numpy as np
import torch


class Data:
    def __init__(self, label, members, rank):
        self.label = label
        self.members = members
        self.rank = rank
        self.size = len(members)
        self.ranks = range(self.size)
        rng = random.Random(label)
        self.root = rng.randrange(self.size)
        self._bytes = rng.choices(
            (100, (1 << 14) // self.size, 1 << 14, 1 << 16, 300_000, 1 << 21), (16, 8, 8, 4, 3, 1)
        )[0]
        self._count = rng.choices((1, 7, 300, 20_000, 300_000), (4, 4, 6, 5, 1))[0]
        self._dtype = rng.choice((np.float32, np.int32, np.int64))

    def object(self, src, dst=None):
        """Sizes straddle the points where the way that an object travels changes."""
        rng = random.Random(f"{self.label} {self.members[src]} {dst}")
        size = max(0, self._bytes + rng.randint(-120, 10))
        return [self.members[src], (rng.randbytes(997) * (size // 997 + 1))[:size]]

    def array(self, src, dst=None):
        """Small whole numbers, so that sums are exact in any order."""
        rng = random.Random(f"{self.label} {self.members[src]} {dst}")
        pattern = np.frombuffer(rng.randbytes(997), np.uint8).astype(self._dtype)
        return np.tile(pattern, self._count // 997 + 1)[: self._count]

    def own(self):
        return torch.from_numpy(self.array(self.rank))

    def shares(self):
        return torch.from_numpy(np.concatenate([self.array(self.rank, r) for r in self.ranks]))

    def room(self, shares=1):
        return torch.from_numpy(np.full(shares * self._count, -1, self._dtype))

    def neighbour(self, step):
        return (self.rank + step) % self.size


def _returns(expected):
    return lambda result: result == expected


def _holds(tensor, *arrays):
    return lambda _: np.array_equal(tensor.numpy(), np.concatenate(arrays))


def barrier(group, d):
    return group.barrier, _returns(None)


def broadcast_obj(group, d):
    given = d.object(d.rank)
    return lambda **k: group.broadcast_obj(given, d.root, **k), _returns(d.object(d.root))


def all_gather_obj(group, d):
    given = d.object(d.rank)
    return lambda **k: group.all_gather_obj(given, **k), _returns([d.object(r) for r in d.ranks])


def gather_obj(group, d):
    given, expected = d.object(d.rank), [d.object(r) for r in d.ranks] if d.rank == d.root else None
    return lambda **k: group.gather_obj(given, d.root, **k), _returns(expected)


def scatter_obj(group, d):
    given = [d.object(d.root, r) for r in d.ranks] if d.rank == d.root else None
    return lambda **k: group.scatter_obj(given, d.root, **k), _returns(d.object(d.root, d.rank))


def send_obj(group, d):
    given = d.object(d.rank)
    return lambda **k: group.send_obj(given, d.neighbour(1), **k), _returns(None)


def recv_obj(group, d):
    src = d.neighbour(-1)
    return lambda **k: group.recv_obj(src, **k), _returns(d.object(src))


def all_reduce(comm, d):
    tensor = d.own()
    return lambda: comm.all_reduce(tensor), _holds(tensor, sum(map(d.array, d.ranks)))


def broadcast(comm, d):
    tensor = d.own()
    return lambda: comm.broadcast(tensor, d.root), _holds(tensor, d.array(d.root))


def all_gather(comm, d):
    out, given = d.room(d.size), d.own()
    return lambda: comm.all_gather(out, given), _holds(out, *map(d.array, d.ranks))


def reduce_scatter(comm, d):
    out, given, total = d.room(), d.shares(), sum(d.array(r, d.rank) for r in d.ranks)
    return lambda: comm.reduce_scatter(out, given), _holds(out, total)


def reduce(comm, d):
    out, given = d.room(), d.own()
    expected = sum(map(d.array, d.ranks)) if d.rank == d.root else d.room().numpy()
    return lambda: comm.reduce(out, given, d.root), _holds(out, expected)


def all_to_all(comm, d):
    out, given, expected = d.room(d.size), d.shares(), [d.array(r, d.rank) for r in d.ranks]
    return lambda: comm.all_to_all(out, given), _holds(out, *expected)


def gather(comm, d):
    out, given = d.room(d.size), d.own()
    expected = map(d.array, d.ranks) if d.rank == d.root else [d.room(d.size).numpy()]
    return lambda: comm.gather(out, given, root=d.root), _holds(out, *expected)


def scatter(comm, d):
    out, given = d.room(), d.shares()
    return lambda: comm.scatter(out, given, root=d.root), _holds(out, d.array(d.root, d.rank))


def ring(comm, d):
    out, src = d.room(), d.neighbour(-1)
    transfers = [("send", d.own(), d.neighbour(1)), ("recv", out, src)]
    return lambda: comm.batch_isend_irecv(transfers), _holds(out, d.array(src))
