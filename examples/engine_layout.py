"""An inference engine's tensor-, pipeline- and data-parallel groups: 8 ranks on one port.

Each of 2 replicas runs a 2-stage pipeline, and each stage's layer is sharded over 2 ranks.
"""

import multiprocessing
import socket

import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup

REPLICAS, STAGES, SHARDS = 2, 2, 2
WORLD_SIZE = REPLICAS * STAGES * SHARDS


def layer(stage: int) -> torch.Tensor:
    return torch.arange(16.0).reshape(4, 4) + stage


def worker(rank: int, port: int, listener: socket.socket | None) -> None:
    world = StatelessProcessGroup.create(
        "127.0.0.1", port, rank, WORLD_SIZE, listen_socket=listener
    )
    replica, stage, shard = rank // (STAGES * SHARDS), rank // SHARDS % STAGES, rank % SHARDS

    # The ranks that agree on the other two coordinates form a group.
    tp = world.split(f"{replica} {stage}")
    pp = world.split(f"{replica} {shard}")
    dp = world.split(f"{stage} {shard}")
    tp_comm = PyNcclCommunicator(tp, "cpu")

    x = torch.full((4,), replica + 1.0) if stage == 0 else pp.recv_obj(stage - 1)
    x = tp_comm.all_reduce(x.chunk(SHARDS)[shard] @ layer(stage).chunk(SHARDS)[shard])
    outputs = None
    if stage < STAGES - 1:
        pp.send_obj(x, stage + 1)
    else:
        outputs = dp.all_gather_obj(x.tolist())

    line = f"rank {rank}: tp {tp.parent_ranks}, pp {pp.parent_ranks}, dp {dp.parent_ranks}"
    if lines := world.gather_obj(line + (f", outputs {outputs}" if outputs else ""), dst=0):
        print(*lines, sep="\n")


def main() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        workers = [
            multiprocessing.Process(target=worker, args=(rank, port, None if rank else listener))
            for rank in range(WORLD_SIZE)
        ]
        for process in workers:
            process.start()
    for process in workers:
        process.join()
    return any(process.exitcode for process in workers)


if __name__ == "__main__":
    raise SystemExit(main())
