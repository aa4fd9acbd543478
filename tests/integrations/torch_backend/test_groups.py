"""The ways to a group of the backend, its failures, and its end."""

import gc
import json
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from stateless_pg import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
    PyNcclCommunicator,
)
from stateless_pg._group.server import server
from stateless_pg.cli import main
from stateless_pg.integrations.torch_distributed import (
    BackendOptions,
    group_of,
    stateless_destroy_torch_distributed_process_group,
    to_process_group,
)
from tests.integrations.torch_backend.support import on_each_backend, start, start_at
from tests.support import DEADLINE, HOST, await_parent, caught, eventually, holdings, results, tell
from tests.support.groups import ROOT, expect
from tests.support.namespaces import Network


def summed(pg=None):
    tensor = torch.tensor([(pg or dist.group.WORLD).rank() + 1])
    dist.all_reduce(tensor, group=pg)
    return tensor.item()


def use_all_its_threads(pg):
    tensor, peer = torch.ones(1), 1 - pg.rank()
    dist.all_reduce(tensor, group=pg, async_op=True).get_future().wait()
    works = [pg.send([tensor], peer, 0), pg.recv([got := torch.zeros(1)], peer, 0)]
    assert all(work.wait() for work in works) and got.item() == 2
    dist.barrier(pg)


def holds_no_more_than(before):
    return all(count <= before[name] for name, count in holdings().items())


def _twice_over(rank, port):
    gc.collect()
    store = dist.TCPStore(HOST, port, 2, rank == 0, timedelta(seconds=DEADLINE))
    store.set(f"here {rank}", "")
    store.wait([f"here {1 - rank}"])
    before, totals = holdings(), []
    for _ in range(2):
        dist.init_process_group("stateless", store=store, rank=rank, world_size=2)
        part = dist.new_group([0, 1])
        use_all_its_threads(part)
        totals.append((summed(), dist.get_backend(part), group_of(part).parent_ranks))
        dist.destroy_process_group()
        expect(caught(summed, part), ClosedError)
        eventually(lambda: holds_no_more_than(before))
    store.set(f"done {rank}", "")
    store.wait(["done 1"])
    return totals


def test_it_can_be_destroyed_leaving_nothing_and_made_again(crowd, port):
    assert results(crowd.ranks(_twice_over, 2, port)) == [[(3, "stateless", [0, 1])] * 2] * 2


@pytest.mark.ranks(2)
def test_one_made_from_a_group_of_ours_leaves_that_open_and_nothing_else(group):
    gc.collect()
    before = (group.store, holdings())[1]
    for destroy in (stateless_destroy_torch_distributed_process_group, id):
        pg = to_process_group(group, "stateless")
        use_all_its_threads(pg)
        assert (summed(pg), group_of(pg), dist.is_initialized()) == (3, group, False)
        group.barrier()
        destroy(pg)
        del pg
        eventually(lambda: gc.collect() >= 0 and holds_no_more_than(before))
    assert group.all_gather_obj(group.rank) == [0, 1]


def _beside_gloo(rank, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"tcp://{HOST}:{port}", rank=rank, world_size=3)
    with pytest.raises(ValueError, match="group_of needs"):
        group_of()
    with pytest.raises(TypeError, match="BackendOptions"):
        dist.new_group(backend="stateless", pg_options={})
    part, total = dist.new_group([1, 2], backend="stateless"), None
    if rank:
        total = summed(part), group_of(part).all_gather_obj(rank)
        use_all_its_threads(part)
    dist.barrier()
    return total


def test_new_group_makes_one_in_a_job_on_gloo_and_an_exit_ends_it(crowd, port):
    assert results(crowd.ranks(_beside_gloo, 3, port)) == [None, (3, [1, 2]), (3, [1, 2])]


def test_the_other_ranks_may_go_on_after_rank_0_has_finished(crowd, port):
    def job(rank):
        server._LINGER_SECONDS = 0.1
        start_at(port, rank, 3)
        rest = dist.new_group([1, 2])
        dist.barrier()
        if rank == 0:
            return dist.destroy_process_group()
        time.sleep(1)
        dist.all_reduce(tensor := torch.ones(1), group=rest)
        return tensor.item()

    assert results(crowd.ranks(job, 3)) == [None, 2, 2]


@pytest.mark.ranks(2)
def test_a_group_of_other_ranks_is_refused(group):
    place = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    with pytest.raises(ValueError, match="rank 0 of 1 here"):
        dist.init_process_group("stateless", pg_options=BackendOptions(group=group), **place)


def _from_afar(rank, server):
    dist.init_process_group("stateless", f"tcp://{server}:29500", rank=rank, world_size=2)
    use_all_its_threads(dist.group.WORLD)
    return summed(), dist.group.WORLD.engine.cpu.collectives.backend


def test_it_spans_hosts(crowd):
    with Network(2) as hosts:
        ranks = [crowd.start(host.run, _from_afar, r, hosts[0].ip) for r, host in enumerate(hosts)]
        assert results(ranks) == [(3, "gloo")] * 2


SCRIPT = """
import os, sys, torch, torch.distributed as dist
import stateless_pg.integrations.torch_distributed
dist.init_process_group("stateless")
tensor = torch.ones(1)
dist.all_reduce(tensor, async_op=True).get_future().wait()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(1)
os.write(1, f"{dist.get_rank()}:{tensor.item()} ".encode())
"""


@pytest.mark.long
def test_it_runs_under_torchrun_and_its_restarts(tmp_path, port):
    (tmp_path / "job.py").write_text(SCRIPT)
    flags = f"--nproc-per-node 2 --max-restarts 1 --master-addr {HOST} --master-port {port}"
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), tmp_path / "job.py"]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    assert (done.returncode, sorted(done.stdout.split())) == (0, ["0:2.0", "1:2.0"]), done.stderr


@on_each_backend
@pytest.mark.ranks(2)
def test_a_mismatch_comes_out_of_a_wait_a_future_and_the_next_call(group, backend):
    rank, _ = start(group, backend)
    work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
    with pytest.raises(RuntimeError, match="MismatchError"):
        work.get_future().wait()
    assert not work.is_success() and type(work.exception()) is MismatchError
    for call in (work.wait, work.is_completed, summed):
        expect(caught(call), MismatchError)


@on_each_backend
@pytest.mark.parametrize("whose", ["group", "call"])
@pytest.mark.ranks(3)
def test_a_late_rank_is_named_at_the_timeout(group, backend, whose):
    others, options = group.subgroup(range(3)), dist.BarrierOptions()
    rank, _ = start(group, backend, seconds=1.5 if whose == "group" else 600)
    if whose == "call":
        options.timeout = timedelta(seconds=0.5)
    others.barrier()
    if rank == 2:
        others.barrier()
    expect(caught(lambda: dist.group.WORLD.barrier(options).wait()), GroupTimeoutError, [2])
    if rank != 2:
        others.barrier()


@pytest.mark.ranks(2)
def test_ctrl_c_in_a_receive_reaches_the_other_rank(group):
    rank, _ = start(group)
    work = dist.irecv(torch.ones(1), 1 - rank)
    group.barrier()
    if rank:
        expect(caught(work.wait), AbortedError, [0], "KeyboardInterrupt")
        return
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        work.wait()


@pytest.mark.ranks(2)
def test_a_forked_child_cannot_use_it_or_spoil_it(group):
    start(group)
    use_all_its_threads(dist.group.WORLD)
    if not (child := os.fork()):
        calls = summed, dist.barrier, lambda: dist.recv(torch.ones(1))
        refused = all(type(caught(call).error) is ClosedError for call in calls)
        dist.destroy_process_group()
        os._exit(not refused)
    assert os.waitpid(child, 0)[1] == 0
    use_all_its_threads(dist.group.WORLD)


@pytest.mark.ranks(2)
def test_an_abort_reaches_the_other_ranks_but_not_the_parent_group(group):
    rank, _ = start(group)
    part = dist.new_group()
    dist.barrier()
    if rank:
        part.abort()
    else:
        expect(caught(summed, part), AbortedError, [1])
    assert summed() == 3


@pytest.mark.ranks(3, may_die=[2])
def test_a_communicator_made_from_it_has_its_lifeline(group):
    rank, _ = start(group)
    assert PyNcclCommunicator(dist.group.WORLD, "cpu").all_reduce(torch.ones(1)).item() == 3
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    expect(caught(PyNcclCommunicator, dist.group.WORLD, "cpu"), PeerLostError, [2])


def _waits_of(port, capsys):
    """For each group that misses a rank: those ranks, and the calls that wait."""
    code, out = main(["status", "--torch", f"{HOST}:{port}", "--json"]), capsys.readouterr().out
    return [
        (each["missing"], [wait["call"] for m in each["members"] for wait in m["waiting"]])
        for each in ([] if code else json.loads(out)["groups"])
        if each["missing"]
    ]


def _stuck(rank, port):
    start_at(port, rank, 3)
    tell()
    [summed, lambda: dist.recv(torch.ones(1), 2, tag=4), await_parent][rank]()


def test_status_finds_a_job_by_its_store_and_shows_who_is_missing(crowd, port, capsys):
    assert main(["status", "--torch", f"{HOST}:{port}"]) == 1
    assert "refused" in capsys.readouterr().err
    [rank.hear() for rank in crowd.ranks(_stuck, 3, port)]
    eventually(lambda: _waits_of(port, capsys) == [([1, 2], ["all_reduce", "recv(src=2, tag=4)"])])


def _alone(port):
    store = dist.TCPStore(HOST, port, is_master=True, wait_for_workers=False)
    tell()
    dist.init_process_group("stateless", store=store, rank=0, world_size=2)


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="this torch cannot list keys")
def test_status_shows_who_has_not_called_init_process_group(crowd, port, capsys):
    crowd.start(_alone, port).hear()
    eventually(lambda: _waits_of(port, capsys) == [([1], ["join"])])
