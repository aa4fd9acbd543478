"""Every kind of communicator, and weights of every kind of tensor."""

from datetime import timedelta

import torch

from stateless_pg import PyNcclCommunicator, get_unique_id
from stateless_pg.integrations.torch_distributed import to_process_group
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.support import cuda_stand_in as stand_in

#: The stand-in is the NCCL backend on the host library. The last two have no lifeline.
KINDS = ["shm", "gloo", "stand-in", "unique id", "torch group"]


def connect(group, kind, seconds=20.0):
    """On a subgroup, so that `group` outlives any failure."""
    own = group.subgroup(range(group.world_size))
    if kind == "stand-in":
        comm, gpu = stand_in.connect(own, seconds, noted=False)
        gpu.new_stream = lambda: stand_in.Stream(9, gpu)
        return comm
    if kind == "unique id":
        unique_id = own.broadcast_obj(bytes(get_unique_id("cpu")), 0)
        place = own.rank, own.world_size
        comm = PyNcclCommunicator.from_unique_id_bytes(unique_id, *place, "cpu")
    elif kind == "torch group":
        theirs = to_process_group(own, "gloo", timeout=timedelta(seconds=20))
        return PyNcclCommunicator(theirs, "cpu", backend="gloo", timeout=seconds)
    else:
        return PyNcclCommunicator(own, "cpu", backend=kind, timeout=seconds)
    comm._backend.seconds = seconds  # a short one must not cut the connecting short
    return comm


def noise(shape, dtype, seed=0):
    """Random bits, so NaNs of every kind too."""
    count = torch.Size(shape).numel() * dtype.itemsize
    generator = torch.Generator().manual_seed(seed)
    top = 2 if dtype is torch.bool else 256
    raw = torch.randint(top, (count + 16,), generator=generator, dtype=torch.uint8)
    return raw[:count].view(dtype).view(shape)


def zoo(seed=0, device="cpu"):
    def make(shape, dtype):
        return noise(shape, dtype, seed + len(shape) + dtype.itemsize).to(device)

    def numbers(count):
        return torch.arange(count, device=device) * (1 + 2j) + seed

    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int64]
    dtypes += [torch.uint16, torch.int8, torch.bool, torch.complex128]
    weights = {str(dtype): make((3, 7), dtype) for dtype in dtypes}
    return weights | {
        "embedding": (embedding := make((301, 129), torch.float32)),
        "scalar": make((), torch.float32),
        "empty": make((0, 5), torch.int32),
        "transposed": make((5, 9), torch.bfloat16).T,
        "permuted": make((13, 61, 101), torch.float16).permute(2, 0, 1),
        "strided": make((70001,), torch.float64)[3::3],
        "odd offset": make((1001,), torch.uint8)[1:],
        "conjugate": numbers(300).conj(),
        "negated": numbers(40).conj().imag,
        "parameter": torch.nn.Parameter(make((4, 4), torch.float32)),
        "naïve \udc80": make((1, 1), torch.int16),
        "head": embedding.detach(),
    }


def bits(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype)
    if tensor.is_conj() or tensor.is_neg() or tensor.is_complex():
        plain.copy_(tensor.detach())
    else:
        as_int = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
        plain.view(as_int).copy_(tensor.detach().view(as_int))
    return tensor.dtype, tensor.shape, plain.view(-1).view(torch.uint8).numpy().tobytes()


def assert_same(got, wanted):
    assert list(got) == list(wanted)
    assert [name for name in wanted if bits(got[name]) != bits(wanted[name])] == []


def layers(count=12, value=1.0, device="cpu"):
    return {f"w{index}": torch.full((64,), value + index, device=device) for index in range(count)}


def lazily(weights):
    yield from weights.items()


class Opaque:
    """An iterator that shows nothing of what it draws on."""

    def __init__(self, pairs):
        self._pairs = iter(pairs)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._pairs)


def push_works(comm, src=0):
    wanted, target = layers(value=7.0), layers(value=0.0)
    if comm.rank == src:
        return send_weights(comm, wanted).tensors == len(wanted)
    if comm.rank % 2:
        target = dict(recv_weights(comm, src))
    else:
        recv_weights_into(comm, target, src)
    assert_same(target, wanted)
    return True
