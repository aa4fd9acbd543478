"""How each library's ranks are started, and whether it is installed."""

from __future__ import annotations

import json
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import stock_vllm, worker
from benchmarks.libraries import on_torch  # noqa: F401 - imported once, for all the forks
from benchmarks.libraries.base import Seat
from benchmarks.targets import MPIS
from tests.support.namespaces import Host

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
    if library == "queue" and not (stock_vllm.FOLDER / "queue" / "zmq").exists():
        return "pyzmq is not installed for it; run `make bench-peers`"
    if library in ("vllm", "queue"):
        try:
            stock_vllm.wheel()
        except FileNotFoundError as error:
            return str(error)
    return None


def start(library: str, seat: Seat, cores: list[int], hosts: Sequence[Host]) -> list[Process]:
    """With no `hosts`, the ranks stay in this process's namespaces."""

    def command(python: Path | str, seat: Seat) -> list[str]:
        return [str(python), "-m", "benchmarks.worker", json.dumps([library, seat, cores])]

    if library in MPIS:
        folder = stock_vllm.FOLDER / library / "bin"
        settings = {"impi": _intel_mpi, "mpich": _mpich, "openmpi": _open_mpi}[library]
        flags, variables = settings(seat.ranks, seat.ranks > len(cores))
        launcher = [str(folder / "mpiexec"), "-n", str(seat.ranks), *flags.split()]
        return [_spawn(launcher + command(folder / "python", seat), variables)]
    seats = [seat._replace(rank=rank) for rank in range(seat.ranks)]
    if seat.device == "cuda":
        return [_spawn(command(sys.executable, one), {}) for one in seats]
    fork = multiprocessing.get_context("fork").Process
    children = []
    for one in seats:
        call = worker.serve, library, one, cores
        if hosts:
            call = hosts[one.rank * len(hosts) // seat.ranks].run, *call
        children.append(fork(target=call[0], args=call[1:], daemon=True))
        children[-1].start()
    return [Process(child) for child in children]


def _intel_mpi(ranks: int, crowded: bool) -> tuple[str, dict[str, str]]:
    home = stock_vllm.FOLDER / "impi"
    variables = {"I_MPI_FABRICS": "shm", "I_MPI_PIN": "0", "I_MPI_ROOT": str(home)}
    variables["LD_LIBRARY_PATH"] = str(home / "lib")
    variables["PATH"] = f"{home / 'bin'}:{os.environ['PATH']}"
    if crowded:
        variables |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
    return "-launcher fork -hosts 127.0.0.1", variables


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
