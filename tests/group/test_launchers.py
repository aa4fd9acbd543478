"""`from_env`, under each launcher."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest
from torch.distributed import TCPStore

from stateless_pg import StatelessProcessGroup
from stateless_pg._group.launchers import read_launch
from stateless_pg.testing import get_open_port
from tests.support import DEADLINE, HOST, results
from tests.support.namespaces import Network

MASTER = {"MASTER_ADDR": "{host}", "MASTER_PORT": "{port}"}
PLAIN = {"RANK": "{rank}", "WORLD_SIZE": "3"}
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "{rank}", "SLURM_NTASKS": "3"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "{rank}", "OMPI_COMM_WORLD_SIZE": "3"}
ONE_TASK = SRUN | {"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
LAUNCHES = {
    "plain": PLAIN | MASTER,
    "init method": PLAIN | {"DIST_INIT_METHOD": "tcp://{host}:{port}"},
    "init method first": PLAIN | {"DIST_INIT_METHOD": "tcp://{host}:{port}", "MASTER_PORT": "1"},
    "env://": PLAIN | MASTER | {"DIST_INIT_METHOD": "env://"},
    "srun": SRUN | MASTER,
    "srun's node list": SRUN | {"SLURM_STEP_NODELIST": "localhost,b", "MASTER_PORT": "{port}"},
    "a smaller step": SRUN | MASTER | {"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "3"},
    "srun with WORLD_SIZE exported": SRUN | MASTER | {"WORLD_SIZE": "3"},
    "mpirun": MPIRUN | MASTER,
    "mpirun inside Slurm": ONE_TASK | MPIRUN | MASTER,
    "plain inside Slurm": ONE_TASK | PLAIN | MASTER,
}


def gather_from_env(rank, variables, port):
    os.environ.clear()
    os.environ.update({k: v.format(rank=rank, host=HOST, port=port) for k, v in variables.items()})
    group = StatelessProcessGroup.from_env(timeout=DEADLINE)
    return group.all_gather_obj((rank, group.rank, group.local_rank))


@pytest.mark.parametrize("launch", LAUNCHES)
def test_each_launchers_variables_make_a_group(crowd, port, launch):
    gathered = results(crowd.ranks(gather_from_env, 3, LAUNCHES[launch], port))
    assert gathered == [[(rank,) * 3 for rank in range(3)]] * 3


@pytest.mark.parametrize(
    "variables",
    [{}, {"RANK": " "}, ONE_TASK, {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}],
    ids=["nothing", "blank", "one task", "batch script"],
)
def test_with_no_peers_it_is_a_world_of_one(crowd, variables):
    assert crowd.start(gather_from_env, 0, variables, 0).result() == [(0, 0, 0)]


def filled(variables):
    return {name: text.format(rank=1, host=HOST, port=29500) for name, text in variables.items()}


@pytest.mark.parametrize("launch", ["plain", "mpirun"])
def test_the_one_missing_variable_is_named(launch):
    whole = filled(LAUNCHES[launch])
    for name in whole:
        with pytest.raises(ValueError, match=f"but {name} is not"):
            read_launch({each: value for each, value in whole.items() if each != name})


@pytest.mark.parametrize(
    ("variables", "phrase"),
    [
        (MASTER, "RANK and WORLD_SIZE are not"),
        (SRUN | MASTER | {"WORLD_SIZE": "6"}, "RANK is not"),
        (PLAIN | MASTER | {"RANK": "first"}, "RANK must be a whole number"),
        (PLAIN | MASTER | {"RANK": "3"}, "RANK must be from 0 to 2"),
        (PLAIN | MASTER | {"MASTER_PORT": "x"}, "MASTER_PORT"),
        (PLAIN | {"DIST_INIT_METHOD": "file:///tmp/x"}, "DIST_INIT_METHOD"),
    ],
)
def test_a_bad_variable_is_named(variables, phrase):
    with pytest.raises(ValueError, match=phrase):
        read_launch(filled(variables))


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[08-11,14],cpu2", "gpu08"), ("a1,b[2-3]", "a1"), ("r[1,2]n[3-4]", "r1n3")],
)
def test_slurms_first_node_is_the_meeting_place(nodes, first):
    variables = filled(SRUN) | {"SLURM_STEP_NODELIST": nodes, "MASTER_PORT": "29500"}
    assert read_launch(variables).host == first


_UNDER_TORCHRUN = """
import json, os, pathlib, sys
import torch.distributed
from stateless_pg import StatelessProcessGroup

groups = [StatelessProcessGroup.from_env(timeout=60) for _ in range(3)]
seen = [group.all_gather_obj([int(os.environ["RANK"]), group.local_rank]) for group in groups]
agent = os.environ["TORCHELASTIC_USE_AGENT_STORE"]
report = [seen, agent, torch.distributed.is_initialized()]
pathlib.Path(sys.argv[1], f"rank{groups[0].rank}").write_text(json.dumps(report))
"""


def torchrun(folder, *options):
    script = folder / "job.py"
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "job.py").write_text(_UNDER_TORCHRUN)
    return tmp_path


def reports(folder):
    return [json.loads((folder / f"rank{rank}").read_text()) for rank in range(2)]


def test_under_torchrun_whose_own_store_holds_the_port(folder, port):
    torchrun(folder, "--nproc-per-node=2", f"--master-addr={HOST}", f"--master-port={port}")
    assert reports(folder) == [[[[[0, 0], [1, 1]]] * 3, "True", False]] * 2


@pytest.mark.long
def test_under_torchrun_on_two_hosts(crowd, folder):
    with Network(2) as hosts:
        common = folder, "--nnodes=2", f"--master-addr={hosts[0].name}", "--master-port=29500"
        nodes = [
            crowd.start(host.run, torchrun, *common, f"--node-rank={number}")
            for number, host in enumerate(hosts)
        ]
        results(nodes, 110)
    assert reports(folder) == [[[[[0, 0], [1, 0]]] * 3, "True", False]] * 2


@pytest.mark.ranks(2)
def test_nodes_meet_after_a_restart_that_only_one_of_them_counted(group, port, monkeypatch):
    if group.rank == 0:
        listener = socket.create_server((HOST, port))
        agent = TCPStore(HOST, port, is_master=True, master_listen_fd=listener.detach())
        agent.set("stateless_pg/job/stateless_pg/address", f"stale {HOST}:{get_open_port()}")
    group.barrier()
    variables = {"RANK": group.rank, "WORLD_SIZE": 2, "MASTER_ADDR": HOST, "MASTER_PORT": port}
    variables |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RUN_ID": "job"}
    for name, value in (variables | {"TORCHELASTIC_RESTART_COUNT": group.rank}).items():
        monkeypatch.setenv(name, str(value))
    time.sleep(0.2 * (group.rank == 0))
    assert StatelessProcessGroup.from_env(timeout=10).all_gather_obj(group.rank) == [0, 1]
    group.barrier()
