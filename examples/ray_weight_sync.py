"""A trainer and two inference replicas, of two Ray actors each, that keep their weights in step.

It runs on CPUs. For GPUs, set GPUS to 1: that takes five of them.
"""

import ray
import torch

from stateless_pg.integrations.ray import ActorGroup, get_communicator
from stateless_pg.weights import recv_weights_into, send_weights

GPUS = 0
DEVICE = "cuda" if GPUS else "cpu"


class Trainer:
    def __init__(self) -> None:
        self.model = torch.nn.Linear(2, 1, bias=False, device=DEVICE)
        torch.nn.init.zeros_(self.model.weight)

    def train(self) -> None:
        """One step of gradient descent toward the weights (8, 16)."""
        inputs, targets = torch.eye(2, device=DEVICE), torch.tensor([[8.0], [16.0]], device=DEVICE)
        self.model.zero_grad()
        torch.nn.functional.mse_loss(self.model(inputs), targets).backward()
        with torch.no_grad():
            self.model.weight -= 0.5 * self.model.weight.grad

    def publish(self, step: int) -> None:
        send_weights(get_communicator("weights"), self.model, version=step)


class Engine:
    def __init__(self) -> None:
        self.model = torch.nn.Linear(2, 1, bias=False, device=DEVICE)

    def update(self) -> None:
        self.version = recv_weights_into(get_communicator("weights"), self.model).version

    @torch.no_grad()
    def answer(self, prompt: list[float]) -> str:
        """Each of a replica's two actors computes half of the product."""
        comm = get_communicator("replica")
        half = self.model.weight[0, comm.rank] * prompt[comm.rank]
        comm.all_reduce(half)
        comm.synchronize()
        return f"version {self.version} answers {half.item():g}"


ray.init()
each = {"num_cpus": 0.2, "num_gpus": GPUS}
with (
    ActorGroup.create(Trainer, 1, **each) as trainer,
    ActorGroup.create(Engine, 4, **each) as engines,
):
    engines = engines.ordered()
    replicas = [engines[:2], engines[2:]]
    for replica in replicas:
        replica.connect("replica")
    print("first ranks:", trainer.connect("weights", *replicas))
    for step in range(2):
        trainer.call("train")
        publishing = trainer.submit("publish", step)
        engines.call("update")
        publishing.result()
        for number, replica in enumerate(replicas):
            print(f"replica {number}:", replica.call("answer", [1.0, number + 1.0])[0])
