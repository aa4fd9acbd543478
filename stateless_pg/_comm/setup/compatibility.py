"""What the ranks compare before they start a library, which would hang or fail obscurely on it."""

from __future__ import annotations

import logging
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from secrets import randbits
from typing import Any

from stateless_pg._comm.options import Options
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import name_ranks
from stateless_pg._os import descriptors, lifetime

_MUST_MATCH = {
    "device": "device type",
    "backend": "backend=",
    "version": "NCCL version",
    "check": "check=",
}
_SHOULD_MATCH = ("NCCL_CUMEM_ENABLE", "NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "NCCL_NET")
_FIRST_VERSION_THAT_SHARES_GPUS = 23003
#: What a rank of a CPU communicator opens, apart from its connections to its peers.
_FIXED_DESCRIPTORS = 6

_log = logging.getLogger("stateless_pg")


@dataclass
class RankInfo:
    """One rank's facts. They travel as a dict of plain values."""

    device: str
    backend: str | None
    check: bool
    #: Rank 0's becomes the communicator's.
    comm_id: int
    host: str
    memory: str
    variables: dict[str, str | None]
    #: Its process's identity, how many more that can open, and its limit.
    descriptors: tuple[str, int, int]
    problem: str | None = None
    version: str = ""
    raw_version: int = 0
    gpu: str = ""
    fp8: bool = True

    @classmethod
    def local(cls, options: Options) -> RankInfo:
        names = *_SHOULD_MATCH, "NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"
        variables = {name: os.environ.get(name) for name in names}
        room = lifetime.identity(), descriptors.free(), descriptors.limit()
        place = socket.gethostname(), lifetime.memory_domain(), variables, room
        return cls(options.device.type, options.backend, options.check, randbits(62), *place)


def parse(told: Sequence[dict[str, Any]]) -> list[RankInfo]:
    """Over a torch group, no handshake has compared the ranks' versions."""
    if odd := [r for r, each in enumerate(told) if each.keys() != RankInfo.__annotations__.keys()]:
        text = f"{name_ranks(odd)} runs another version of stateless-pg; install one on every rank"
        raise Failure(Cause("mismatch", text, odd))
    return [RankInfo(**each) for each in told]


def check_descriptors(infos: Sequence[RankInfo]) -> None:
    """Gloo aborts the process if it runs out. It connects every pair; `shm`, all to the first."""
    hosts = _by_value(infos, "memory")
    on_gloo = infos[0].backend == "gloo" or len(hosts) > 1
    wanted: Counter[str] = Counter()
    for rank, info in enumerate(infos):
        peers = len(infos) if on_gloo or rank == 0 else 0
        peers += on_gloo and not infos[0].backend  # shared memory's, which connects first
        wanted[info.descriptors[0]] += _FIXED_DESCRIPTORS + peers
    for rank, info in enumerate(infos):
        identity, free, limit = info.descriptors
        if info.device == "cpu" and wanted[identity] > free:
            raise Failure(descriptors.shortage(f"rank {rank}'s", limit, wanted[identity], rank))


def agree(infos: Sequence[RankInfo]) -> str:
    """The backend that suits every rank. All ranks see the same facts, so all decide alike."""
    problems = _by_value(infos, "problem")
    problems.pop(None, None)
    if problems:
        text = "; ".join(f"on {name_ranks(ranks)}, {what}" for what, ranks in problems.items())
        raise Failure(
            Cause("nccl", text, sorted(rank for ranks in problems.values() for rank in ranks))
        )
    for key, title in _MUST_MATCH.items():
        if len(values := _by_value(infos, key)) > 1:
            odd = sorted(rank for ranks in list(values.values())[1:] for rank in ranks)
            raise Failure(Cause("mismatch", f"the ranks differ in {title}: {_show(values)}", odd))
    if infos[0].device == "cuda":
        _check_gpus(infos)
        return "nccl"
    together = len(_by_value(infos, "memory")) == 1
    if infos[0].backend == "shm" and not together:
        text = (
            "backend 'shm' needs one host, network namespace and user, but the ranks are on "
            f"{_show(_by_value(infos, 'host'))}; use backend 'gloo'"
        )
        raise Failure(Cause("mismatch", text, []))
    return infos[0].backend or ("shm" if together else "gloo")


def _check_gpus(infos: Sequence[RankInfo]) -> None:
    for name in _SHOULD_MATCH:
        if len(values := _ranks_by(info.variables[name] for info in infos)) > 1:
            _log.warning("the ranks differ in %s, which can hang NCCL: %s", name, _show(values))
    asked = all(info.variables["NCCL_MULTI_RANK_GPU_ENABLE"] == "1" for info in infos)
    if asked and infos[0].raw_version >= _FIRST_VERSION_THAT_SHARES_GPUS:
        return
    holders = _ranks_by((info.gpu, info.variables["NCCL_HOSTID"]) for info in infos)
    for (gpu, _), ranks in holders.items():
        if len(ranks) > 1:
            text = (
                f"{name_ranks(ranks)} share GPU {gpu} on {infos[ranks[0]].host}; give each its "
                "own, or to share one, a different NCCL_HOSTID"
            )
            raise Failure(Cause("mismatch", text, ranks))


def _by_value(infos: Sequence[RankInfo], key: str) -> dict[Any, list[int]]:
    return _ranks_by(getattr(info, key) for info in infos)


def _ranks_by(values: Iterable[Any]) -> dict[Any, list[int]]:
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return ranks


def _show(values: dict[Any, list[int]]) -> str:
    return "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in values.items())
