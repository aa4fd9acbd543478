"""Ranks of different jobs never form one group, and a launcher's ranks never run alone."""

import os

import pytest
from torch.distributed import FileStore

from stateless_pg import GroupTimeoutError, RendezvousError, RendezvousServer, StatelessProcessGroup
from stateless_pg._group.launchers import read_launch
from tests.support import DEADLINE, HOST, caught, eventually, results
from tests.support.groups import await_waiters, create, expect, idle
from tests.support.raw import RawClient

MASTER = {"MASTER_ADDR": HOST, "MASTER_PORT": "29500"}
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "2", "SLURM_NTASKS": "4"}
ALONE = {"RANK": "0", "WORLD_SIZE": "1"}


def test_a_second_rank_0_fails_the_group_that_is_forming(crowd, port):
    waiting = [crowd.start(caught, create, port, rank, 3) for rank in (0, 1)]
    await_waiters(port, 2)
    expect(caught(create, port, 0, 3), RendezvousError, None, "cannot listen")
    for outcome in results(waiting):
        expect(outcome, RendezvousError, [0], "rank 0 was claimed twice", str(os.getpid()))
    expect(caught(create, port, 2, 3, timeout=0.2), GroupTimeoutError)


def test_even_if_it_comes_before_the_first_has_joined():
    with RendezvousServer() as server, RawClient(server.address) as rival:
        rival.hello()
        rival.send("rival", "", 30.0)
        assert rival.receive() == ["ok", 0, True]
        with RawClient(server.address) as first:
            first.hello()
            first.send("join", "", 2, 0)
            assert "claimed twice" in first.receive()[2][1]


def test_so_does_one_over_the_same_store(crowd, tmp_path):
    def job():
        store = FileStore(str(tmp_path / "store"))
        return caught(StatelessProcessGroup, 0, 2, store, bind_host=HOST, timeout=DEADLINE)

    first, store = crowd.start(job), FileStore(str(tmp_path / "store"))
    eventually(lambda: store.check(["stateless_pg/address"]))
    for outcome in (job(), first.result()):
        expect(outcome, RendezvousError, [0], "rank 0 was claimed twice")


def test_but_it_leaves_a_group_that_has_formed_alone(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        idle(group)
        return group.all_gather_obj(rank), create(port, rank, 2).all_gather_obj(rank)

    ranks = crowd.ranks(job, 2)
    [rank.hear() for rank in ranks]
    expect(caught(create, port, 0, 2), RendezvousError, None, "cannot listen")
    # Its other rank would otherwise wait there, and get into the first job's next group.
    expect(caught(create, port, 1, 2), RendezvousError, [0], "claimed twice")
    [rank.resume() for rank in ranks]
    assert results(ranks) == [([0, 1], [0, 1])] * 2


@pytest.mark.parametrize(
    ("launcher", "differing"),
    [
        ({"RANK": "{}", "WORLD_SIZE": "2"}, "TORCHELASTIC_RUN_ID"),
        ({"RANK": "{}", "WORLD_SIZE": "2"}, "TORCHELASTIC_RESTART_COUNT"),
        (SRUN | {"SLURM_PROCID": "{}", "SLURM_NTASKS": "2"}, "SLURM_JOB_ID"),
        (SRUN | {"SLURM_PROCID": "{}", "SLURM_NTASKS": "2"}, "SLURM_STEP_ID"),
        (SRUN | {"SLURM_PROCID": "{}", "SLURM_NTASKS": "2"}, "SLURM_RESTART_COUNT"),
        ({"OMPI_COMM_WORLD_RANK": "{}", "OMPI_COMM_WORLD_SIZE": "2"}, "PMIX_NAMESPACE"),
    ],
)
def test_from_env_compares_the_launchers_job_and_attempt(crowd, port, launcher, differing):
    def job(rank):
        os.environ.clear()
        os.environ.update({name: value.format(rank) for name, value in launcher.items()})
        os.environ.update(MASTER | {"MASTER_PORT": str(port), differing: str(rank)})
        return caught(StatelessProcessGroup.from_env, timeout=DEADLINE)

    for outcome in results(crowd.ranks(job, 2)):
        expect(outcome, RendezvousError, None, "two jobs", differing)


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("PMI_RANK", "PMI_SIZE"),
        ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
        ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
        ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ],
)
def test_other_launchers_give_their_rank_or_an_error(rank, size):
    assert read_launch(MASTER | {rank: "1", size: "2"})[:2] == (1, 2)
    with pytest.raises(ValueError, match="MASTER_ADDR and MASTER_PORT are not"):
        read_launch({rank: "1", size: "2"})
    with pytest.raises(ValueError, match=f"WORLD_SIZE=1 say.* but {size}=2"):
        read_launch(ALONE | {rank: "0", size: "2"})


def test_srun_with_pmi_still_meets_on_its_first_node():
    pmi = {"PMI_RANK": "2", "PMI_SIZE": "4", "MASTER_PORT": "1", "SLURM_STEP_NODELIST": "n[3-4]"}
    assert read_launch(SRUN | pmi)[:3] == (2, 4, "n3")


@pytest.mark.parametrize(
    "sign", ["PMIX_RANK=0", "PALS_RANKID=3", "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=8", "NODE_RANK=1"]
)
def test_a_sign_of_peers_is_never_a_world_of_one(sign):
    name, value = sign.split("=")
    with pytest.raises(ValueError, match=f"{name} is set, but RANK and WORLD_SIZE are not"):
        read_launch({name: value})


def test_leftover_variables_under_srun_are_named_unless_they_are_torchruns():
    with pytest.raises(ValueError, match=r"RANK=0 and WORLD_SIZE=1 .* SLURM_NTASKS=4"):
        read_launch(SRUN | ALONE)
    assert read_launch(SRUN | ALONE | {"TORCHELASTIC_RUN_ID": "none"})[:2] == (0, 1)


@pytest.mark.parametrize("step", ["-5", "-6", "4294967291", "batch", " "])
def test_a_batch_script_is_a_world_of_one(step):
    script = SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_ID": step}
    assert read_launch(script)[:2] == read_launch(script | MASTER)[:2] == (0, 1)
