import pytest

from stateless_pg import PyNcclCommunicator
from tests.support import conformance, conformance_async
from tests.support.cuda_stand_in import connect

CHECKS = conformance.CHECKS + conformance_async.CHECKS

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support")


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_the_cpu(group, backend, check):
    with PyNcclCommunicator(group, "cpu", backend=backend) as comm:
        assert comm.backend == backend
        check(comm)


@pytest.mark.long
@pytest.mark.ranks(5)
@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_more_ranks(group, backend, check):
    test_on_the_cpu(group, backend, check)


@pytest.mark.ranks(3)
def test_the_nccl_backend_finds_no_fault_with_any_of_it(group):
    comm, _ = connect(group, noted=False)
    for check in CHECKS:
        if not check.__name__.startswith(("split_", "a_registered_window")):  # they need a GPU
            check(comm)
    comm.destroy()
