import gc
import os
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist

from stateless_pg import (
    GroupTimeoutError,
    MismatchError,
    NcclError,
    PeerLostError,
    PyNcclCommunicator,
    RendezvousError,
    StatelessProcessGroup,
)
from stateless_pg.integrations.torch_distributed import (
    stateless_destroy_torch_distributed_process_group as destroy,
)
from stateless_pg.integrations.torch_distributed import (
    stateless_init_torch_distributed_process_group as init,
)
from stateless_pg.integrations.torch_distributed import to_process_group
from tests.support import DEADLINE, HOST, caught, eventually, holdings, results, tell
from tests.support.namespaces import Network


def summed(pg):
    tensor = torch.tensor([pg.rank() + 1])
    dist.all_reduce(tensor, group=pg)
    return tensor.item()


@pytest.mark.ranks(1, 3)
def test_torchs_functions_work_on_it_with_no_default_group(group):
    pg, ranks = to_process_group(group, dist.Backend.GLOO), list(range(group.world_size))
    assert type(pg) is dist.ProcessGroup and (pg.rank(), pg.size()) == (group.rank, len(ranks))
    assert summed(pg) == sum(ranks) + len(ranks)
    tensor, objects = torch.tensor([group.rank]), [None] * len(ranks)
    dist.broadcast(tensor, group=pg, group_src=ranks[-1])
    dist.all_gather_object(objects, group.rank, pg)
    assert (tensor.item(), objects) == (ranks[-1], ranks)
    assert PyNcclCommunicator(pg, "cpu").all_reduce(torch.ones(1)).item() == len(ranks)
    dist.barrier(pg)
    assert not dist.is_initialized()


@pytest.mark.ranks(2)
def test_groups_made_from_one_group_do_not_clash(group):
    first, second = to_process_group(group, "gloo"), to_process_group(group, "gloo")
    assert first.group_name != second.group_name
    assert (summed(second), summed(first)) == (3, 3)
    group.barrier()
    destroy(first)
    destroy(first)
    assert (summed(second), summed(to_process_group(group, "gloo"))) == (3, 3)
    group.barrier()


@pytest.mark.ranks(2)
def test_a_name_serves_functional_collectives_until_it_is_destroyed(group):
    functional = torch.ops._c10d_functional
    for _ in range(2):
        pg = to_process_group(group, "gloo", group_name="dp")
        assert functional.wait_tensor(functional.all_reduce(torch.ones(1), "sum", "dp")) == 2
        with pytest.raises(ValueError, match="'dp' exists"):
            to_process_group(group, "gloo", group_name="dp")
        group.barrier()
        destroy(pg)
        with pytest.raises(RuntimeError, match="dp"):
            functional.all_reduce(torch.ones(1), "sum", "dp")


def _beside_the_default_group(rank, port):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    os.environ |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_PORT": str(port)}
    gc.collect()  # earlier tests' garbage holds descriptors too
    world, before = dist.group.WORLD, holdings()
    for _ in range(2):
        pg, store = init(HOST, port, rank, 2, "gloo", return_store=True, timeout=DEADLINE)
        gc.collect()
        assert not store.check([f"seen by {rank}"])
        store.set(f"seen by {rank}", "yes")
        assert store.get(f"seen by {1 - rank}") == b"yes" and summed(pg) == 3
        destroy(pg)
        del pg, store
        eventually(lambda: holdings() == before)
    return dist.group.WORLD is world and summed(world)


def test_an_address_can_be_used_again_and_the_default_group_is_untouched(crowd, port):
    assert results(crowd.ranks(_beside_the_default_group, 2, port)) == [1, 1]


def _from_afar(rank, server):
    pg = init(server, 29500, rank, 2, "gloo", timeout=DEADLINE)
    total = summed(pg)
    dist.barrier(pg)
    return total


def test_it_spans_hosts(crowd):
    with Network(2) as hosts:
        ranks = [crowd.start(host.run, _from_afar, r, hosts[0].ip) for r, host in enumerate(hosts)]
        assert results(ranks) == [3, 3]


def test_a_missing_rank_is_named_at_the_timeout(port):
    outcome = caught(init, HOST, port, 0, 2, "gloo", timeout=0.3)
    assert type(outcome.error) is GroupTimeoutError and outcome.error.ranks == [1]
    assert outcome.seconds < 1.3


def test_a_port_that_is_taken_is_refused():
    with socket.create_server((HOST, 0)) as taken, pytest.raises(RendezvousError):
        init(HOST, taken.getsockname()[1], 0, 2, "gloo", timeout=5)


def _one_dies(rank, port):
    group = StatelessProcessGroup.create(HOST, port, rank, 2, timeout=DEADLINE)
    if rank:
        tell(time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)
    return caught(to_process_group, group, "gloo")


def test_a_death_is_named_at_once(crowd, port):
    survivor, victim = crowd.ranks(_one_dies, 2, port)
    died, outcome = victim.hear(), survivor.result()
    assert type(outcome.error) is PeerLostError and outcome.ended - died < 1


@pytest.mark.ranks(2)
def test_ranks_must_ask_for_one_backend(group):
    with pytest.raises(MismatchError, match=r"gloo.*nccl|nccl.*gloo"):
        to_process_group(group, ("gloo", "nccl")[group.rank])


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine with no GPU")
@pytest.mark.ranks(2)
def test_refusals_leave_the_group_usable(group):
    with pytest.raises(NcclError, match="ranks 0 and 1"):
        to_process_group(group, "nccl")
    with pytest.raises(ValueError, match="'gloo' or 'nccl'"):
        to_process_group(group, "mpi")
    with pytest.raises(TypeError, match="StatelessProcessGroup"):
        to_process_group(None, "gloo")
    assert summed(to_process_group(group, "gloo")) == 3
    group.barrier()
