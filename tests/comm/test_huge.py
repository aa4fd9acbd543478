import pytest

from tests.support.huge import reduce_a_huge_tensor

pytestmark = pytest.mark.long


@pytest.mark.ranks(2, timeout=110)
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_a_tensor_may_have_more_than_2_to_the_31_elements(group, backend):
    reduce_a_huge_tensor(group, "cpu", backend)
