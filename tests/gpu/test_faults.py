import os
import signal
import threading
import time

import pytest
import torch

from stateless_pg import (
    AbortedError,
    GroupTimeoutError,
    MismatchError,
    NcclError,
    PeerLostError,
    PyNcclCommunicator,
    RendezvousServer,
    StatelessProcessGroup,
    get_unique_id,
)
from stateless_pg.integrations.torch_distributed import to_process_group
from stateless_pg.testing import run_ranks
from tests.gpu.support import SECONDS, on_gpus, take_gpu
from tests.support import HOST, await_parent, caught, eventually, results, tell


def _connect(rank, port, warm=True, **options):
    device = take_gpu(rank, 2)
    group = StatelessProcessGroup.create(HOST, port, rank, 2, timeout=SECONDS)
    comm, tensor = PyNcclCommunicator(group, device, **options), torch.ones(1 << 16, device=device)
    if warm:
        comm.all_reduce(tensor)
        comm.synchronize()
    group.barrier()
    return comm, tensor


def _one_waits(rank, port, waiter, moment, timeout, then):
    comm, tensor = _connect(rank, port, warm=not moment.startswith("first"))
    comm._backend.seconds = float(timeout)  # NCCL may need longer than this to start
    if moment == "first call, old NCCL":
        comm._backend.handle.revoke = lambda: None
    if moment == "first call, unforeseen":
        comm._backend._tried.add(("all_reduce", tensor.numel().bit_length(), 0))
    if moment == "full queue":
        comm._backend.most_ahead = 1 << 30
    if rank != waiter:
        tell()
        await_parent()
        return getattr(comm, then)()

    def reduce():
        tell()
        for _ in range(20_000 if moment in ("far ahead", "full queue") else 1):
            comm.all_reduce(tensor)
        for _ in range(20_000 if moment == "queue full of other work" else 0):
            tensor.add_(1)
        comm.synchronize()

    outcome = caught(reduce)
    torch.cuda.synchronize()  # the kernel has been ended, so the GPU can be used again
    assert type(caught(comm.all_reduce, tensor).error) in (type(outcome.error), AbortedError)
    comm.destroy()
    return outcome


def _start(crowd, port, waiter, moment, timeout=60, then="destroy"):
    ranks = crowd.ranks(_one_waits, 2, port, waiter, moment, timeout, then, start_method="spawn")
    for rank in ranks:
        rank.hear(SECONDS)
    time.sleep(0.3)
    return ranks[waiter], ranks[1 - waiter]


# NCCL blocks the caller while it first connects, and when its queue of work is full.
usual_moments = pytest.mark.parametrize("moment", ["first call", "later call", "far ahead"])
every_moment = pytest.mark.parametrize(
    "moment",
    [
        *("first call", "first call, old NCCL", "first call, unforeseen"),
        *("later call", "far ahead", "full queue", "queue full of other work"),
    ],
)


@every_moment
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_peer_is_named_within_a_second(crowd, port, victim, moment):
    waiter, peer = _start(crowd, port, 1 - victim, moment)
    killed = peer.kill()
    outcome = waiter.result(SECONDS)
    assert isinstance(outcome.error, PeerLostError), outcome.error
    assert outcome.error.ranks == [victim]
    assert outcome.ended - killed < 1


@usual_moments
@pytest.mark.parametrize(("then", "kind"), [("abort", AbortedError), ("destroy", PeerLostError)])
def test_a_peer_that_aborts_or_destroys_is_named(crowd, port, then, kind, moment):
    waiter, peer = _start(crowd, port, 0, moment, then=then)
    peer.resume()
    began = time.monotonic()
    outcome = waiter.result(SECONDS)
    assert isinstance(outcome.error, kind), outcome.error
    assert outcome.error.ranks == [1]
    assert outcome.ended - began < 1
    peer.result()


@every_moment
def test_a_late_peer_is_named_at_the_timeout(crowd, port, moment):
    waiter, _ = _start(crowd, port, 0, moment, timeout=2)
    outcome = waiter.result(SECONDS)
    assert isinstance(outcome.error, GroupTimeoutError), outcome.error
    assert outcome.error.ranks == [1]
    assert 2 <= outcome.seconds < 3


@usual_moments
def test_ctrl_c_ends_the_wait(crowd, port, moment):
    waiter, _ = _start(crowd, port, 0, moment)
    sent = waiter.signal(signal.SIGINT)
    outcome = waiter.result(SECONDS)
    assert isinstance(outcome.error, KeyboardInterrupt)
    assert outcome.ended - sent < 0.2


def _replay_alone(rank, port):
    comm, tensor = _connect(rank, port)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.all_reduce(tensor)
    comm.group.barrier()
    tell()
    if rank:
        await_parent()
    graph.replay()
    return caught(torch.cuda.synchronize).error


def test_a_death_ends_a_graph_replay(crowd, port):
    ranks = crowd.ranks(_replay_alone, 2, port, start_method="spawn")
    for rank in ranks:
        rank.hear(SECONDS)
    time.sleep(0.3)
    ranks[1].kill()
    error = ranks[0].result()
    assert isinstance(error, PeerLostError), error


def _read_without_synchronize(rank, address, read):
    """As vLLM's callers do. Rank 2 never makes the call, and is killed."""
    device = take_gpu(rank, 3)
    group = StatelessProcessGroup.join(address, "job", 3, rank, timeout=SECONDS)
    comm, tensor = PyNcclCommunicator(group, device), torch.ones(1, device=device)
    assert comm.all_reduce(tensor).item() == 3
    if rank == 2:
        tell()
        await_parent()
    comm.all_reduce(tensor)
    tell()
    if read == "synchronize, later":
        time.sleep(2)
    reads = {"item": tensor.item, "cuda": torch.cuda.synchronize, "cpu": tensor.cpu}
    outcome = caught(reads.get(read, comm.synchronize))
    comm = PyNcclCommunicator(group.shrink(), device)
    return outcome, comm.all_reduce(torch.ones(1, device=device)).item()


@pytest.mark.parametrize("read", ["item", "cuda", "cpu", "synchronize, later"])
def test_a_reader_gets_the_error_in_place_of_the_value_and_can_shrink(crowd, read):
    with RendezvousServer() as server:
        ranks = crowd.ranks(
            _read_without_synchronize, 3, server.address, read, start_method="spawn"
        )
        for rank in ranks:
            rank.hear(SECONDS)
        killed = ranks[2].kill()
        for outcome, total in results(ranks[:2], SECONDS):
            assert type(outcome.error) is PeerLostError and outcome.error.ranks == [2]
            assert total == 2 and (outcome.ended - killed < 1 or "later" in read)


def _differ_unchecked(group, device, what, synchronizes):
    """In ways that NCCL carries out without noticing."""
    comm, odd = PyNcclCommunicator(group, device), group.rank == 1
    dtype = torch.bfloat16 if odd and what == "dtype" else torch.float16
    comm.all_reduce(torch.ones(4, dtype=torch.float16, device=device))
    comm.synchronize()

    def job():
        tensor = torch.ones(4, dtype=dtype, device=device)
        comm.all_reduce(tensor, op="max" if odd and what == "op" else "sum")
        comm.synchronize() if synchronizes else eventually(lambda: False)

    return caught(job)


@pytest.mark.parametrize("synchronizes", [True, False])
@pytest.mark.parametrize("what", ["dtype", "op"])
def test_ranks_that_disagree_are_caught_by_default(what, synchronizes):
    for outcome in on_gpus(_differ_unchecked, 2, what, synchronizes):
        assert type(outcome.error) is MismatchError and outcome.seconds < 1, outcome


def _destroy_first(group, device):
    comm = PyNcclCommunicator(group, device)
    comm.all_reduce(torch.ones(4, device=device))
    comm.synchronize()
    if group.rank == 0:
        comm.destroy()
        assert not any("watchdog" in each.name for each in threading.enumerate())
    group.barrier()
    comm.destroy()


def test_a_rank_that_destroys_first_is_left_with_nothing_running():
    on_gpus(_destroy_first, 2)


def _refused_by_name(group, device, name):
    if name == "NCCL_COMM_BLOCKING":
        return str(caught(PyNcclCommunicator, group, device).error)
    with PyNcclCommunicator(group, device) as comm:
        text = str(caught(comm.suspend).error)
        assert comm.all_reduce(torch.ones(1, device=device)).item() == 2
    return text


@pytest.mark.parametrize("name", ["NCCL_COMM_BLOCKING", "NCCL_COMM_SPLIT_SHARE_RESOURCES"])
def test_a_setting_that_cannot_work_is_refused_by_name(name):
    assert all(name in text for text in on_gpus(_refused_by_name, 2, name, env={name: "1"}))


def _of_a_torch_group(group, device):
    comm = PyNcclCommunicator(to_process_group(group, "gloo"), device)
    tensor = torch.ones(1, device=device)
    assert comm.all_reduce(tensor).item() == 2
    return caught(
        lambda: (comm.all_reduce(tensor, op=("sum", "max")[comm.rank]), comm.synchronize())
    )


def test_a_communicator_of_a_torch_group_compares_its_calls_too():
    assert all(type(each.error) is MismatchError for each in on_gpus(_of_a_torch_group, 2))


def _exit_at_once(rank, port):
    comm, tensor = _connect(rank, port)
    comm.broadcast(tensor, 0)
    tensor.fill_(7 + rank)
    time.sleep(rank)
    comm.broadcast(tensor[:8], 0)
    comm.synchronize()
    return tensor[:8].tolist()


def test_a_call_that_finished_on_rank_0_finishes_on_the_others_after_its_exit(crowd, port):
    ranks = crowd.ranks(_exit_at_once, 2, port, start_method="spawn")
    assert results(ranks, SECONDS) == [[7.0] * 8] * 2


def _dies_before_init(rank, port):
    device = take_gpu(rank, 2)
    group = StatelessProcessGroup.create(HOST, port, rank, 2, timeout=SECONDS)
    if rank:
        from stateless_pg._comm.backends.nccl.backend import NcclBackend

        NcclBackend.connect_by_id = lambda *_: (time.sleep(1), os.kill(os.getpid(), signal.SIGKILL))
    error = caught(PyNcclCommunicator, group, device).error
    eventually(lambda: not any("watchdog" in each.name for each in threading.enumerate()))
    return error


def test_a_death_between_the_id_and_init_leaves_nothing_running(crowd, port):
    error = crowd.ranks(_dies_before_init, 2, port, start_method="spawn")[0].result(SECONDS)
    assert isinstance(error, PeerLostError), error
    assert error.ranks == [1]


def _disagree(group, device):
    comm = PyNcclCommunicator(group, device, check=True)
    tensor = torch.ones(4, dtype=(torch.float16, torch.float32)[group.rank], device=device)
    return caught(comm.all_reduce, tensor).error


def test_checks_catch_ranks_that_disagree():
    for error in on_gpus(_disagree, 2):
        assert isinstance(error, MismatchError)
        assert "dtype=float16" in str(error) and "dtype=float32" in str(error)


def _clashes(group):
    devices = [0, ("cpu", 0)[group.rank], (0, 99)[group.rank]]
    return [caught(PyNcclCommunicator, group, device).error for device in devices]


def test_clashes_are_named_before_init():
    for shared, mixed, absent in run_ranks(_clashes, 2, start_method="spawn", timeout=SECONDS):
        assert isinstance(shared, MismatchError) and "ranks 0 and 1 share GPU" in str(shared)
        assert isinstance(mixed, MismatchError) and "cpu on rank 0; cuda on rank 1" in str(mixed)
        assert isinstance(absent, NcclError) and "cuda:99 does not exist" in str(absent)


def _by_id(group, device):
    made = bytes(get_unique_id(device)) if group.rank == 0 else None
    unique_id = group.broadcast_obj(made, 0)
    with PyNcclCommunicator.from_unique_id_bytes(unique_id, group.rank, 2, device) as comm:
        with comm.split(0, -group.rank) as child:
            tensor = child.all_reduce(torch.tensor([child.rank + 1], device=device))
            child.synchronize()
        return child.rank, tensor.item(), "/nvidia/nccl/" in comm.nccl.path


def test_a_bare_unique_id_is_enough_and_torchs_own_nccl_is_used():
    assert on_gpus(_by_id, 2) == [(1, 3, True), (0, 3, True)]


def _late_sum(group, device):
    with PyNcclCommunicator(group, device) as comm:
        for _ in range(2):
            time.sleep(0.5 * group.rank)  # a kernel whose abort flag is set would not wait
            tensor = comm.all_reduce(torch.ones(4, device=device))
            comm.synchronize()
        return tensor.tolist()


def test_it_works_when_splits_share_their_parents_resources():
    assert on_gpus(_late_sum, 2, env={"NCCL_COMM_SPLIT_SHARE_RESOURCES": "1"}) == [[2.0] * 4] * 2


def _device_side_assert(rank, port):
    comm, tensor = _connect(rank, port)
    if rank:
        return caught(comm.group.barrier).error
    index = torch.tensor([1 << 30], device=tensor.device)
    tensor[index - (1 << 30)]  # loading the kernel later would wait for the GPU

    def fault():
        torch.cuda._sleep(200_000_000)
        tensor[index]
        comm.all_reduce(tensor)
        comm.synchronize()

    outcome = caught(fault)
    tell((str(outcome.error), outcome.seconds))
    await_parent()


def test_a_cuda_fault_is_reported_as_one_and_not_as_a_timeout(crowd, port):
    faulty, peer = crowd.ranks(_device_side_assert, 2, port, start_method="spawn")
    text, seconds = faulty.hear(SECONDS)
    assert "assert" in text and seconds < 5
    assert isinstance(peer.result(), AbortedError | NcclError)
