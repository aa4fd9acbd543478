"""What is settled before a library starts, and the ways to make a communicator."""

import copy
import logging
import os
import subprocess

import pytest
import torch

from stateless_pg import (
    GroupTimeoutError,
    MismatchError,
    NcclError,
    NCCLLibrary,
    PeerLostError,
    PyNcclCommunicator,
    get_unique_id,
    host_library_path,
)
from stateless_pg._comm import Options
from stateless_pg._comm.setup import compatibility
from stateless_pg._core.failure import Failure
from stateless_pg.testing import run_ranks
from tests.support import caught


@pytest.mark.ranks(3)
def test_a_library_missing_on_one_rank_is_an_error_on_all(group):
    path = "/nowhere/libnccl.so.2" if group.rank == 1 else None
    error = caught(PyNcclCommunicator, group, "cpu", path).error
    assert type(error) is NcclError and error.ranks == [1]
    assert "on rank 1" in str(error) and "/nowhere/libnccl.so.2" in str(error)
    assert PyNcclCommunicator(group, "cpu").all_reduce(torch.ones(1)).item() == 3


@pytest.mark.ranks(2, env={"CUDA_VISIBLE_DEVICES": ""})
def test_a_gpu_that_is_not_there_is_an_error_on_all(group):
    error = caught(PyNcclCommunicator, group, ("cpu", 0)[group.rank]).error
    assert type(error) is NcclError and error.ranks == [1]


@pytest.mark.ranks(1)
def test_a_library_for_the_other_kind_of_memory_is_refused(group):
    for device, path in (("cpu", NCCLLibrary().path), ("cuda:0", host_library_path())):
        with pytest.raises(NcclError, match="does not work on"):
            PyNcclCommunicator(group, device, path)


@pytest.mark.ranks(2)
def test_ranks_that_ask_for_different_backends_are_shown(group):
    with pytest.raises(MismatchError, match="shm on rank 0; gloo on rank 1"):
        PyNcclCommunicator(group, "cpu", backend=("shm", "gloo")[group.rank])


@pytest.mark.ranks(2)
def test_a_bad_argument_is_refused_and_sends_nothing(group):
    for kind, arguments, options in [
        (TypeError, (None, "cpu"), {}),
        (TypeError, (group, 1.5), {}),
        (ValueError, (group, "meta"), {}),
        (ValueError, (group, "gpu"), {}),
        (ValueError, (group, -1), {}),
        (ValueError, (group, "cpu"), {"backend": "nccl"}),
        (ValueError, (group, "cpu"), {"timeout": -1}),
    ]:
        with pytest.raises(kind):
            PyNcclCommunicator(*arguments, **options)
    group.barrier()


SHARING = {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}


def _gpu_cards(*changes):
    """In each rank's changes, a name in capitals is a variable."""
    infos = []
    for rank, change in enumerate(changes):
        info = compatibility.RankInfo.local(Options(torch.device("cuda:0"), None, 1, "nccl"))
        info.version, info.raw_version, info.gpu = "2.30.3", 23003, f"GPU-{rank}"
        for name, value in change.items():
            (info.variables if name.isupper() else vars(info))[name] = value
        infos.append(info)
    return infos


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (({}, {}, {"version": "2.27.3"}), "2.30.3 on ranks 0 and 1; 2.27.3 on rank 2"),
        (({}, {"device": "cpu"}), "cuda on rank 0; cpu on rank 1"),
        (({}, {}, {"gpu": "GPU-0"}), "ranks 0 and 2 share GPU GPU-0"),
        ((SHARING, {"gpu": "GPU-0"}), "share GPU"),
        (({"gpu": "a", **SHARING, "raw_version": 23002},) * 2, "share GPU"),
    ],
)
def test_a_clash_shows_each_ranks_value(changes, words):
    with pytest.raises(Failure, match=words) as failure:
        compatibility.agree(_gpu_cards(*changes))
    assert failure.value.cause.kind == "mismatch"


@pytest.mark.parametrize(
    "changes",
    [
        ({"NCCL_HOSTID": "a"}, {"gpu": "GPU-0", "NCCL_HOSTID": "b"}),
        ({"gpu": "a", **SHARING},) * 2,
    ],
)
def test_nccls_own_ways_of_sharing_a_gpu_are_honoured(changes):
    assert compatibility.agree(_gpu_cards(*changes)) == "nccl"


def test_variables_that_differ_give_a_warning(caplog):
    with caplog.at_level(logging.WARNING, "stateless_pg"):
        compatibility.agree(_gpu_cards({"NCCL_CUMEM_ENABLE": "0"}, {"NCCL_CUMEM_ENABLE": "1"}))
    assert "NCCL_CUMEM_ENABLE" in caplog.text and "0 on rank 0; 1 on rank 1" in caplog.text


def _by_id(group, **options):
    unique_id = group.broadcast_obj(None if group.rank else get_unique_id("cpu"), 0)
    place = bytes(unique_id), group.rank, group.world_size
    return PyNcclCommunicator.from_unique_id_bytes(*place, "cpu", **options)


@pytest.mark.ranks(3)
def test_a_unique_id_is_enough(group):
    comm = _by_id(group)
    assert comm.group is None and comm.all_reduce(torch.tensor([group.rank])).item() == 3
    child = comm.split(None if group.rank == 1 else "a", -group.rank)
    if child:
        assert child.rank == (group.rank == 0)
        assert child.all_reduce(torch.tensor([group.rank])).item() == 2
    group.barrier()
    if group.rank == 2:
        comm.destroy()
    else:
        error = caught(comm.all_reduce, torch.ones(1)).error
        assert type(error) is PeerLostError and error.ranks == [2]


def test_joining_by_id_has_a_deadline_and_checks_the_id():
    unique_id = bytes(get_unique_id("cpu"))
    with pytest.raises(GroupTimeoutError, match="rank 1 did not arrive"):
        PyNcclCommunicator.from_unique_id_bytes(unique_id, 0, 2, "cpu", timeout=0.2)
    with pytest.raises(ValueError, match="128 bytes, not 127"):
        PyNcclCommunicator.from_unique_id_bytes(unique_id[1:], 0, 2, "cpu")
    with pytest.raises(NcclError):
        PyNcclCommunicator.from_unique_id_bytes(bytes(128), 0, 2, "cpu")


@pytest.mark.ranks(1)
def test_what_callers_of_vllm_and_sglang_read_and_set_is_there(group):
    comm = PyNcclCommunicator(group=group, device=torch.device("cpu"))
    assert (comm.available, comm.disabled, comm.group) == (True, False, group)
    assert comm.nccl.path == host_library_path() and comm.comm
    comm.disabled = True
    with comm.change_state(enable=True):
        assert comm.disabled is False
    assert comm.disabled is True
    assert comm.all_reduce(torch.ones(1), torch.zeros(1)).item() == 1
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(comm)


def _with_a_full_dev_shm(group):
    return PyNcclCommunicator(group, "cpu").all_reduce(torch.ones(1 << 22)).unique().tolist()


def test_it_works_without_dev_shm(crowd):
    def in_a_container():
        import ctypes

        if ctypes.CDLL(None).unshare(0x20000):  # CLONE_NEWNS
            return None
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "ro,size=4k", "none", "/dev/shm"], check=True)
        assert not os.access("/dev/shm", os.W_OK)
        return run_ranks(_with_a_full_dev_shm, 2)

    totals = crowd.start(in_a_container).result()
    if totals is None:
        pytest.skip("cannot make a mount namespace")
    assert totals == [[2.0]] * 2


@pytest.mark.ranks(4)
def test_shared_memory_is_at_most_8_mib_a_rank_whatever_the_size(group):
    comm = PyNcclCommunicator(group, "cpu")
    comm.all_to_all(torch.empty(1 << 23), comm.all_reduce(torch.ones(1 << 23)))
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
    assert 0 < sum(int(end, 16) - int(start, 16) for start, end in spans) <= 4 * (8 << 20)


@pytest.mark.ranks(1)
def test_the_check_variable_is_read_as_people_write_it(group, monkeypatch):
    for text in ("1", "true", " Yes ", "ON", "0", "false", "False", "no", "off", ""):
        monkeypatch.setenv("STATELESS_PG_CHECK", text)
        with PyNcclCommunicator(group, "cpu") as comm:
            assert comm._options.check is (text in ("1", "true", " Yes ", "ON"))
    monkeypatch.setenv("STATELESS_PG_CHECK", "ture")
    with pytest.raises(ValueError, match=r"STATELESS_PG_CHECK.*ture"):
        PyNcclCommunicator(group, "cpu")


def test_a_warning_shows_where_logging_is_not_set_up(crowd, capfd):
    def job():
        logging.getLogger().handlers.clear()  # pytest's
        compatibility.agree(_gpu_cards({"NCCL_ALGO": "Ring"}, {"NCCL_ALGO": "Tree"}))

    crowd.start(job).result()
    assert "the ranks differ in NCCL_ALGO" in capfd.readouterr().err


def test_a_rank_of_another_version_is_named():
    own = vars(_gpu_cards({})[0])
    with pytest.raises(Failure, match="rank 1 runs another version"):
        compatibility.parse([own, {"device": "cuda", "channel": 7}])
