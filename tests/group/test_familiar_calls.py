"""What code written for vLLM's group does with it."""

import pytest
import torch
from torch.distributed import FileStore, PrefixStore, ReduceOp

from stateless_pg import MismatchError, StatelessProcessGroup
from tests.support import HOST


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
    assert group.broadcast(own, src=2).tolist() == [3, -2]
    expected = {"sum": [6, -3], "prod": [6, 0], "max": [3, 0], "min": [1, -2], "avg": [2, -1]}
    assert {op: group.all_reduce(own, op).tolist() for op in expected} == expected
    assert group.all_reduce(own / 2, op=ReduceOp.AVG).tolist() == [1, -0.5]
    assert own.tolist() == [group.rank + 1, -group.rank]

    group.send(own, (group.rank + 1) % 3)
    room, left = torch.zeros(2, 2, dtype=torch.int64), (group.rank - 1) % 3
    assert group.recv(room[:, 0], left).tolist() == [left + 1, -left]
    assert room.tolist() == [[left + 1, 0], [-left, 0]]

    with pytest.raises(TypeError, match="cannot take the max"):
        group.all_reduce(own.to(torch.complex64), "max")
    with pytest.raises(TypeError, match=r"torch\.Tensor"):
        group.send([1], 0)
    group.barrier()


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
