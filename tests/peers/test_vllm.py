"""vLLM's own communicator, unmodified, on the host library. Run by `make test-peers`."""

import pytest
import torch

from benchmarks import stock_vllm
from stateless_pg import PyNcclCommunicator, get_unique_id, host_library_path
from tests.support import HOST
from tests.support.conformance import numbers, total

CPU = torch.device("cpu")


@pytest.mark.ranks(2, 3)
def test_its_communicator_gives_right_results(group, port):
    vllm, rank, ranks = stock_vllm.load(CPU), group.rank, group.world_size
    theirs = vllm.StatelessProcessGroup.create(HOST, port, rank, ranks)
    comm = vllm.PyNcclCommunicator(theirs, CPU, host_library_path())
    assert not comm.disabled

    for dtype in (torch.float32, torch.float64, torch.int32, torch.int64):
        summed = comm.all_reduce(numbers(rank, 100_000).to(dtype))
        assert torch.equal(summed, total(comm, 100_000).to(dtype))

    whole = torch.empty(ranks, 5, dtype=torch.int32)
    comm.all_gather(whole, numbers(rank, 5))
    assert torch.equal(whole, torch.stack([numbers(r, 5) for r in range(ranks)]))

    part = torch.empty(5, dtype=torch.int32)
    comm.reduce_scatter(part, numbers(rank, ranks, 5))
    assert torch.equal(part, total(comm, ranks, 5)[rank])

    part = numbers(rank, 5)
    comm.broadcast(part, 1)
    assert torch.equal(part, numbers(1, 5))

    sizes = list(range(1, ranks + 1))
    whole, part = torch.empty(sum(sizes), dtype=torch.int32), numbers(rank, sizes[rank])
    comm.all_gatherv(whole, part, sizes)
    assert torch.equal(whole, torch.cat([numbers(r, sizes[r]) for r in range(ranks)]))
    comm.reduce_scatterv(part, numbers(rank, sum(sizes)), sizes)
    assert torch.equal(part, total(comm, sum(sizes)).split(sizes)[rank])

    comm.suspend()
    comm.resume()
    received = torch.empty(1 << 20, dtype=torch.int32)
    sent = numbers(rank, 1 << 20)
    comm.group_start()
    comm.send(sent, (rank + 1) % ranks)
    comm.recv(received, (rank - 1) % ranks)
    comm.group_end()
    assert torch.equal(received, numbers((rank - 1) % ranks, 1 << 20))
    comm.destroy()
    group.barrier()  # its store ends with its rank 0


@pytest.mark.ranks(2)
def test_its_communicator_and_ours_meet_by_a_unique_id(group):
    unique_id = group.broadcast_obj(bytes(get_unique_id(CPU)), 0)
    place = unique_id, group.rank, 2, CPU, host_library_path()
    if group.rank:
        comm = stock_vllm.load(CPU).PyNcclCommunicator.from_unique_id_bytes(*place)
    else:
        comm = PyNcclCommunicator.from_unique_id_bytes(*place)
        comm.all_reduce(torch.zeros(1))  # vLLM's constructor makes this call
    assert torch.equal(comm.all_reduce(numbers(group.rank, 9)), total(comm, 9))
