"""Ranks get a GPU each where there are enough, and otherwise share."""

import os

import torch

from stateless_pg.testing import run_ranks

SECONDS = 240


def take_gpu(rank, ranks):
    gpus = torch.cuda.device_count()
    if gpus < ranks:
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL allows one rank for each GPU of a host
    torch.cuda.set_device(rank % gpus)
    return torch.device("cuda", rank % gpus)


def _with_gpu(group, function, *args):
    return function(group, take_gpu(group.rank, group.world_size), *args)


def on_gpus(function, ranks, *args, env=None):
    """`function(group, device, *args)` on each rank."""
    return run_ranks(
        _with_gpu, ranks, function, *args, start_method="spawn", timeout=SECONDS, env=env
    )
