from datetime import timedelta

import pytest
import torch.distributed as dist

from stateless_pg.integrations.torch_distributed import BackendOptions
from tests.support import DEADLINE, HOST

on_each_backend = pytest.mark.parametrize("backend", ["shm", "gloo"])


def start(group, backend=None, seconds=DEADLINE):
    """Make torch's default group over a test's, and return the rank and the size."""
    dist.init_process_group(
        "stateless",
        store=dist.HashStore(),
        rank=group.rank,
        world_size=group.world_size,
        timeout=timedelta(seconds=seconds),
        pg_options=BackendOptions(group=group, cpu_backend=backend),
    )
    return group.rank, group.world_size


def start_at(port, rank, size, backend=None):
    """As a program does, so that rank 0 holds torch's store and our server."""
    dist.init_process_group(
        "stateless",
        init_method=f"tcp://{HOST}:{port}",
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=DEADLINE),
        pg_options=BackendOptions(cpu_backend=backend),
    )
