"""The binding, on NVIDIA's real library as far as that works with no GPU, and on the host one."""

import ctypes
import importlib.metadata
import re
import subprocess

import pytest
import torch

from stateless_pg import NcclError, NCCLLibrary, PyNcclCommunicator, host_library_path
from stateless_pg._nccl import abi
from stateless_pg._nccl.handle import Handle
from stateless_pg._nccl.library import binding_of
from tests.nccl.wheel import HEADER, LIBRARY


def test_the_real_library_gives_its_version_and_error_strings():
    library = NCCLLibrary()
    code = int(re.search(r"#define NCCL_VERSION_CODE (\d+)", HEADER.read_text())[1])
    wheels = [d.version for d in importlib.metadata.distributions() if "nvidia-nccl" in d.name]
    assert LIBRARY.samefile(library.path)
    assert library.ncclGetRawVersion() == code and library.ncclGetVersion() in wheels
    assert library.ncclGetErrorString(0) == "no error"
    assert library.ncclGetErrorString(4).startswith("invalid argument")
    assert "in progress" in library.ncclGetErrorString(7)


@pytest.mark.ranks(2)  # in processes of their own, as each id leaves a thread behind
def test_the_real_librarys_unique_ids_differ_and_travel_whole(group):
    own = NCCLLibrary().ncclGetUniqueId()
    ids = group.all_gather_obj(own)
    raw = group.all_gather_obj(bytes(own))
    assert [type(each) for each in ids] == [abi.UniqueId] * 2
    assert [bytes(each) for each in ids] == raw and raw[0] != raw[1]
    assert len(raw[0]) == 128 and b"\0" in raw[0].rstrip(b"\0")


@pytest.mark.ranks(2)
def test_both_libraries_answer_alike_in_one_process(group):
    libraries = [NCCLLibrary(), NCCLLibrary(host_library_path())]
    comm = PyNcclCommunicator(group, "cpu")
    for library in libraries:
        start, end = map(binding_of(library).bind, ["ncclGroupStart", "ncclGroupEnd"])
        assert [start(), start(), end(), end(), end()] == [0, 0, 0, 0, abi.Result.InvalidUsage]
        for name in (
            "AllReduce",
            "Reduce",
            "ReduceScatter",
            "Broadcast",
            "AllGather",
            "Send",
            "Recv",
        ):
            function = binding_of(library).bind("nccl" + name)
            assert function(*[0] * len(function.argtypes)) == abi.Result.InvalidArgument
            assert name in binding_of(library).last_error(None)
        assert binding_of(library).bind("ncclCommGetAsyncError")(None, ctypes.c_int()) == 4
        for name in ("Finalize", "Destroy", "Abort"):
            assert binding_of(library).bind("ncclComm" + name)(None) == 0
    assert [binding_of(library).is_host_library() for library in libraries] == [False, True]
    assert comm.all_reduce(torch.ones(1)).item() == 2


@pytest.mark.ranks(1, env={"CUDA_VISIBLE_DEVICES": ""})
def test_with_no_gpu_the_real_init_reports_a_cuda_error(group):
    library = NCCLLibrary()
    handle = Handle(binding_of(library), 1)
    assert handle.init(library.ncclGetUniqueId(), 0) == abi.Result.UnhandledCudaError
    assert handle.pointer is None and "cuda" in handle.explain(1).lower()


@pytest.mark.ranks(1)
def test_every_place_that_was_tried_is_listed(group, monkeypatch, tmp_path):
    broken = tmp_path / "nvidia" / "nccl" / "lib" / "libabsent.so.2"
    broken.parent.mkdir(parents=True)
    broken.write_text("not a library")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("stateless_pg._nccl.search._SONAME", broken.name)
    with pytest.raises(NcclError) as failure:
        NCCLLibrary()
    for place in ("this process has loaded", str(broken), "system's library path"):
        assert place in str(failure.value)


def test_a_path_that_was_asked_for_is_the_only_one_tried(monkeypatch):
    monkeypatch.setenv("STATELESS_PG_NCCL_PATH", "/nowhere/libnccl.so")
    with pytest.raises(NcclError, match=r"/nowhere/libnccl\.so \(named by STATELESS_PG_NCCL_PATH"):
        NCCLLibrary()
    with pytest.raises(NcclError, match="has no ncclGetVersion"):
        NCCLLibrary("libm.so.6")


def test_an_old_library_loads_and_only_the_newer_feature_fails(tmp_path):
    source = 'extern "C" int ncclGetVersion(int* version) { *version = 21903; return 0; }'
    old = tmp_path / "libold.so"
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", old]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
    library = NCCLLibrary(old)
    assert library.ncclGetVersion() == "2.19.3"
    with pytest.raises(NcclError, match=r"ncclCommSuspend needs NCCL 2\.29\.7 or newer.* 2\.19\.3"):
        binding_of(library).bind("ncclCommSuspend")


@pytest.mark.ranks(2)
def test_a_misspelt_simd_level_on_one_rank_stops_every_ranks_start(group, monkeypatch):
    for backend in ("shm", "gloo"):
        monkeypatch.setenv("STATELESS_PG_SIMD", "avx-2" if group.rank else "")
        with pytest.raises(NcclError, match=r"STATELESS_PG_SIMD .*baseline, avx2 .*not 'avx-2'"):
            PyNcclCommunicator(group, "cpu", backend=backend)
        monkeypatch.setenv("STATELESS_PG_SIMD", " Scalar " if group.rank else " ")
        with PyNcclCommunicator(group, "cpu", backend=backend) as comm:
            assert comm.all_reduce(torch.ones(1)).item() == 2
            assert (binding_of(comm.nccl).simd_level() == "scalar") == bool(group.rank)
