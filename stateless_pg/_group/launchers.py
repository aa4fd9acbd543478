"""What torchrun, Slurm, Open MPI or a person put in the environment."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from stateless_pg._group import arguments
from stateless_pg._group.address import parse_address, parse_host, parse_port

# In order of precedence: torchrun runs inside Slurm jobs, and so does mpirun.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Launch(NamedTuple):
    rank: int
    world_size: int
    host: str
    port: int
    #: Set when the port is held by torchrun's store.
    agent_prefix: str | None = None


def read_launch(environment: Mapping[str, str]) -> Launch:
    env = {name: value.strip() for name, value in environment.items() if value.strip()}
    if "SLURM_STEP_NUM_TASKS" in env:
        env["SLURM_NTASKS"] = env["SLURM_STEP_NUM_TASKS"]
    elif "SLURM_PROCID" not in env or ("SLURM_JOB_ID" in env and "SLURM_STEP_ID" not in env):
        # An allocation's shell or batch script: srun did not start it, so it has no peers.
        env.pop("SLURM_PROCID", None)
        env.pop("SLURM_NTASKS", None)
    # Job scripts often export WORLD_SIZE, and leave the rank to the launcher.
    if "RANK" not in env and any(
        rank in env and env.get(size) == env.get("WORLD_SIZE") for rank, size in _RANK_AND_SIZE
    ):
        env.pop("WORLD_SIZE", None)
    pair = next((pair for pair in _RANK_AND_SIZE if env.keys() & pair), None)
    if pair is None:
        if given := sorted(env.keys() & {"MASTER_ADDR", "MASTER_PORT", "DIST_INIT_METHOD"}):
            raise _missing(["RANK", "WORLD_SIZE"], given[0])
        return Launch(0, 1, "127.0.0.1", 0)
    if missing := [name for name in pair if name not in env]:
        raise _missing(missing, next(name for name in pair if name in env))
    size = arguments.world_size(_number(env, pair[1]))
    rank = arguments.rank(_number(env, pair[0]), size, pair[0])
    if size == 1:
        return Launch(0, 1, "127.0.0.1", 0)
    return Launch(rank, size, *_meeting_place(env, pair[0]))


def _meeting_place(env: dict[str, str], rank_name: str) -> tuple[str, int, str | None]:
    method = env.get("DIST_INIT_METHOD", "env://")
    if method.startswith("tcp://"):
        host, port = parse_address(method.partition("?")[0])
    elif method == "env://":
        if rank_name == "SLURM_PROCID" and "SLURM_STEP_NODELIST" in env:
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
