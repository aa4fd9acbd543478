"""What code written for vLLM's group does with it."""

import pytest
import torch
from torch.distributed import FileStore, PrefixStore, ReduceOp

from stateless_pg import MismatchError, PyNcclCommunicator, StatelessProcessGroup
from tests.support import HOST
from tests.support.conformance import COMPLEX, FLOATS, INTEGERS, OPS, extremes, has_meaning
from tests.support.groups import fails


@pytest.mark.ranks(2)
def test_the_constructor_takes_vllms_extras_and_trls_teardown_is_harmless(group, tmp_path):
    store = PrefixStore("mine", FileStore(str(tmp_path / "store")))
    made = StatelessProcessGroup(
        rank=group.rank,
        world_size=2,
        store=store,
        socket=None,
        data_expiration_seconds=1,
        bind_host=HOST,
    )
    assert made.store is store
    made.store = made.socket = None
    assert made.all_gather_obj(made.rank) == [0, 1]
    with pytest.raises(ValueError, match="cannot be replaced"):
        made.store = store


@pytest.mark.ranks(3)
def test_tensors_go_through_the_store(group):
    own = torch.tensor([group.rank + 1, -group.rank])
    assert group.broadcast(own.clone(), src=2).tolist() == [3, -2]
    expected = {"sum": [6, -3], "prod": [6, 0], "max": [3, 0], "min": [1, -2], "avg": [2, -1]}
    assert {op: group.all_reduce(own, op).tolist() for op in expected} == expected
    assert group.all_reduce(own / 2, op=ReduceOp.AVG).tolist() == [1, -0.5]
    assert own.tolist() == [group.rank + 1, -group.rank]

    group.send(own, (group.rank + 1) % 3)
    room, left = torch.zeros(2, 2, dtype=torch.int64), (group.rank - 1) % 3
    assert group.recv(room[:, 0], left).tolist() == [left + 1, -left]
    assert room.tolist() == [[left + 1, 0], [-left, 0]]

    with pytest.raises(TypeError, match="max has no meaning"):
        group.all_reduce(own.to(torch.complex64), "max")
    with pytest.raises(TypeError, match=r"torch\.Tensor"):
        group.send([1], 0)
    group.barrier()


@pytest.mark.ranks(1, 3)
@pytest.mark.filterwarnings("ignore:ComplexHalf support")
def test_the_group_reduces_to_the_same_bits_as_a_communicator(group):
    comm, generator = PyNcclCommunicator(group, "cpu"), torch.Generator().manual_seed(group.rank)
    for dtype in [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]:
        if dtype in INTEGERS:
            given = torch.tensor(extremes(group.rank, dtype), dtype=dtype)
        else:
            wide = torch.complex128 if dtype.is_complex else torch.float64
            given = torch.randn(30, dtype=wide, generator=generator)
            given = given > 0 if dtype is torch.bool else given.to(dtype)
        for op in OPS:
            if not has_meaning(dtype, op):
                for each in (group, comm):
                    assert "has no meaning" in str(fails(TypeError, each.all_reduce, given, op=op))
                continue
            result, expected = group.all_reduce(given, op), comm.all_reduce(given.clone(), op=op)
            assert result.dtype is dtype and result.data_ptr() != given.data_ptr()
            assert torch.equal(result.view(torch.uint8), expected.view(torch.uint8)), (dtype, op)
    assert group.all_reduce(torch.tensor(40_000.0).half(), "avg").item() == 40_000


@pytest.mark.ranks(2)
def test_a_broadcast_also_fills_a_tensor_that_is_alike(group):
    sent = torch.arange(4.0)
    alike = [torch.zeros(4), torch.zeros(4, 2)[:, 1], torch.nn.Parameter(torch.zeros(4))]
    unlike = [torch.zeros(3), torch.zeros(4).double(), torch.zeros(1).expand(4)]
    for tensor in (*alike, *unlike):
        assert torch.equal(group.broadcast(tensor if group.rank else sent, 0), sent)
    assert not any(tensor.any() for tensor in unlike)
    assert all(torch.equal(tensor, sent * group.rank) for tensor in alike)


@pytest.mark.ranks(2)
def test_a_tensor_whose_storage_was_shrunk_is_refused(group):
    tensor, other = torch.ones(1 << 20), 1 - group.rank
    tensor.untyped_storage().resize_(8)
    for call, *rest in ((group.all_reduce,), (group.broadcast, 0), (group.send, other)):
        assert "shrunk" in str(fails(ValueError, call, tensor, *rest))
    assert "shrunk" in str(fails(ValueError, group.recv, tensor, other))
    group.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_calls_work_where_the_default_device_is_not_the_cpu(group, backend):
    own, other = torch.tensor([group.rank + 1]), 1 - group.rank
    torch.set_default_device("meta")
    assert [group.all_reduce(own, op).item() for op in ("sum", "avg")] == [3, 1]
    assert group.broadcast(own.clone(), 1).item() == 2
    group.send(own, other)
    assert group.recv(own.clone(), other).item() == other + 1
    comm = PyNcclCommunicator(group, "cpu", backend=backend)
    assert [comm.outplace_all_reduce(own, op=op).item() for op in ("sum", "avg")] == [3, 1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["all_reduce", "recv"])
def test_tensors_that_differ_are_a_mismatch(group, call):
    tensor = torch.ones(1 + group.rank)
    with pytest.raises(MismatchError, match=r"float32\[1\]") as failure:
        if call == "all_reduce":
            group.all_reduce(tensor)
        else:
            group.recv(tensor, 0) if group.rank else group.send(tensor, 1)
            group.barrier()
    assert "float32[2]" in str(failure.value)
