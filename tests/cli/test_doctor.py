import os
import re

import pytest
import torch

from stateless_pg import host_library_path
from stateless_pg.cli import main


@pytest.fixture
def doctor(monkeypatch, capfd):
    def run(**variables):
        for name, value in {"CUDA_VISIBLE_DEVICES": "", **variables}.items():
            monkeypatch.setenv(name, value)
        code, text = main(["doctor", "--timeout", "30"]), capfd.readouterr().out
        rows = re.findall(r"^(\S.{13}) (.*(?:\n .*)*)", text, re.MULTILINE)
        return code, {title.strip(): value for title, value in rows}

    return run


def test_it_reports_the_setup_and_passes_on_a_sound_machine(doctor):
    code, rows = doctor(NCCL_ALGO="Ring", STATELESS_PG_TOKEN="hunter2", STATELESS_PG_SIMD="Scalar")
    assert (code, rows["shm"], rows["gloo"]) == (0, "ok", "ok")
    assert rows["nccl"] == "skipped: no GPU is visible" and rows["GPUs"] == "none visible"
    assert torch.__version__ in rows["torch"] and rows["host library"] == host_library_path()
    assert rows["shortcut"] == "built"
    assert rows["SIMD level"].startswith("scalar (capped")
    assert rows["descriptors"].startswith(str(os.sysconf("SC_OPEN_MAX")))
    assert "NCCL_ALGO=Ring" in rows["variables"] and "hunter2" not in str(rows)


def test_a_failure_is_explained_and_sets_the_exit_code(doctor):
    code, rows = doctor(GLOO_SOCKET_IFNAME="nosuch0", STATELESS_PG_NCCL_PATH="/nowhere/libnccl.so")
    assert (code, rows["shm"]) == (1, "ok")
    assert all(words in rows["gloo"] for words in ("FAILED", "nosuch0", "To mend it"))
    assert "/nowhere/libnccl.so (named by STATELESS_PG_NCCL_PATH)" in rows["libnccl"]
