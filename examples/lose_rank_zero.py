"""A job that loses rank 0 and carries on, because its server belongs to no rank.

On a cluster, run `stateless-pg serve` in place of the RendezvousServer here.
"""

import multiprocessing
import os
import signal

import torch

from stateless_pg import PeerLostError, PyNcclCommunicator, RendezvousServer, StatelessProcessGroup

WORLD_SIZE, STEPS = 4, 4


def worker(rank: int, address: str) -> None:
    group = StatelessProcessGroup.join(address, "trainer", WORLD_SIZE, rank)
    step = 0
    while step < STEPS:
        try:
            # A failure can leave some ranks a step ahead, so all resume from the earliest.
            step = min(group.all_gather_obj(step))
            comm = PyNcclCommunicator(group, "cpu")
            while step < STEPS:
                total = comm.all_reduce(torch.tensor([rank + 1]))
                if group.rank == 0:
                    print(
                        f"step {step}: {group.world_size} ranks sum to {total.item()}", flush=True
                    )
                group.barrier()
                step += 1
                if rank == 0 and step == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
        except PeerLostError as error:
            group = group.shrink()
            if group.rank == 0:
                print(f"lost {error.ranks}; going on with {group.parent_ranks}", flush=True)


def main() -> int:
    with RendezvousServer() as server:
        workers = [
            multiprocessing.Process(target=worker, args=(rank, server.address))
            for rank in range(WORLD_SIZE)
        ]
        for process in workers:
            process.start()
        for process in workers:
            process.join()
    return any(process.exitcode for process in workers[1:])


if __name__ == "__main__":
    raise SystemExit(main())
