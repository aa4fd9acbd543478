import contextlib

import pytest

from tests.integrations.ray.harness import Driver


@pytest.fixture(scope="package")
def cluster():
    with contextlib.closing(Driver()) as driver:
        yield driver
