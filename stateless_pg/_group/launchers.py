"""What torchrun, Slurm, an MPI or a person put in the environment."""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from stateless_pg._core import arguments
from stateless_pg._core.text import printable
from stateless_pg._os.address import parse_address, parse_host, parse_port


class _Launcher(NamedTuple):
    """The names of its variables."""

    rank: str
    size: str
    #: How many of its ranks are on this host.
    local_size: str = ""
    #: What tells one of its jobs, or one attempt at it, from another.
    job: tuple[str, ...] = ()


_TORCH = _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", ("TORCHELASTIC_RUN_ID",))
_SLURM = _Launcher(
    "SLURM_PROCID", "SLURM_NTASKS", job=("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
)
# In order of precedence: torchrun runs inside Slurm jobs, and so does mpirun.
_LAUNCHERS = (
    _TORCH,
    _Launcher(
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE",),
    ),
    _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("PMI_JOBID", "PMI_KVSNAME")),
    _Launcher("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE"),
    _Launcher("FLUX_TASK_RANK", "FLUX_JOB_SIZE", job=("FLUX_JOB_ID",)),
    _SLURM,
)
#: Launchers that give a rank but no size, so that even their rank 0 may have peers.
_RANKS_ALONE = ("PMIX_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE")
#: Other signs of peers, each with its value in a process that has none.
_SIGNS = {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GROUP_RANK": 0, "NODE_RANK": 0}
_SIGNS |= {"HOROVOD_SIZE": 1} | {each.size: 1 for each in _LAUNCHERS}
#: From here up, and below 0, Slurm numbers the shells of an allocation, which are no steps of srun.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


class Launch(NamedTuple):
    rank: int
    world_size: int
    host: str = "127.0.0.1"
    port: int = 0
    #: Set when the port is held by torchrun's store.
    agent_prefix: str | None = None
    #: Ranks that differ in one of these are not of one job.
    job: Mapping[str, str] = MappingProxyType({})
    #: Whether all the ranks are on this host, where the launcher says.
    one_host: bool | None = None


def read_launch(environment: Mapping[str, str]) -> Launch:
    env = {name: value.strip() for name, value in environment.items() if value.strip()}
    if not _is_under_srun(env):
        env.pop("SLURM_PROCID", None)
        env.pop("SLURM_NTASKS", None)
    elif "SLURM_STEP_NUM_TASKS" in env:
        env["SLURM_NTASKS"] = env["SLURM_STEP_NUM_TASKS"]
    # Job scripts often export WORLD_SIZE, and leave the rank to the launcher.
    if "RANK" not in env and any(
        each.rank in env and env.get(each.size) == env.get("WORLD_SIZE") for each in _LAUNCHERS
    ):
        env.pop("WORLD_SIZE", None)
    present = [each for each in _LAUNCHERS if each.rank in env or each.size in env]
    if not present:
        # A batch script exports the meeting place for the steps that it will start.
        address = (
            [] if "SLURM_JOB_ID" in env else ["DIST_INIT_METHOD", "MASTER_ADDR", "MASTER_PORT"]
        )
        given = [*_RANKS_ALONE, *address]
        if sign := _sign_of_peers(env) or next((name for name in given if name in env), None):
            raise _missing(["RANK", "WORLD_SIZE"], sign)
        return Launch(0, 1)
    chosen = present[0]
    if missing := [name for name in chosen[:2] if name not in env]:
        raise _missing(missing, chosen.rank if chosen.rank in env else chosen.size)
    size = arguments.world_size(_number(env, chosen.size))
    rank = arguments.rank(_number(env, chosen.rank), size, chosen.rank)
    if size == 1:
        _check_alone(env, chosen)
        return Launch(0, 1)
    # srun sets PMI's variables too, and a script may copy a launcher's into RANK.
    place = env[chosen.rank], env[chosen.size]
    alike = [each for each in present if (env.get(each.rank), env.get(each.size)) == place]
    meeting = _meeting_place(env, chosen.rank, _SLURM in alike)
    return Launch(rank, size, *meeting, _job(env, alike), _one_host(env, alike))


def _is_under_srun(env: Mapping[str, str]) -> bool:
    if (step := env.get("SLURM_STEP_ID")) is not None:
        return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return "SLURM_STEP_NUM_TASKS" in env or ("SLURM_PROCID" in env and "SLURM_JOB_ID" not in env)


def _sign_of_peers(env: Mapping[str, str]) -> str | None:
    for name, alone in (dict.fromkeys(_RANKS_ALONE, 0) | _SIGNS).items():
        if env.get(name, "").isdecimal() and int(env[name]) > alone:
            return name
    return None


def _check_alone(env: Mapping[str, str], chosen: _Launcher) -> None:
    """Only torchrun's word counts against another launcher's, which may have started it."""
    if chosen is _TORCH and "TORCHELASTIC_RUN_ID" in env:
        return
    if sign := _sign_of_peers(env):
        raise ValueError(
            f"{chosen.rank}={env[chosen.rank]} and {chosen.size}=1 say that this process is alone, "
            f"but {sign}={env[sign]} says that it has peers; unset whichever is left over"
        )


def _job(env: Mapping[str, str], launchers: list[_Launcher]) -> dict[str, str]:
    job = {name: env[name] for each in launchers for name in each.job if name in env}
    # Each of torchrun's agents counts its own restarts, so only ranks under one can be compared.
    node = env.get("GROUP_RANK", "" if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else "0")
    if node and (attempt := env.get("TORCHELASTIC_RESTART_COUNT")):
        job[f"TORCHELASTIC_RESTART_COUNT of node {node}"] = attempt
    return {printable(name)[:100]: printable(value)[:200] for name, value in job.items()}


def _one_host(env: Mapping[str, str], launchers: list[_Launcher]) -> bool | None:
    for each in launchers:
        if each.local_size in env:
            return env[each.local_size] == env[each.size]
    if _SLURM in launchers and "SLURM_STEP_NUM_NODES" in env:
        return env["SLURM_STEP_NUM_NODES"] == "1"
    return None


def _meeting_place(
    env: dict[str, str], rank_name: str, by_srun: bool
) -> tuple[str, int, str | None]:
    method = env.get("DIST_INIT_METHOD", "env://")
    if method.startswith("tcp://"):
        host, port = parse_address(method.partition("?")[0])
    elif method == "env://":
        if by_srun and "SLURM_STEP_NODELIST" in env:
            env.setdefault("MASTER_ADDR", _first_node(env["SLURM_STEP_NODELIST"]))
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in env]:
            raise _missing(missing, rank_name)
        host, port = parse_host(env["MASTER_ADDR"]), parse_port(_number(env, "MASTER_PORT"))
    else:
        raise ValueError(f"DIST_INIT_METHOD must be tcp://host:port or env://, not {method!r}")
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and env.get("MASTER_PORT") == str(port):
        # Not the restart count, which each node keeps for itself. An address that an earlier try
        # left in the store is refused, and then read again.
        return host, port, env.get("TORCHELASTIC_RUN_ID", "")
    return host, port, None


def _first_node(nodes: str) -> str:
    """'gpu[08-11,14],cpu2' starts with 'gpu08'."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", nodes).partition(",")[0]


def _number(env: Mapping[str, str], name: str) -> int:
    try:
        return int(env[name])
    except ValueError:
        raise ValueError(f"{name} must be a whole number, not {env[name]!r}") from None


def _missing(names: list[str], given: str) -> ValueError:
    verb = "is" if len(names) == 1 else "are"
    advice = "set them all, or unset them all to run without a launcher"
    return ValueError(f"{given} is set, but {' and '.join(names)} {verb} not; {advice}")
