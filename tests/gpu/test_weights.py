import logging.handlers
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from stateless_pg import AbortedError, PeerLostError, PyNcclCommunicator
from stateless_pg._weights.progress import Progress
from stateless_pg.integrations.torch_distributed import BackendOptions
from stateless_pg.testing import run_ranks
from stateless_pg.weights import Slice, recv_weights, recv_weights_into, send_weights
from tests.gpu.support import SECONDS, on_gpus
from tests.support import caught, eventually
from tests.support.weights import assert_same, layers, lazily, zoo

BUSY_CYCLES = 40_000_000


def _exactness(group, device):
    with PyNcclCommunicator(group, device) as comm:
        for form in (dict, lazily):
            for bucket_bytes in (None, 20000):
                for there, here in ((device, device), ("cpu", device), (device, "cpu")):
                    if comm.rank == 1:
                        send_weights(comm, form(zoo(1, there)), bucket_bytes=bucket_bytes)
                        continue
                    if comm.rank == 0:
                        got = dict(recv_weights(comm, 1))
                        assert {tensor.device for tensor in got.values()} == {device}
                    else:
                        recv_weights_into(comm, got := zoo(2, here), 1)
                    assert_same(got, zoo(1))


def test_every_kind_of_tensor_arrives_exactly_from_and_to_either_device():
    on_gpus(_exactness, 3)


def _ordering(group, device, side_stream):
    sizes = [1000, 1 << 21, 3000, 200_000, 200_000, 1 << 21, 5] * 2

    def gathered():
        scratch = torch.zeros(max(sizes), device=device)
        for index, size in enumerate(sizes):
            torch.cuda._sleep(BUSY_CYCLES)
            yield str(index), scratch[:size].fill_(index + 1)
            scratch.zero_()

    with PyNcclCommunicator(group, device) as comm:
        with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
            if comm.rank == 0:
                return send_weights(comm, gathered(), bucket_bytes=1 << 20).tensors
            target = {str(i): torch.empty(size, device=device) for i, size in enumerate(sizes)}
            torch.cuda._sleep(10 * BUSY_CYCLES)
            for tensor in target.values():
                tensor.zero_()  # still to run when the transfer begins
            recv_weights_into(comm, target)
        return [tensor.unique().tolist() for tensor in target.values()]  # from another stream


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_transfer_follows_the_work_on_the_callers_stream_and_is_done_on_return(side_stream):
    assert on_gpus(_ordering, 2, side_stream) == [14, [[index + 1] for index in range(14)]]


def _memory(group, device):
    own = {"odd": torch.ones(8192, 8192, device=device).T, "offloaded": torch.ones(1 << 26)}
    own |= {str(index): torch.ones(1 << 16, device=device) for index in range(1024)}
    with PyNcclCommunicator(group, device) as comm:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        if comm.rank == 0:
            send_weights(comm, own, bucket_bytes=8 << 20)
        else:
            recv_weights_into(comm, own)
        return torch.cuda.max_memory_allocated() - before


def test_extra_memory_is_about_two_buckets():
    assert max(on_gpus(_memory, 2)) < 20 << 20


def _idle(group, device):
    with PyNcclCommunicator(group, device) as comm:
        comm.all_reduce(torch.ones(1, device=device))
        comm.synchronize()
        comm._backend.seconds = 10.0
        if comm.rank == 0:
            time.sleep(12)
            return send_weights(comm, layers(device=device), version=3).version
        return recv_weights_into(comm, layers(device=device)).version


def test_a_receiver_outwaits_the_watchdog():
    assert on_gpus(_idle, 2) == [3, 3]


def _failure(group, device):
    def load():
        with recv_weights(comm) as weights:
            raise KeyError(next(weights)[0])

    comm = PyNcclCommunicator(group.subgroup([0, 1]), device)
    if comm.rank == 0:
        error = caught(send_weights, comm, layers(device=device), bucket_bytes=512).error
    else:
        error = caught(load).error
    group.barrier()
    comm.destroy()
    return error


def test_a_receivers_exception_reaches_the_sender():
    told, own = on_gpus(_failure, 2)
    assert type(own) is KeyError and type(told) is AbortedError
    assert told.rank == 1 and "failed at 'w0': KeyError" in told.reason


def _network(device):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(301, 1001), torch.nn.Linear(1001, 1)).to(device)


def _halves(whole, half, dtype):
    """Empty slices, cut along the last dimension, and the values that they should get."""
    target, wanted = {}, {}
    for name, tensor in whole.items():
        first, second = tensor.tensor_split(2, dim=-1)
        wanted[name] = (second if half else first).to(dtype)
        offsets = [0] * (tensor.dim() - 1) + [half * first.shape[-1]]
        target[name] = Slice(torch.zeros_like(wanted[name]), tensor.shape, offsets)
    return target, wanted


def _resharding(group, device, dtype, bucket_bytes):
    model, pair = _network(device), group.split(group.rank // 2)
    with PyNcclCommunicator(group, device) as comm:
        if group.rank < 2:
            place = {"store": pair.store, "rank": pair.rank, "world_size": 2}
            dist.init_process_group("stateless", **place, pg_options=BackendOptions(group=pair))
            fully_shard(model, mesh=init_device_mesh("cuda", (2,)))
            return send_weights(comm, model, bucket_bytes=bucket_bytes).bytes
        target, wanted = _halves(model.state_dict(), pair.rank, dtype)
        summary = recv_weights_into(comm, target, cast=True)
        assert_same({name: part.tensor for name, part in target.items()}, wanted)
        assert summary.bytes == sum(tensor.nbytes for tensor in wanted.values())
        return summary.bytes


@pytest.mark.parametrize(
    ("dtype", "bucket_bytes"), [(torch.float32, None), (torch.bfloat16, 20000)]
)
def test_fsdp_rows_fill_a_replicas_columns_and_each_byte_goes_once(dtype, bucket_bytes):
    moved = on_gpus(_resharding, 4, dtype, bucket_bytes)
    assert sum(moved[:2]) == sum(moved[2:])


def _sharded_ordering(group, device):
    own = torch.zeros(1024, 4096, device=device)
    with PyNcclCommunicator(group, device) as comm, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(BUSY_CYCLES * (10 if comm.rank == 2 else 5))
        own.fill_(comm.rank + 1)  # still to run when the transfer begins
        if comm.rank < 2:
            send_weights(comm, {"w": Slice(own, (1024, 8192), (0, 4096 * comm.rank))})
        else:
            recv_weights_into(comm, {"w": Slice(own, (1024, 8192), (0, 2048))})
    return [half.unique().tolist() for half in own.chunk(2, dim=1)]


def test_a_sharded_push_follows_the_work_on_the_callers_stream():
    assert on_gpus(_sharded_ordering, 3)[2] == [[1], [2]]


def _sharded_memory(group, device):
    if group.rank < 2:
        own = Slice(torch.ones(4096, 8192, device=device), (8192, 8192), (4096 * group.rank, 0))
    else:
        offsets = 0, 4096 * (group.rank - 2)
        own = Slice(torch.zeros(8192, 4096, device=device), (8192, 8192), offsets)
    with PyNcclCommunicator(group, device) as comm:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        if comm.rank < 2:
            send_weights(comm, {"w": own}, bucket_bytes=8 << 20)
        else:
            recv_weights_into(comm, {"w": own})
        return torch.cuda.max_memory_allocated() - before


def test_resharding_takes_about_two_buckets_of_extra_memory():
    assert max(on_gpus(_sharded_memory, 4)) < 20 << 20


allocators = pytest.mark.parametrize("expandable", [False, True], ids=["plain", "expandable"])


def on_one_gpu(function, ranks, *args, expandable=False, may_die=()):
    """`function(group, *args)` on each rank. A fall back to the host warns, and so fails."""
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    how = {"start_method": "spawn", "timeout": SECONDS, "env": env, "may_die": may_die}
    return run_ranks(_without_warnings, ranks, function, *args, **how)


def _without_warnings(group, function, *args):
    logging.getLogger("stateless_pg").addHandler(log := logging.handlers.BufferingHandler(1000))
    result = function(group, *args)
    assert [record.getMessage() for record in log.buffer if "IPC" in record.getMessage()] == []
    return result


def _ipc_exactness(group):
    with PyNcclCommunicator(group, "cpu", backend="shm") as comm:
        for seed, bucket_bytes in enumerate((None, 20000)):
            if comm.rank == 0:
                send_weights(comm, zoo(seed, "cuda"), bucket_bytes=bucket_bytes)
            else:
                recv_weights_into(comm, got := zoo(9, "cuda"))
                assert_same(got, zoo(seed))


@allocators
def test_every_kind_of_tensor_arrives_exactly_by_ipc(expandable):
    on_one_gpu(_ipc_exactness, 3, expandable=expandable)


def _ipc_resharding(group):
    whole = _network("cuda").state_dict()
    with PyNcclCommunicator(group, "cpu", backend="shm") as comm:
        if comm.rank < 2:
            own = {}
            for name, tensor in whole.items():
                halves, rest = tensor.tensor_split(2), [0] * (tensor.dim() - 1)
                offsets = [comm.rank * len(halves[0]), *rest]
                own[name] = Slice(halves[comm.rank], tensor.shape, offsets)
            send_weights(comm, own, bucket_bytes=1 << 16)
        else:
            target, wanted = _halves(whole, comm.rank - 2, torch.bfloat16)
            recv_weights_into(comm, target, cast=True)
            assert_same({name: part.tensor for name, part in target.items()}, wanted)


def test_shards_are_cut_again_and_cast_by_ipc():
    on_one_gpu(_ipc_resharding, 4)


def _free_bytes():
    """Of the whole GPU, so nothing else may be running on it."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def _many_pushes(group):
    own, free = torch.zeros(1 << 26, device="cuda"), []
    with PyNcclCommunicator(group, "cpu", backend="shm") as comm:
        for step in range(50):
            if comm.rank == 0:
                send_weights(comm, {"w": own.fill_(step)})
            else:
                recv_weights_into(comm, {"w": own})
            assert own.min() == own.max() == step
            comm.barrier()
            free.append(_free_bytes())
            comm.barrier()
    return free[1] - min(free[1:])


@allocators
def test_free_memory_is_level_over_many_pushes_by_ipc(expandable):
    assert max(on_one_gpu(_many_pushes, 2, expandable=expandable)) < 16 << 20


def _killed(group, victim):
    def push():
        if comm.rank == 0:
            return send_weights(comm, own, bucket_bytes=256 << 20)
        return recv_weights_into(comm, own)

    if group.rank != victim:
        own = {"w": torch.ones(1 << 28, device="cuda")}
        before = _free_bytes()
    group.barrier()  # until here, the victim has nothing on the GPU
    if group.rank == victim:
        own = {"w": torch.ones(1 << 28, device="cuda")}
    with PyNcclCommunicator(group, "cpu", backend="shm") as comm:
        push()
        if group.rank == victim:
            Progress.moved = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # after one bucket
        assert type(caught(push).error) is PeerLostError
    eventually(lambda: before - _free_bytes() < 64 << 20)
    return own["w"].unique().tolist()


@allocators
@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_a_death_in_mid_push_by_ipc_leaks_nothing(victim, expandable):
    results = on_one_gpu(_killed, 2, victim, expandable=expandable, may_die=[victim])
    assert (results[victim], results[1 - victim]) == (None, [1])
