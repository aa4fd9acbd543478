import pytest

from stateless_pg import PyNcclCommunicator, get_unique_id
from tests.gpu.support import on_gpus
from tests.support import conformance, conformance_async
from tests.support.huge import reduce_a_huge_tensor


def _every_check(group, device, how):
    if how == "by id":
        unique_id = group.broadcast_obj(None if group.rank else bytes(get_unique_id(device)), 0)
        comm = PyNcclCommunicator.from_unique_id_bytes(unique_id, group.rank, 2, device)
    else:
        comm = PyNcclCommunicator(group, device, check=how == "checked")
    with comm:
        for check in conformance.CHECKS + conformance_async.CHECKS:
            check(comm)
    return comm.backend


@pytest.mark.parametrize(
    ("ranks", "how"), [*((ranks, "plain") for ranks in (1, 2, 3, 5)), (2, "checked"), (2, "by id")]
)
def test_on_nccl(ranks, how):
    assert on_gpus(_every_check, ranks, how) == ["nccl"] * ranks


def test_a_tensor_may_have_more_than_2_to_the_31_elements():
    on_gpus(reduce_a_huge_tensor, 2)
