"""A trainer and a fleet of replicas that changes while it runs.

The fleet starts with two replicas, loses one, gains two, and outlives a restart of its server.
Every process runs the same loop: admit whoever is waiting, push the weights, and shrink on a loss.
"""

import itertools
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import torch
from torch.nn.utils import parameters_to_vector

from stateless_pg import PeerLostError, PyNcclCommunicator, StatelessProcessGroup
from stateless_pg.testing import get_open_port
from stateless_pg.weights import recv_weights_into, send_weights


def new_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))


def run(group: StatelessProcessGroup, step: Callable[[PyNcclCommunicator], bool]) -> None:
    """Take steps until one returns False. A newcomer enters just after the others' `grow`."""
    comm, more = None, True
    while more:
        try:
            if comm is None or comm.group is not group:
                comm = PyNcclCommunicator(group, "cpu")
            if more := step(comm):
                group = group.grow()
        except PeerLostError as error:
            group = group.shrink()
            if group.rank == 0:
                print(f"lost rank {error.ranks[0]}", flush=True)


def replica(address: str) -> None:
    model = new_model()

    def step(comm: PyNcclCommunicator) -> bool:
        recv_weights_into(comm, model)
        comm.group.gather_obj(parameters_to_vector(model.parameters()).detach(), dst=0)
        return comm.group.broadcast_obj(None, src=0)

    run(StatelessProcessGroup.join(address, "fleet"), step)  # with no world size: wait for grow()


def trainer(cluster: "Cluster") -> None:
    model, versions, sizes = new_model(), itertools.count(1), [0]
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(comm: PyNcclCommunicator) -> bool:
        prompts = torch.randn(32, 8)
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(prompts), prompts.sum(1, keepdim=True)).backward()
        optimiser.step()
        send_weights(comm, model, version=next(versions))
        own, *theirs = comm.group.gather_obj(parameters_to_vector(model.parameters()).detach(), 0)
        if not all(torch.equal(own, each) for each in theirs):
            raise SystemExit("a replica's weights differ from the trainer's")
        cluster.replicas_in_step = len(theirs)
        more = not cluster.is_done
        if len(theirs) != sizes[-1] or not more:
            sizes.append(len(theirs))
            print(f"replicas with the trainer's weights: {len(theirs)}", flush=True)
        time.sleep(0.02)  # in place of real rollouts
        return comm.group.broadcast_obj(more, src=0)

    run(StatelessProcessGroup.join(cluster.address, "fleet", world_size=1).grow(2), step)


class Cluster:
    """Plays the scheduler, which starts and kills processes and tells the job nothing."""

    def __init__(self) -> None:
        self.port = get_open_port()
        self.address = f"127.0.0.1:{self.port}"
        self.replicas_in_step, self.is_done = 0, False
        self.servers: list[subprocess.Popen] = []
        self.replicas: list[subprocess.Popen] = []

    def start_server(self) -> None:
        serve = ["-m", "stateless_pg", "serve", "--port", str(self.port), "--resume-within", "60"]
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.servers.append(subprocess.Popen([sys.executable, *serve], **quiet))
        self.servers[-1].stdout.readline()  # "listening on ..."

    def add_replicas(self, count: int, total: int) -> None:
        command = [sys.executable, __file__, self.address]
        self.replicas += [subprocess.Popen(command) for _ in range(count)]
        self.await_step_with(total)

    def await_step_with(self, replicas: int) -> None:
        while self.replicas_in_step != replicas:
            time.sleep(0.01)

    def play(self) -> None:
        self.add_replicas(2, total=2)
        self.replicas.pop().kill()
        self.await_step_with(1)
        self.add_replicas(2, total=3)
        print("killing the server, and starting another", flush=True)
        self.servers[-1].kill()
        self.start_server()
        self.is_done = True


def main() -> int:
    cluster = Cluster()
    try:
        cluster.start_server()
        threading.Thread(target=cluster.play, daemon=True).start()
        trainer(cluster)
        return max(abs(process.wait(60)) for process in cluster.replicas)
    finally:
        for process in cluster.replicas + cluster.servers:
            process.kill()


if __name__ == "__main__":
    raise SystemExit(replica(sys.argv[1]) if sys.argv[1:] else main())
