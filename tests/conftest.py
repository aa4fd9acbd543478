import gc
import os

import pytest
from hypothesis import settings

from stateless_pg._group.client import board
from stateless_pg.testing import get_open_port
from tests.support import Crowd
from tests.support.namespaces import name_loopback_privately
from tests.support.tiny_lm import save_tiny_lm

pytest_plugins = ["pytester"]

name_loopback_privately()

# Keep the real NCCL on loopback.
os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
os.environ.setdefault("NCCL_RAS_ENABLE", "0")

# Earlier tests' garbage may hold descriptors. A child that collected it would miscount its own.
os.register_at_fork(after_in_child=gc.freeze)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    text = (
        "use shared memory from a group's first collective, so that both paths run the same tests"
    )
    parser.addoption("--board-at-once", action="store_true", help=text)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """In a parallel run, the tests that share a Ray cluster go to one process."""
    if config.getoption("--board-at-once"):
        board.FIRST_CALL = 1
        items[:] = [item for item in items if not item.get_closest_marker("chooses_its_path")]
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if "ray" in item.path.relative_to(config.rootpath).parts:
                item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture
def crowd():
    with Crowd() as started:
        yield started


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    return save_tiny_lm(tmp_path_factory.mktemp("model"))


@pytest.fixture
def port():
    return get_open_port()
