"""Run four ranks in two overlapping groups, and show what each ends with."""

from __future__ import annotations

import argparse

import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg._comm import cuda
from stateless_pg.testing import get_open_port, run_ranks

_RANKS = 4
_EXPECTED = [18, 18, 18, 6]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), help="by default cuda, if there are 4 GPUs"
    )


def run(options: argparse.Namespace) -> int:
    gpus = cuda.visible_gpus()
    device = options.device or ("cuda" if gpus >= _RANKS else "cpu")
    if device == "cuda" and gpus < _RANKS:
        raise ValueError(f"--device cuda needs {_RANKS} GPUs, and this process sees {gpus}")
    print(f"Group A has ranks 0 to 3, and group B ranks 0 to 2, on {device}.")
    print("Each rank all-reduces the tensor [rank] in A, and then in B.\n", flush=True)
    ports = get_open_port(), get_open_port()
    method = "spawn" if device == "cuda" else None
    results = run_ranks(_job, _RANKS, ports, device, start_method=method, timeout=300)
    for line, _ in results:
        print(line)
    right = [total for _, total in results] == _EXPECTED
    print("\nAll as expected." if right else f"\nWrong: the totals should be {_EXPECTED}.")
    return 0 if right else 1


def _job(launch: StatelessProcessGroup, ports: tuple[int, int], kind: str) -> tuple[str, int]:
    rank = launch.rank
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    groups = [StatelessProcessGroup.create("127.0.0.1", ports[0], rank, 4)]
    if rank < 3:
        groups.append(StatelessProcessGroup.create("127.0.0.1", ports[1], rank, 3))

    heard = groups[0].broadcast_obj("hello" if rank == 2 else None, src=2)
    sent = groups[0].broadcast_obj(torch.arange(3) if rank == 2 else None, src=2)
    members = [group.all_gather_obj(rank) for group in groups]
    for group in groups:
        group.barrier()

    tensor = torch.tensor([rank], device=device)
    for comm in [PyNcclCommunicator(group, device) for group in groups]:
        comm.all_reduce(tensor)
        comm.synchronize()
    total = int(tensor.item())
    gathered = " and ".join(map(str, members))
    return f"rank {rank}: {total:2}   (got {heard!r} and {sent} from rank 2; saw {gathered})", total
