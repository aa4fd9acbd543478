import pytest

from stateless_pg import PyNcclCommunicator
from tests.comm.conformance import CHECKS

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support")


@pytest.mark.ranks(1, 2, 3, 5)
@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_on_the_cpu(group, backend, check):
    with PyNcclCommunicator(group, "cpu", backend=backend) as comm:
        assert comm.backend == backend
        check(comm)
