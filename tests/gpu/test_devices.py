import ctypes
import os
import subprocess
import sys

import pytest

from stateless_pg import _gpus
from stateless_pg.devices import cuda_device_count_stateless, set_numa_affinity
from stateless_pg.testing import run_ranks

ASK_CUDA = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
print(0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value)
"""
SETTINGS = [
    *(None, "", " ", ",", "0", "1", "99", "-1", "-0", "+0", "00", "0x0", "none", "all"),
    *(" 0", "0 ", "0,", ",0", "0,1", "1,0", "0, 1", "0 1", "0;1", "0gpu", "0.5"),
    *("0,0", "0,00", "0,1,0", "0,-1", "-1,0", "0,-1,0", "0,99", "99,0", "0,99,0", "0,x", "0,,0"),
    *("{uuid}", "{short}", "{upper}", "{lower}", "{bare}", " {uuid}", "{uuid} ", "{uuid}x"),
    *("{uuid},", "{uuid},{uuid}", "{uuid},{short}", "{uuid},0", "0,{uuid}", "{uuid},-1"),
    *("GPU-", "GPU", "GPU-zz", "GPU-zz,{uuid}", "{uuid},GPU-zz", "MIG-zz", "MIG-{uuid}/0/0"),
]


def test_the_count_is_cudas_own_for_every_setting(monkeypatch):
    uuid = _gpus.survey().visible[0].names[0]
    forms = {"uuid": uuid, "short": uuid[:10], "bare": uuid[4:]}
    forms |= {"upper": uuid.upper(), "lower": uuid.lower()}
    wrong = []
    for setting in SETTINGS:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if setting is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting.format(**forms))
        cudas = int(subprocess.check_output([sys.executable, "-S", "-c", ASK_CUDA], timeout=60))
        if (ours := cuda_device_count_stateless()) != cudas:
            wrong.append(f"{setting!r}: CUDA counts {cudas}, and we count {ours}")
    if wrong:
        pytest.fail("\n".join(wrong))


def _use_both(group):
    allowed, count = os.sched_getaffinity(0), cuda_device_count_stateless()
    report = set_numa_affinity()
    assert report.cpus == os.sched_getaffinity(0) <= allowed and report.device == 0
    if (child := os.fork()) == 0:  # CUDA cannot start in the fork of a process that started it
        os._exit(ctypes.CDLL("libcuda.so.1").cuInit(0))
    return count > 0, os.waitpid(child, 0)[1]


def test_neither_function_starts_cuda():
    assert run_ranks(_use_both, 1, start_method="spawn", timeout=120) == [(True, 0)]
