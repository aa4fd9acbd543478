"""Times and checks the group's own operations: objects, barriers, and making new groups."""

from __future__ import annotations

import functools
import socket
from collections.abc import Callable
from time import monotonic, perf_counter

import numpy as np
import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg._os import lifetime
from stateless_pg._os.address import parse_address
from stateless_pg.cli._bench.job import Case, Job, Samples

_BURST_BYTES = 16 << 20
_LONGEST_BURST = 100


def measure_objects(group: StatelessProcessGroup, job: Job, case: Case) -> Samples:
    call, expected = _object_call(group, job, case)
    wanted = job.calls(case, 200)
    burst = max(1, min(_LONGEST_BURST, _BURST_BYTES // case.size))
    for _ in range(job.warmup):
        call()
    seconds: list[float] = []
    wrong = 0
    while len(seconds) < wanted:
        results = []
        group.barrier()
        stamps = [perf_counter()]
        for _ in range(min(burst, wanted - len(seconds))):
            results.append(call())
            stamps.append(perf_counter())
        group.barrier()
        seconds += list(np.diff(stamps))
        wrong += sum(result != expected for result in results)
    return Samples(seconds, wrong)


def measure_barrier(group: StatelessProcessGroup, job: Job, case: Case) -> Samples:
    """A barrier is wrong if it let this rank go before one that shares its clock had come."""
    for _ in range(job.warmup + 1):
        group.barrier()
    stamps = [monotonic()]
    for _ in range(job.calls(case, 200)):
        group.barrier()
        stamps.append(monotonic())
    clock = socket.gethostname(), lifetime.boot_id()
    everyone = group.all_gather_obj((clock, stamps[:-1]))
    last_entry = np.max([entries for other, entries in everyone if other == clock], axis=0)
    return Samples(list(np.diff(stamps)), int((np.array(stamps[1:]) < last_entry).sum()))


def measure_creation(group: StatelessProcessGroup, job: Job, device: torch.device) -> Samples:
    """Closing is not timed. Each new group or communicator must gather its members' ranks."""
    seconds: list[float] = []
    wrong = 0
    for _ in range(job.warmup + (job.iterations or 20)):
        make = _maker(group, job, device)
        group.barrier()
        began = perf_counter()
        with make() as made:
            seconds.append(perf_counter() - began)
            group.barrier()
            wrong += _members(made, group.rank) != list(range(group.world_size))
    return Samples(seconds[job.warmup :], wrong)


def _object_call(
    group: StatelessProcessGroup, job: Job, case: Case
) -> tuple[Callable[[], object], object]:
    def payload(rank: int) -> bytes:
        return np.random.default_rng(rank).bytes(case.share)

    rank, root, own = group.rank, job.root, payload(group.rank)
    if job.operation == "broadcast_obj":
        return functools.partial(group.broadcast_obj, own, root), payload(root)
    if job.operation == "pingpong_obj":
        return functools.partial(_pingpong, group, own, rank ^ 1), payload(rank ^ 1)
    everyone = [payload(other) for other in range(group.world_size)]
    if job.operation == "all_gather_obj":
        return functools.partial(group.all_gather_obj, own), everyone
    at_root = everyone if rank == root else None
    if job.operation == "gather_obj":
        return functools.partial(group.gather_obj, own, root), at_root
    return functools.partial(group.scatter_obj, at_root, root), own


def _pingpong(group: StatelessProcessGroup, own: bytes, peer: int) -> object:
    if group.rank < peer:
        group.send_obj(own, peer)
        return group.recv_obj(peer)
    received = group.recv_obj(peer)
    group.send_obj(own, peer)
    return received


def _maker(
    group: StatelessProcessGroup, job: Job, device: torch.device
) -> Callable[[], StatelessProcessGroup | PyNcclCommunicator]:
    if job.operation == "subgroup":
        return lambda: group.subgroup(range(group.world_size))
    if job.operation == "communicator":
        return lambda: PyNcclCommunicator(group, device, timeout=300, backend=job.backend)
    host, listener = parse_address(group.address)[0], None
    if group.rank == 0:
        family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=group.world_size)
    host, port = group.broadcast_obj(listener and listener.getsockname()[:2], 0)
    place = host, port, group.rank, group.world_size
    return lambda: StatelessProcessGroup.create(*place, listen_socket=listener)


def _members(made: StatelessProcessGroup | PyNcclCommunicator, rank: int) -> list[int]:
    if isinstance(made, StatelessProcessGroup):
        return made.all_gather_obj(rank)
    ranks = torch.full((made.world_size,), -1, device=made.device)
    made.all_gather(ranks, torch.tensor([rank], device=made.device))
    made.synchronize()
    return ranks.tolist()
