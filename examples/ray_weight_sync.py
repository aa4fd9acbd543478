"""A sharded trainer and two inference replicas, of two Ray actors each, that keep in step.

The trainer's two actors hold a row of the weight each, under FSDP2. A replica's hold a column each.
It runs on CPUs. For GPUs, set GPUS to 1: that takes six of them.
"""

import ray
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from stateless_pg.integrations.ray import ActorGroup, get_communicator
from stateless_pg.weights import Slice, recv_weights_into, send_weights

GPUS = 0
DEVICE = "cuda" if GPUS else "cpu"


class Trainer:
    def build(self) -> None:
        torch.distributed.init_process_group("nccl" if GPUS else "gloo")
        self.model = torch.nn.Linear(2, 2, bias=False, device=DEVICE)
        torch.nn.init.zeros_(self.model.weight)
        fully_shard(self.model, mesh=init_device_mesh(DEVICE, (2,)))
        self.optimiser = torch.optim.SGD(self.model.parameters(), lr=1)

    def train(self) -> None:
        """One step of gradient descent, half way to the weight that is wanted."""
        wanted = torch.tensor([[8.0, 16.0], [24.0, 32.0]], device=DEVICE)
        torch.nn.functional.mse_loss(self.model(torch.eye(2, device=DEVICE)), wanted.T).backward()
        self.optimiser.step()
        self.optimiser.zero_grad()

    def publish(self, step: int) -> None:
        send_weights(get_communicator("weights"), self.model, version=step)


class Engine:
    def __init__(self) -> None:
        self.column = torch.zeros(2, 1, device=DEVICE)

    def update(self) -> None:
        own = Slice(self.column, full_shape=(2, 2), offsets=(0, get_communicator("replica").rank))
        self.version = recv_weights_into(get_communicator("weights"), {"weight": own}).version

    def answer(self, prompt: list[float]) -> str:
        """Each of a replica's two actors computes its column's part of the product."""
        comm = get_communicator("replica")
        product = comm.all_reduce(self.column[:, 0] * prompt[comm.rank])
        comm.synchronize()
        return f"version {self.version} answers {product.tolist()}"


ray.init()
each = {"num_cpus": 0.2, "num_gpus": GPUS}
with (
    ActorGroup.create(Trainer, 2, **each) as trainer,
    ActorGroup.create(Engine, 4, **each) as engines,
):
    trainer.set_torch_env()
    trainer.call("build")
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
