import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import report, seal
from benchmarks.cases import Case, Cell, Request, Setting
from benchmarks.libraries.base import Copy, Seat
from benchmarks.schedule import Effort, Figure
from benchmarks.targets import every_target
from benchmarks.workloads import Arena, Tensors


def judge(section, case, link_bytes=0, **rounds):
    (target,) = [one for one in every_target() if (one.section, one.case) == (section, case)]
    request = Request(case, Setting(True, False), 1, 1)
    figures = {
        Cell(case, name): Figure(request, times, link_bytes) for name, times in rounds.items()
    }
    results = report.document([target], figures, {}, Effort(3, 1))
    return results["targets"][0], report.markdown(results)


def test_ours_is_judged_by_medians_against_the_fastest_mpi():
    case = Case("all_reduce", 2, 1 << 20)
    rivals = {"impi": [4, 4, 4], "mpich": [8, 8, 1], "openmpi": [3, 3, 9]}
    verdict, text = judge("all_reduce", case, ours=[2, 2, 9], **rivals)
    assert (verdict["rival"], verdict["ratio"], verdict["met"]) == ("openmpi", 1.5, False)
    assert "| 1.50x its speed | 1.00 to 1.50 | ≥ 2 | **missed** |" in text


def test_a_target_is_not_met_while_one_of_its_rivals_is_unmeasured():
    verdict, text = judge("all_reduce", Case("all_reduce", 2, 8), ours=[1], mpich=[8])
    assert (verdict["ratio"], verdict["met"]) == (8, None) and "not measured" in text


@pytest.mark.parametrize(("worst", "met"), [(1.9, True), (2.1, False)])
def test_a_broadcast_must_keep_up_in_its_worst_round_too(worst, met):
    rivals = dict.fromkeys(("impi", "mpich", "openmpi"), (2, 2, 2))
    verdict, _ = judge("broadcast", Case("broadcast", 2, 1 << 20), ours=[1, worst, 1], **rivals)
    assert (verdict["ratio"], verdict["met"]) == (2, met)


@pytest.mark.parametrize(("crossings", "met"), [(2.1, True), (2.3, False)])
def test_across_hosts_speed_does_not_excuse_bytes(crossings, met):
    case = Case("all_reduce", 4, 1 << 20, hosts=2)
    assert judge("hosts", case, crossings * case.size, ours=[1], gloo=[9])[0]["met"] is met


@pytest.mark.parametrize("unchanged", [False, True])
def test_only_an_unchanged_source_is_left_alone_between_bursts(unchanged):
    library, case = Copy(Seat(0, 1, "cpu", "", 0)), Case("all_reduce", 1, 64, unchanged=unchanged)
    work = Tensors(library, Arena(library), Request(case, Setting(False, False), 1, 1))
    work.prepare()
    work.arguments[0][1][:] = 0
    work.prepare()
    assert work.arguments[0][1].any() != unchanged


@pytest.mark.parametrize(("ours", "met"), [(1.9, True), (2.1, False)])
def test_the_copy_sets_a_ceiling_on_our_time(ours, met):
    verdict, _ = judge("floor", Case("all_reduce", 2, 64 << 20), ours=[ours], copy=[1])
    assert (verdict["ratio"], verdict["met"]) == (ours, met)


def test_every_value_of_every_call_is_checked():
    library = Copy(Seat(0, 1, "cpu", "", 0))
    request = Request(Case("all_reduce", 1, 1 << 18), Setting(False, False), 1, 3)
    work = Tensors(library, Arena(library), request)
    work.prepare()
    assert work.count_wrong([]) == 3 << 16
    for target, source in work.arguments:
        np.copyto(target, source)
    assert work.count_wrong([]) == 0
    work.arguments[1][0][-1] += 1
    assert work.count_wrong([]) == 1


@pytest.mark.long
def test_a_run_measures_what_was_selected_and_writes_its_three_files(tmp_path):
    pytest.importorskip("matplotlib")
    flags = "-s gloo floor half broadcast all_gather reduce_scatter -l ours gloo copy --ranks 2"
    flags += f" --sizes 64K --rounds 2 --seconds 0.001 --out {tmp_path}"
    command = [sys.executable, "-m", "benchmarks", *flags.split()]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["format"], results["version"]) == ("stateless-pg comparison", 1)
    assert sorted(one["library"] for one in results["figures"]) == ["copy", "gloo", *["ours"] * 9]
    assert {len(one["rounds_us"]) for one in results["figures"]} == {2}
    assert (tmp_path / "results.md").read_text() == report.markdown(results)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("gloo", "verdict"), [(6e-4, "≥ 30: met"), (5e-4, "≥ 30: **missed**")])
def test_the_torch_backend_is_judged_by_medians_against_gloo(gloo, verdict):
    from benchmarks import torch_backend  # which registers the backend

    row = {"work": "sum", "target": 30, "stateless": [1e-5, 1.9e-5, 1], "gloo": [gloo] * 3}
    cells = torch_backend.table([row]).splitlines()[-1].strip("| ").split(" | ")
    assert (cells[1], cells[3], cells[5]) == ("19.0", f"{gloo / 1.9e-5:.2f}", verdict)


@pytest.mark.long
def test_the_torch_backends_benchmark_times_each_workload_on_both_backends(tmp_path, tiny_lm):
    flags = f"--sizes 8 --width 8 --rounds 2 --samples 1 --model {tiny_lm} --json {tmp_path}/o"
    command = [sys.executable, "-m", "benchmarks.torch_backend", *flags.split()]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    rows = json.loads((tmp_path / "o").read_text())["figures"]
    assert [row["target"] for row in rows] == [30, 1.3, None]
    assert {len(row[backend]) for row in rows for backend in ("stateless", "gloo")} == {2}
    assert [row["work"] for row in rows if row["work"] not in run.stdout] == []


@pytest.mark.long
def test_two_hosts_are_measured_with_the_bytes_on_their_link_and_added_to_other_rows(tmp_path):
    if reason := seal.obstacle():
        pytest.skip(reason)
    for chosen in ("-s hosts --sizes 1M", "-s gloo --sizes 8 --add"):
        flags = f"{chosen} --rounds 1 --seconds 0.001 --bind no --in-place yes --out {tmp_path}"
        command = [sys.executable, "-m", "benchmarks", *flags.split()]
        run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
    *across, alone = json.loads((tmp_path / "results.json").read_text())["targets"]
    assert [1 <= one["link_ratio"] <= 1.1 for one in across] == [True] * 2
    assert alone["ratio"] and alone["link_ratio"] is None


@pytest.mark.long
def test_the_hosts_side_of_a_gpu_call_is_timed_beside_a_bare_one(tmp_path):
    flags = f"--rounds 2 --bursts 2 --json {tmp_path}/o"
    command = [sys.executable, "-m", "benchmarks.enqueue", *flags.split()]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    times = json.loads((tmp_path / "o").read_text())["rounds_us"]
    assert [len(rounds) for rounds in times.values()] == [2] * 3 and "| stream= |" in run.stdout
