import json

import pytest
import torch

from stateless_pg.cli import main
from stateless_pg.cli._bench import sweep
from stateless_pg.cli._bench.job import Case, Job
from stateless_pg.cli._bench.operations import OPERATIONS, Kind
from tests.gpu.support import on_gpus

TENSOR_OPERATIONS = [name for name, one in OPERATIONS.items() if one.kind is Kind.TENSOR]


@pytest.mark.parametrize(("flag", "timing"), [("", "events"), ("--graph", "graph")])
def test_the_command_times_on_the_device_and_names_the_gpu(flag, timing, tmp_path):
    flags = f"all_reduce --device cuda -b 8 -e 8M -f 1024 -n 4 {flag} --json {tmp_path}/out.json"
    assert main(["bench", *flags.split()]) == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["backend"], report["timing"]) == ("nccl", timing)
    assert all(place["gpu"] for place in report["hardware"]) and report["versions"]["nccl"]
    rows = [(row["size"], row["wrong"], row["time_us"] > 0) for row in report["rows"]]
    assert rows == [(size, 0, True) for size in (8, 8 << 10, 8 << 20)]


def _sweep(group, device, names, graph):
    wrong = {}
    for name in names:
        share = 500 if OPERATIONS[name].divided else 1000
        case = Case(1000, share, torch.bfloat16, "sum" if OPERATIONS[name].reduces else "none")
        job = Job(name, 2, [case], "cuda", None, graph, root=1, iterations=2, warmup=0)
        wrong[name] = sweep.run(group, job)["wrong"]
    return wrong


@pytest.mark.parametrize("graph", [False, True])
def test_every_operation_is_right(graph):
    names = TENSOR_OPERATIONS if graph else [*TENSOR_OPERATIONS, "communicator"]
    assert on_gpus(_sweep, 2, names, graph)[0] == dict.fromkeys(names, 0)
