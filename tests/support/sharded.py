"""Two trainer ranks with a real FSDP2 model, and two receivers of which one dies half way."""

import functools
import os
import signal
import tempfile
from datetime import timedelta

import torch
import torch.distributed.checkpoint.state_dict  # once, before the ranks fork
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from stateless_pg import PeerLostError, PyNcclCommunicator, RendezvousServer, StatelessProcessGroup
from stateless_pg.weights import recv_weights, send_weights
from tests.support import DEADLINE, await_parent, tell

send_in_small_buckets = functools.partial(send_weights, bucket_bytes=256)


def model(buffers=True):
    """Its parameters have one shape, so that shards of different ones would join with no error."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(6)))
    if buffers:
        net.register_buffer("steps", torch.tensor(1001))
        net[3].register_buffer("router_bias", torch.tensor([7.01]))
    return net


def lose_a_receiver(crowd, trainer, buffers=True):
    """What `trainer(model, comm, rank)` gave on each rank, and the survivor's weights."""

    def connect(rank):
        return PyNcclCommunicator(
            StatelessProcessGroup.join(server.address, "sync", 3, rank), "cpu"
        )

    def train(rank):
        place = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=DEADLINE)}
        torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", **place)
        net, mesh = model(buffers), init_device_mesh("cpu", (2,))
        for part in (*net, net):
            fully_shard(part, mesh=mesh)
        tell(trainer(net, None if rank else connect(0), rank))
        await_parent()

    def survive():
        comm = connect(1)
        try:
            return dict(recv_weights(comm))
        except PeerLostError:
            return dict(recv_weights(PyNcclCommunicator(comm.group.shrink(), "cpu")))

    def die():
        for name, _ in recv_weights(connect(2)):
            if name == "1.weight":
                os.kill(os.getpid(), signal.SIGKILL)

    with RendezvousServer() as server, tempfile.TemporaryDirectory() as folder:
        crowd.start(die)
        return [each.hear() for each in (*crowd.ranks(train, 2), crowd.start(survive))]
