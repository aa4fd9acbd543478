"""The examples of the torch.distributed backend run as printed."""

import os
import shlex
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from tests.docs.pages import ROOT, block, run
from tests.integrations.torch_backend.support import start, start_at
from tests.integrations.torch_backend.test_training import batch, model, trained
from tests.support import HOST, results

GOING_ON = block("torch.md", "except PeerLostError")


@pytest.mark.long
def test_the_first_example(
    tmp_path,
    port,
    code=block("torch.md", "registers the name"),
    console=block("torch.md", "$ torchrun"),
):
    (tmp_path / "job.py").write_text(code)
    first, *shown = console.splitlines()
    place = ["--master-addr", HOST, "--master-port", str(port)]
    command = [sys.executable, "-m", "torch.distributed.run", *place, *shlex.split(first)[2:]]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    out = subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=100)
    assert out.replace("\n", "") == "".join(shown)  # the ranks' lines may run together


@pytest.mark.ranks(4)
def test_a_mesh(group, code=block("torch.md", "init_device_mesh")):
    rank, size = start(group)
    mesh = run(code, model=(net := model()))["mesh"]
    assert dist.get_backend(mesh.get_group("shard")) == "stateless"
    torch.testing.assert_close(trained(net, rank, size), trained(model()))


def _survive(doomed):
    """Returns how many ranks finish. They get the weights that one process gets."""
    net, alone = model(), model()
    optimizer, own = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (net, alone))

    def loss_of(ddp, step):
        if doomed and step == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return ddp(batch(step, dist.get_rank(), dist.get_world_size())).square().mean()

    run(GOING_ON, dist=dist, model=net, optimizer=optimizer, loss_of=loss_of, steps=5)
    for step in range(5):
        own.zero_grad()
        alone(batch(step)).square().mean().backward()
        own.step()
    torch.testing.assert_close(net.state_dict(), alone.state_dict())
    return dist.get_world_size()


def test_ddp_goes_on_without_a_dead_rank(crowd, port):
    def member(rank):
        start_at(port, rank, 3)
        return _survive(doomed=rank == 1)

    assert results(crowd.ranks(member, 3)[::2]) == [2, 2]


@pytest.mark.ranks(4, may_die=[1, 3])
def test_ddp_goes_on_if_another_rank_dies_in_the_recovery(group):
    start(group)
    if group.rank == 3:
        dist.destroy_process_group = lambda: os.kill(os.getpid(), signal.SIGKILL)
    assert _survive(doomed=group.rank == 1) == 2


@pytest.mark.ranks(3, may_die=[0])
def test_ddp_goes_on_without_rank_0_if_the_server_is_apart(group):
    start(group, "gloo")
    assert _survive(doomed=group.rank == 0) == 2
