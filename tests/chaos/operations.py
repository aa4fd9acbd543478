"""The calls that move data, each with the result that plain Python or NumPy expects of it.

Each function takes the group or communicator and a `Data`, and returns the call to make and a test
of its result. Every value is a function of the seed, the step and its sender.
"""

import contextlib
import random
import threading
from datetime import timedelta

import numpy as np
import torch

from stateless_pg import GroupTimeoutError, MismatchError
from stateless_pg.weights import Slice, recv_weights_into, send_weights
from tests.chaos.waiting import Asynchronous, Waiter

#: `source` is the lazy source of this thread's last push, once that has drawn on it.
_last_push = threading.local()


class Data:
    def __init__(self, label, members, rank):
        self.label = label
        self.members = members
        self.rank = rank
        self.size = len(members)
        self.ranks = range(self.size)
        self.waiter = Waiter(f"{label} {rank}")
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

    def part(self, number):
        """For one of a step's several calls."""
        return Data(f"{self.label}/{number}", self.members, self.rank)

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


def recv_any(group, d):
    src = d.neighbour(-1)
    return lambda **k: group.recv_obj(None, **k), _returns((src, d.object(src)))


def grow_by_nobody(group, d):
    return group.grow, lambda result: result is group


def _on_store(group, calls):
    def action(timeout):
        group.store.set_timeout(timedelta(seconds=timeout))
        return calls(group.store)

    return action


def store_write(group, d):
    """Each change would show if it were made twice, or not at all."""

    def calls(store):
        own = f"{d.label} {d.rank}"
        store.multi_set([f"{own} kept", f"{own} brief"], [d.object(d.rank)[1], "x"])
        store.append(f"{own} kept", "end")
        store.add(f"{d.label} sum", 10**d.rank)
        for item in "abc":
            store.queue_push(f"{own} queue", item)
        return store.delete_key(f"{own} brief"), store.queue_pop(f"{own} queue", block=False)

    return _on_store(group, calls), _returns((True, b"a"))


def store_read(group, d):
    src = d.neighbour(-1)

    def calls(store):
        theirs = f"{d.label} {src}"
        if not store.check([f"{theirs} kept"]) or store.check([f"{theirs} brief"]):
            return None
        items = [
            store.queue_pop(f"{theirs} queue") for _ in range(store.queue_len(f"{theirs} queue"))
        ]
        return store.get(f"{theirs} kept"), store.add(f"{d.label} sum", 0), items

    expected = d.object(src)[1] + b"end", int("1" * d.size), [b"b", b"c"]
    return _on_store(group, calls), _returns(expected)


def store_relay(group, d):
    """A token goes round the ranks twice, so all but one are waiting."""

    def calls(store):
        heard = []
        for lap in (0, 1):
            if d.rank or lap:
                heard.append(int(store.queue_pop(f"{d.label} {d.rank}")))
            store.queue_push(f"{d.label} {d.neighbour(1)}", str(store.add(d.label, 1)))
        return heard

    return _on_store(group, calls), _returns([d.rank, d.size + d.rank][not d.rank :])


def _overlapped(handle, d, makers):
    """All are made before any is waited for."""
    calls = [make(Asynchronous(handle), d.part(n)) for n, make in enumerate(makers)]

    def is_right(results):
        return all(check(result) for (_, check), result in zip(calls, results, strict=True))

    return lambda **k: d.waiter.all([call(**k) for call, _ in calls]), is_right


def overlapped_objects(group, d):
    makers = barrier, broadcast_obj, all_gather_obj, gather_obj, scatter_obj
    return _overlapped(group, d, random.Random(d.label).choices(makers, k=3))


def send_and_overlap(group, d):
    """Nobody waits for the send but the collectives."""
    send, (call, is_right) = send_obj(Asynchronous(group), d)[0], overlapped_objects(group, d)

    def action(**k):
        send(**k)
        return call(**k)

    return action, is_right


def stream_objects(group, d):
    """Receives come ahead of the sends. One is dropped and one given up, which loses nothing."""
    src, parts, later = d.neighbour(-1), [d.part(n) for n in range(3)], Asynchronous(group)
    sends = [send_obj(later, part)[0] for part in parts]

    def action(**k):
        got, receives = [], []
        later.recv_obj(src, **k)
        hasty = later.recv_obj(src, **k)
        with contextlib.suppress(GroupTimeoutError):
            got.append(hasty.wait(0.001))
        receives += [later.recv_obj(src, **k) for _ in parts[len(got) :]]
        d.waiter.all([send(**k) for send in sends])
        return got + d.waiter.all(receives)

    return action, _returns([part.object(src) for part in parts])


def tensor_barrier(comm, d):
    return comm.barrier, _returns(None)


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


def all_to_all_single(comm, d):
    def share(src, dst):
        array = d.array(src, dst)
        return array[: random.Random(f"{d.label} {src} {dst}").choice((0, 1, len(array) // 2 + 1))]

    sent, expected = [share(d.rank, r) for r in d.ranks], [share(r, d.rank) for r in d.ranks]
    sizes = [len(each) for each in expected], [len(each) for each in sent]
    out, given = d.room(d.size)[: sum(sizes[0])], torch.from_numpy(np.concatenate(sent))
    return lambda: comm.all_to_all_single(out, given, *sizes), _holds(out, *expected)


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


def crossing(comm, d):
    """Every rank sends both ways round before it receives, at times across a collective."""

    def sending(step):
        given = d.part(step).own()
        return lambda comm, _: (lambda: comm.send(given, d.neighbour(step)), _returns(None))

    def receiving(step):
        out, src = d.part(step).room(), d.neighbour(-step)
        check = _holds(out, d.part(step).array(src))
        return lambda comm, _: (lambda: comm.recv(out, src), check)

    if d.size == 1:
        return ring(comm, d)
    between = random.Random(d.label).choice(([], [all_reduce]))
    return _overlapped(comm, d, [sending(1), sending(-1), *between, receiving(1), receiving(-1)])


def _twice(comm, d):
    """The second call reads what the first writes."""
    tensor, total = d.own(), d.size * sum(map(d.array, d.ranks))
    return lambda: (comm.all_reduce(tensor), comm.all_reduce(tensor))[1], _holds(tensor, total)


def overlapped_tensors(comm, d):
    makers = _twice, broadcast, all_gather, reduce_scatter, all_to_all_single, tensor_barrier
    return _overlapped(comm, d, random.Random(d.label).choices(makers, k=3))


def _raises(kind, words, call, *arguments, **options):
    """Any other error is for the judge."""
    try:
        call(*arguments, **options)
    except kind as error:
        if words not in str(error):
            raise
        return True
    return False


def objects_refused_by_all(group, d):
    call, is_right = all_gather_obj(group, d)

    def action(**k):
        return _raises(TypeError, "cannot send", group.all_gather_obj, object()) and call(**k)

    return action, is_right


def tensors_refused_by_all(comm, d):
    call, is_right = all_reduce(comm, d)

    def action():
        return _raises(TypeError, "torch.Tensor", comm.all_reduce, None), call()

    return action, lambda result: result[0] and is_right(result)


def _refused_by_one(d, refuse, call):
    """The next call must fail on every rank, unless that rank is all there is."""

    def action(**k):
        refused = d.rank != d.root or _raises(TypeError, "", refuse)
        return refused and _raises(MismatchError, "refused", call, **k) == (d.size > 1)

    return action, _returns(True)


def objects_refused_by_one(group, d):
    return _refused_by_one(d, lambda: group.barrier("soon"), all_gather_obj(group, d)[0])


def tensors_refused_by_one(comm, d):
    return _refused_by_one(d, lambda: comm.all_reduce(None), all_reduce(comm, d)[0])


def push(comm, d):
    """A receiver refuses the first try half way. The rest of its source must then be refused too.

    So must what a fault left of an earlier push's source. A fresh one must arrive whole.
    """
    sent = {f"{d.label} {n}": torch.from_numpy(d.array(d.root, n)) for n in range(5)}
    target = {name: d.room() for name in sent}
    options = {"bucket_bytes": max(64, d.room().nbytes), "version": d.label}

    def note(tensor):
        _last_push.source = sources[-1]
        return tensor

    def afresh():
        sources.append((name, note(tensor)) for name, tensor in sent.items())
        return send_weights(comm, sources[-1], **options)

    def rest_is_refused():
        rest = ((name, tensor) for name, tensor in _last_push.source)
        return _raises(ValueError, "has been used", send_weights, comm, rest, **options)

    def send():
        right = not hasattr(_last_push, "source") or rest_is_refused()
        right &= _raises(MismatchError, "refused the weights", afresh) == (d.size > 1)
        return right and rest_is_refused() and afresh()

    def receive():
        odd = {list(sent)[2]: torch.zeros(2, 2)} if d.neighbour(-1) == d.root else {}
        first = comm, target | odd, d.root
        refused = _raises(MismatchError, "refused the weights", recv_weights_into, *first)
        return refused and recv_weights_into(comm, target, d.root)

    def is_right(summary):
        arrived = d.rank == d.root or all(torch.equal(target[n], sent[n]) for n in sent)
        return summary and (summary.version, summary.tensors) == (d.label, 5) and arrived

    sources = []
    return send if d.rank == d.root else receive, is_right


def sharded_push(comm, d):
    """Up to two senders hold a part each of every tensor, and each receiver wants another tail."""
    wholes = {f"{d.label} {n}": torch.from_numpy(d.array(d.root, n)) for n in range(3)}
    senders, count = [d.root, (d.root + 1) % d.size][: 1 + (d.size > 2)], len(d.room())
    if d.rank in senders:
        start, stop = (count * (senders.index(d.rank) + end) // len(senders) for end in (0, 1))
        own = {name: Slice(whole[start:stop], [count], [start]) for name, whole in wholes.items()}
        options = {"bucket_bytes": max(64, d.room().nbytes), "version": d.label}
        options["partial"] = True  # or they may be taken for the rest of a failed `push`
        return lambda: send_weights(comm, own, **options), lambda got: got.version == d.label
    start = count * d.rank // (2 * d.size)
    own = {name: Slice(d.room()[start:], [count], [start]) for name in wholes}

    def is_right(summary):
        arrived = all(torch.equal(own[name].tensor, wholes[name][start:]) for name in wholes)
        return arrived and summary.version == d.label

    return lambda: recv_weights_into(comm, own, d.root), is_right
