"""What CUDA IPC does for ranks on one GPU, with shared files standing in for the GPU's memory."""

import ctypes
import logging
import mmap
import os
import signal

import pytest
import torch

from stateless_pg import PeerLostError, PyNcclCommunicator
from stateless_pg._comm import cuda
from stateless_pg._weights.sharded import lending, mover, sending
from stateless_pg.testing import run_ranks
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.support import cuda_stand_in, holdings
from tests.support.groups import fails
from tests.support.layouts import Job
from tests.support.weights import assert_same, connect, lazily, zoo


class FileLender:
    def __init__(self, place, refuses=None, synchronize=lambda: None):
        self._place, self._refuses, self._files, self._maps = place, refuses, [], []
        self.synchronize = synchronize

    def place(self):
        return self._place

    def lend(self, nbytes):
        self._allow("lend")
        self._files.append(os.memfd_create("lent"))
        os.ftruncate(self._files[-1], nbytes)
        return self._map(nbytes), f"/proc/{os.getpid()}/fd/{self._files[-1]}".encode()

    def borrow(self, handle, nbytes):
        self._allow("borrow")
        self._files.append(os.open(handle, os.O_RDWR))
        return self._map(nbytes)

    def release(self):
        while self._maps:
            self._maps.pop().close()
        while self._files:
            os.close(self._files.pop())

    def _allow(self, what):
        if what == self._refuses:
            raise RuntimeError(f"it may not {what}")

    def _map(self, nbytes):
        """As with a GPU's memory, a tensor does not keep it from being released."""
        self._maps.append(mmap.mmap(self._files[-1], nbytes))
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._maps[-1]))
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)


def put_on(place, **options):
    lending.lender_for = lambda tensors: FileLender(place, **options)


def count_sends(comm):
    """The bytes that go through the communicator to each peer."""
    sent, send = [0] * comm.world_size, comm.send

    def counting(tensor, dst):
        sent[dst] += tensor.nbytes
        return send(tensor, dst)

    comm.send = counting
    return sent


@pytest.mark.ranks(3)
def test_weights_go_by_the_lent_buffer_only_to_the_receiver_on_the_same_gpu(group):
    comm = connect(group, "shm")
    put_on("one" if comm.rank < 2 else "another")
    sent, before, total = count_sends(comm), holdings(), 0
    for form, bucket_bytes in ((dict, None), (dict, 50_000), (lazily, 50_000)):
        if comm.rank == 0:
            total += send_weights(comm, form(zoo(1)), bucket_bytes=bucket_bytes).bytes // 2
        else:
            recv_weights_into(comm, got := zoo(2))
            assert_same(got, zoo(1))
    assert comm.rank or sent[1] < 200 < total <= sent[2]
    assert holdings() == before


@pytest.mark.ranks(2)
def test_a_stream_of_whole_tensors_borrows_too(group):
    comm = connect(group, "shm")
    put_on("one")
    sent = count_sends(comm)
    broadcast, comm.broadcast = (
        comm.broadcast,
        lambda t, src: sent.append(t.nbytes) or broadcast(t, src),
    )
    for form in (dict, lazily):
        if comm.rank == 0:
            assert send_weights(comm, form(zoo(1)), bucket_bytes=50_000).bytes > 50_000
        else:
            assert_same(dict(recv_weights(comm, device="cpu")), zoo(1))
    assert sum(sent) < 200


@pytest.mark.ranks(4)
def test_shards_are_lent_too_and_a_replica_on_the_same_gpu_is_preferred(group):
    comm = connect(group, "shm")
    put_on(str(comm.rank % 2))
    sent = count_sends(comm)
    (send_weights if comm.rank < 2 else recv_weights_into)(comm, got := zoo(comm.rank // 2))
    assert_same(got, zoo(0))
    assert sum(sent) < 10
    for seed in range(5):
        job = Job(seed, 2, 2, cast=True)
        if comm.rank < 2:
            send_weights(comm, job.sources[comm.rank], bucket_bytes=100_000)
        else:
            summary = recv_weights_into(comm, job.targets[comm.rank - 2], cast=True)
            assert summary.bytes == job.check(comm.rank - 2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("refused", ["lend", "borrow"])
def test_where_it_is_not_allowed_weights_go_by_the_host_and_that_is_said_once(group, refused):
    comm, said, handler = connect(group, "shm"), [], logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("stateless_pg").addHandler(handler)
    put_on("one", refuses=refused)
    for _ in range(2):
        (recv_weights_into if comm.rank else send_weights)(comm, got := zoo(comm.rank))
        assert_same(got, zoo(0))
    assert [f"it may not {refused}" in line for line in said] == [True] * (
        comm.rank == (refused == "borrow")
    )


@pytest.mark.parametrize("victim", [1, 2])
def test_nothing_stays_lent_or_borrowed_when_the_other_side_is_killed(victim):
    def job(group):
        def die():
            if group.rank == victim:
                os.kill(os.getpid(), signal.SIGKILL)

        comm = PyNcclCommunicator(group, "cpu")
        put_on("one" if group.rank else "another", synchronize=die)
        call = (
            (send_weights, comm, zoo()) if group.rank == 1 else (recv_weights_into, comm, zoo(), 1)
        )
        assert fails(PeerLostError, *call).ranks == [victim]
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return [link for link in links if "memfd:lent" in link]

    results = run_ranks(job, 3, may_die=[victim], start_method="fork")
    assert results == [None if rank == victim else [] for rank in range(3)]


@pytest.mark.ranks(2)
def test_what_a_lazy_source_made_on_other_streams_is_waited_for(group, monkeypatch):
    def on_other_streams():
        for number in range(1, 4):
            with gpu.using(cuda_stand_in.Stream(number, gpu)):
                yield f"w{number}", torch.ones(8)

    def noting(*given):
        waits.append({line for line in gpu.log if "waits" in line})
        take_turn(*given)

    comm, gpu, waits = connect(group, "shm"), cuda_stand_in.Gpu(), []
    gpu.stream, take_turn = cuda_stand_in.Stream(0, gpu), mover.Mover._take_turn
    put_on("one")
    if comm.rank:
        recv_weights_into(comm, {f"w{number}": torch.zeros(8) for number in range(1, 4)})
        return
    monkeypatch.setattr(sending, "_gpu_of", lambda tensor: gpu, raising=False)
    monkeypatch.setattr(mover.Mover, "_take_turn", noting)
    send_weights(comm, on_other_streams(), bucket_bytes=64)
    assert (waits[0], waits[-1]) == ({"2 waits for 1"}, {"2 waits for 1", "0 waits for 3"})


def test_a_copy_of_borrowed_memory_does_not_pass_for_it(monkeypatch):
    def open_handle(address, *_):
        ctypes.cast(address, ctypes.POINTER(ctypes.c_uint64))[0] = memory.data_ptr()

    memory = torch.zeros(8, dtype=torch.uint8)
    monkeypatch.setattr(cuda, "_driver", lambda: {"cuIpcOpenMemHandle_v2": open_handle})
    monkeypatch.setattr(cuda, "Gpu", lambda index: gpu)
    gpu = cuda_stand_in.Gpu()
    gpu.index, gpu.stream.synchronize = 0, lambda: None
    monkeypatch.setattr(torch, "as_tensor", lambda *_, device: memory)
    assert cuda.SharedMemory(0).borrow(bytes(64), 8) is memory
    monkeypatch.setattr(torch, "as_tensor", lambda *_, device: memory.clone())
    fails(RuntimeError, cuda.SharedMemory(0).borrow, bytes(64), 8)
