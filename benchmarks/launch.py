"""How each library's ranks are started, and whether it is installed."""

from __future__ import annotations

import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import stock_vllm, worker
from benchmarks.libraries import on_torch  # noqa: F401 - imported once, for all the forks
from benchmarks.libraries.base import Seat
from benchmarks.targets import MPIS

_ROOT = Path(__file__).parents[1]


class Process:
    """A rank, or a launcher of ranks, whether forked or started afresh."""

    def __init__(self, child: subprocess.Popen[bytes] | multiprocessing.Process) -> None:
        self._child = child

    def running(self) -> bool:
        child = self._child
        return child.poll() is None if isinstance(child, subprocess.Popen) else child.is_alive()

    def terminate(self) -> None:
        self._child.terminate()  # an MPI launcher passes this on to its ranks

    def kill(self) -> None:
        self._child.kill()


def missing(library: str) -> str | None:
    """Why it cannot run here, if it cannot."""
    if library in MPIS and not (stock_vllm.FOLDER / library / "bin" / "mpiexec").exists():
        return "it is not installed; run `make bench-peers`"
    if library == "vllm":
        try:
            stock_vllm.wheel()
        except FileNotFoundError as error:
            return str(error)
    return None


def start(library: str, seat: Seat, cores: list[int]) -> list[Process]:
    def command(python: Path | str, seat: Seat) -> list[str]:
        return [str(python), "-m", "benchmarks.worker", json.dumps([library, seat, cores])]

    if library in MPIS:
        folder = stock_vllm.FOLDER / library / "bin"
        settings = _mpich if library == "mpich" else _open_mpi
        flags, variables = settings(seat.ranks, seat.ranks > len(cores))
        launcher = [str(folder / "mpiexec"), "-n", str(seat.ranks), *flags.split()]
        return [_spawn(launcher + command(folder / "python", seat), variables)]
    seats = [seat._replace(rank=rank) for rank in range(seat.ranks)]
    if seat.device == "cuda":
        return [_spawn(command(sys.executable, one), {}) for one in seats]
    fork = multiprocessing.get_context("fork").Process
    children = [fork(target=worker.serve, args=(library, s, cores), daemon=True) for s in seats]
    for child in children:
        child.start()
    return [Process(child) for child in children]


def _mpich(ranks: int, crowded: bool) -> tuple[str, dict[str, str]]:
    flags = "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1 -bind-to none"
    variables = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm"}
    if crowded:  # by default it polls a thousand times before it yields
        variables |= {"MPIR_CVAR_POLLS_BEFORE_YIELD": "1", "MPIR_CVAR_POSIX_POLL_FREQUENCY": "1"}
    return flags, variables


def _open_mpi(ranks: int, crowded: bool) -> tuple[str, dict[str, str]]:
    flags = f"--allow-run-as-root --host localhost:{ranks} --oversubscribe --bind-to none"
    return flags, {
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
        "OMPI_MCA_osc": "sm",
        "OMPI_MCA_mpi_yield_when_idle": str(int(crowded)),
    }


def _spawn(command: list[str], variables: dict[str, str]) -> Process:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} | variables
    return Process(subprocess.Popen(command, cwd=_ROOT, env=environment, stdin=subprocess.DEVNULL))
