"""Long use: what each rank, and the server in rank 0, holds after a warm-up and at the end."""

import ctypes
import gc
import itertools
import time

import torch

from stateless_pg import PyNcclCommunicator, RendezvousServer
from stateless_pg.testing import get_open_port
from tests.support import HOST, Crowd, eventually, holdings, resident_bytes, results
from tests.support.groups import create, join, status, store_of

RANKS = 2
_SECONDS = 900
#: What may be added from the warm-up to the end. Anything else must not grow at all. The allocators
#: keep some of what is freed, but a leak of one Python object a step would add 1,000 or more.
ROOM = {"KiB resident": 2048, "Python objects": 200, "mappings": 16}


def misses(before, after):
    return [kind for kind in before if after[kind] > before[kind] + ROOM.get(kind, 0)]


def operations(count):
    """`count` on each rank. Of every 33, 16 are on objects, 16 on `shm` and one on slow `gloo`."""
    return _run(_operate, count)


def rebuilds(count, backend):
    """Each makes a group and a communicator, and uses and ends both."""
    return _run(_rebuild, count, backend)


def _run(steps, count, *args):
    with Crowd() as crowd:
        ports = get_open_port(), get_open_port()
        return results(crowd.ranks(_rank, RANKS, ports, steps, count, args), _SECONDS)


def _rank(rank, ports, steps, count, args):
    gc.freeze()
    server = RendezvousServer(HOST, ports[0]) if rank == 0 else None
    store = server and store_of(server)
    control = join(f"{HOST}:{ports[0]}", rank, RANKS, "control")
    running, readings = steps(control, ports[1], *args), []
    for share in (max(count // 10, 6), count):
        for _ in itertools.islice(running, share):
            pass
        control.barrier()
        if store:
            eventually(lambda: store.num_keys() == 0)
        readings.append(_reading(server, store))
        control.barrier()
    return readings


def _reading(server, store):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    time.sleep(0.2)  # the server closes its ends of connections in its own time
    with open("/proc/self/maps") as maps:
        held = holdings() | {"mappings": len(maps.readlines())}
    held |= {"KiB resident": resident_bytes() >> 10, "Python objects": len(gc.get_objects())}
    if server:
        held |= {"store keys": store.num_keys(), "groups": len(status(server.address))}
    return held


def _operate(control, port):
    group = join(control.address, control.rank, RANKS, "work")
    shm, gloo = (PyNcclCommunicator(group, "cpu", backend=name) for name in ("shm", "gloo"))
    for number in itertools.count():
        _on_objects(group, number)
        yield
        _on_tensors(shm, number)
        yield
        if number % 16 == 0:
            _on_tensors(gloo, number // 16)
            yield


def _on_objects(group, number):
    size = 100_000 if number % 11 == 0 else 100
    values, root = [[rank, number, bytes(size)] for rank in range(RANKS)], number // 6 % RANKS
    own, is_root = values[group.rank], group.rank == root
    match number % 6:
        case 0:
            assert group.broadcast_obj(own, root) == values[root]
        case 1:
            assert group.all_gather_obj(own) == values
        case 2:
            assert group.gather_obj(own, root) == (values if is_root else None)
        case 3:
            assert group.scatter_obj(values, root) == own
        case 4 if is_root:
            group.send_obj(own, 1 - root)
        case 4:
            assert group.recv_obj(root) == values[root]
        case 5:
            group.barrier()


def _on_tensors(comm, number):
    size, root = 30_000 if number % 11 == 0 else 4, number // 4 % RANKS
    tensor = torch.full((size,), number + comm.rank)
    expected = number + root
    match number % 4:
        case 0:
            comm.all_reduce(tensor)
            expected = RANKS * number + 1
        case 1:
            comm.broadcast(tensor, root)
        case 2:
            comm.all_to_all(tensor, tensor.clone())
            expected = number + RANKS - 1
        case 3:
            comm.send(tensor, 1 - root) if comm.rank == root else comm.recv(tensor, root)
    assert tensor[-1].item() == expected


def _rebuild(control, port, backend):
    """In turn on a server of its own, on the lasting one, and as a subgroup; one in five aborts.

    Each also makes a communicator on a group that lasts, which must not remember them.
    """
    makers = (
        lambda: create(port, control.rank, RANKS),
        lambda: join(control.address, control.rank, RANKS),
        lambda: control.subgroup(range(RANKS)),
    )
    for number in itertools.count():
        with makers[number % 3]() as group:
            _on_objects(group, 6 * number + 1)
            for owner in (control, group):
                with PyNcclCommunicator(owner, "cpu", backend=backend) as comm:
                    _on_tensors(comm, 4 * number)
                    control.barrier()
                    if owner is group and number % 5 == 0:
                        comm.abort()
        control.barrier()
        yield
