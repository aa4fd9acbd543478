"""Against a stand-in for NVML. tests/gpu/test_devices.py compares with CUDA itself."""

import os
import threading
import types
from dataclasses import astuple

import pytest
import torch

from stateless_pg import _gpus
from stateless_pg.devices import cuda_device_count_stateless, set_numa_affinity
from tests.support.nvml import ALLOWED, Card, Nvml

FAR_CPU = 4000
needs_two_cpus = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two CPUs")


@pytest.fixture
def nvml(monkeypatch):
    """Four GPUs. The even ones are near the first allowed CPU, and the odd ones near the last."""
    uuids = ["GPU-aa10", "GPU-aa21", "GPU-bb32", "GPU-cc43"]
    fake = Nvml([Card(uuid, [ALLOWED[-(i % 2)], FAR_CPU]) for i, uuid in enumerate(uuids)])
    monkeypatch.setattr(_gpus, "pynvml", fake)
    monkeypatch.setattr("stateless_pg._comm.cuda.is_initialized", lambda: False)
    for name in list(os.environ):
        if name.startswith(("CUDA_", "LOCAL_RANK", "OMPI_", "SLURM_")):
            monkeypatch.delenv(name)
    yield fake
    assert fake.users == 0


@pytest.fixture
def count_with(monkeypatch):
    def count(setting):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
        return cuda_device_count_stateless()

    return count


COUNTS = {
    **{"": 0, "2": 1, "3,0": 2, "0,1,2,3": 4, "none": 0, "1,": 1, ",1": 0},
    **{" 0, 1 ,2": 3, "0 1": 1, "+1,02": 2, "1gpu,2": 2, "9" * 5000: 0},
    **{"-1": 0, "0,2,-1,1": 2, "0,4,1": 1, "0,x,1": 1, "0,1,0": 0, "0,-1,0": 1},
    **{"GPU-aa10": 1, "GPU-cc43,GPU-b": 2, "GPU-aa": 0, "GPU-b,GPU-aa,GPU-c": 1},
    **{"GPU-bb32,GPU-bb32": 0, "GPU-ff": 0, "0,GPU-bb32": 1, "MIG-aa10": 0},
}


def test_the_count_follows_each_change_of_the_variable(nvml, count_with):
    assert cuda_device_count_stateless() == 4
    assert {setting: count_with(setting) for setting in COUNTS} == COUNTS


def test_mig_instances_count_as_cuda_counts_them(nvml, count_with):
    parts = {0: ("MIG-d1", (1, 0)), 2: ("MIG-d2", (1, 1)), 5: ("MIG-e3", (2, 0))}
    nvml.cards[1].instances = {slot: Card(uuid, numbers=n) for slot, (uuid, n) in parts.items()}
    nvml.cards[2].instances = {}
    assert cuda_device_count_stateless() == 2
    counts = {"MIG-d2": 1, "MIG-d1,MIG-e3": 2, "MIG-d1,MIG-d2": 1, "MIG-d": 0, "MIG-ff": 0}
    counts |= {"MIG-GPU-aa21/2/0": 1, "MIG-GPU-aa21/3/0": 0, "0,3": 2, "0,1,3": 2, "2": 0}
    assert {setting: count_with(setting) for setting in counts} == counts
    nvml.driver = "550.54.15"
    assert count_with("MIG-d1,MIG-e3") == 1


def test_a_gpu_that_the_container_denies_is_not_counted(nvml, count_with):
    nvml.cards[0].denied = True
    assert (cuda_device_count_stateless(), count_with("2"), count_with("3")) == (3, 1, 0)


def test_with_no_driver_the_count_is_zero(nvml, count_with):
    nvml.driver = None
    assert cuda_device_count_stateless() == count_with("0,1") == 0


def _pin(device):
    """Returns the report, and where this thread and an older one may then run."""
    older = threading.Thread(target=threading.Event().wait, daemon=True)
    older.start()
    report = set_numa_affinity(device)
    return astuple(report), os.sched_getaffinity(0), os.sched_getaffinity(older.native_id)


@needs_two_cpus
@pytest.mark.parametrize(
    ("device", "variables", "index", "cpu"),
    [
        (None, {}, 0, 0),
        (1, {}, 1, -1),
        ("cuda:0", {"CUDA_VISIBLE_DEVICES": "3,2", "LOCAL_RANK": "1"}, 0, -1),
        (torch.device("cuda", 1), {"CUDA_VISIBLE_DEVICES": "GPU-c,GPU-b"}, 1, 0),
        ("cuda", {"SLURM_LOCALID": "3"}, 3, -1),
        (None, {"LOCAL_RANK": "3", "CUDA_VISIBLE_DEVICES": "2"}, 0, 0),
    ],
)
def test_every_thread_is_pinned_near_the_right_gpu(
    nvml, crowd, monkeypatch, device, variables, index, cpu
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    cpus, message = {ALLOWED[cpu]}, f"pinned to CPUs {ALLOWED[cpu]}, near cuda:{index}"
    assert crowd.start(_pin, device).result() == ((True, index, cpus, message), cpus, cpus)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda nvml: setattr(nvml.cards[1], "cpus", [4000, 4001, 4005]), "4000-4001,4005"),
        (lambda nvml: setattr(nvml.cards[1], "cpus", None), "does not say"),
        (lambda nvml: setattr(nvml.cards[0], "model", "T4"), "CUDA_DEVICE_ORDER"),
        (lambda nvml: setattr(nvml, "cards", nvml.cards[:1]), "not among 1"),
        (lambda nvml: setattr(nvml, "cards", []), "no GPU"),
        (lambda nvml: setattr(nvml, "driver", None), "Driver Not Loaded"),
    ],
)
def test_where_it_cannot_pin_it_warns_and_changes_nothing(nvml, caplog, spoil, words):
    spoil(nvml)
    report = set_numa_affinity(1)
    assert not report.pinned and report.cpus == os.sched_getaffinity(0) == set(ALLOWED)
    assert [(r.levelname, r.message) for r in caplog.records] == [("WARNING", report.message)]
    assert words in report.message


@pytest.mark.parametrize(
    ("device", "kind"), [("cpu", ValueError), (-1, ValueError), (True, TypeError), (0.0, TypeError)]
)
def test_a_device_that_is_not_a_gpu_is_refused(device, kind):
    with pytest.raises(kind, match="device must be"):
        set_numa_affinity(device)


def test_anything_may_follow_a_whole_uuid_but_not_a_part_of_one():
    uuid = "GPU-8f6e1c2a-0b3d-4e5f-a6b7-c8d9e0f1a2b3"
    gpu = types.SimpleNamespace(names=(uuid,), instances=None)
    assert _gpus._select(uuid + "x", [gpu]) == [gpu]
    assert _gpus._select(uuid[:-1] + "x", [gpu]) == []
