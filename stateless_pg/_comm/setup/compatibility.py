"""What the ranks compare before they start a library, which would hang or fail obscurely on it."""

from __future__ import annotations

import logging
import os
import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from stateless_pg._comm.link import refusal
from stateless_pg._core.failure import Failure
from stateless_pg._core.text import name_ranks
from stateless_pg._os import descriptors, lifetime

#: One rank's facts, as plain values.
Card = dict[str, Any]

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


def surroundings() -> Card:
    return {
        "host": socket.gethostname(),
        "memory": _memory_domain(),
        "host_id": os.environ.get("NCCL_HOSTID"),
        "shares_gpus": os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1",
        **{name: os.environ.get(name) for name in _SHOULD_MATCH},
    }


def room() -> Card:
    return {"descriptors": [lifetime.identity(), descriptors.free(), descriptors.limit()]}


def check_descriptors(cards: Sequence[Card]) -> None:
    """Gloo aborts the process if it runs out. It connects every pair; `shm`, all to rank 0."""
    on_gloo = cards[0]["backend"] == "gloo" or len(_by_value(cards, "memory")) > 1
    wanted: Counter[str] = Counter()
    for rank, card in enumerate(cards):
        peers = len(cards) if on_gloo or rank == 0 else 0
        wanted[card["descriptors"][0]] += _FIXED_DESCRIPTORS + peers
    for rank, card in enumerate(cards):
        identity, free, limit = card["descriptors"]
        if card["device"] == "cpu" and wanted[identity] > free:
            raise Failure(descriptors.shortage(f"rank {rank}'s", limit, wanted[identity], rank))


def agree(cards: Sequence[Card]) -> str:
    """The backend that suits every rank. All ranks see the same cards, so all decide alike."""
    problems = _by_value(cards, "problem")
    problems.pop(None, None)
    if problems:
        text = "; ".join(f"on {name_ranks(ranks)}, {what}" for what, ranks in problems.items())
        raise refusal("nccl", text, sorted(rank for ranks in problems.values() for rank in ranks))
    for key, title in _MUST_MATCH.items():
        if len(values := _by_value(cards, key)) > 1:
            odd = [rank for rank, card in enumerate(cards) if card[key] != cards[0][key]]
            raise refusal("mismatch", f"the ranks differ in {title}: {_show(values)}", odd)
    if cards[0]["device"] == "cuda":
        _check_gpus(cards)
        return "nccl"
    together = len(_by_value(cards, "memory")) == 1
    if cards[0]["backend"] == "shm" and not together:
        text = (
            "backend 'shm' needs one host, network namespace and user, but the ranks are on "
            f"{_show(_by_value(cards, 'host'))}; use backend 'gloo'"
        )
        raise refusal("mismatch", text, [])
    return str(cards[0]["backend"] or ("shm" if together else "gloo"))


def _check_gpus(cards: Sequence[Card]) -> None:
    for name in _SHOULD_MATCH:
        if len(values := _by_value(cards, name)) > 1:
            _log.warning("the ranks differ in %s, which can hang NCCL: %s", name, _show(values))
    if all(c["shares_gpus"] and c["raw_version"] >= _FIRST_VERSION_THAT_SHARES_GPUS for c in cards):
        return
    holders = defaultdict(list)
    for rank, card in enumerate(cards):
        holders[card["gpu"], card["host_id"]].append(rank)
    for (gpu, _), ranks in holders.items():
        if len(ranks) > 1:
            text = (
                f"{name_ranks(ranks)} share GPU {gpu} on {cards[ranks[0]]['host']}; give each its "
                "own, or to share one, a different NCCL_HOSTID"
            )
            raise refusal("mismatch", text, ranks)


def _by_value(cards: Sequence[Card], key: str) -> dict[Any, list[int]]:
    values = defaultdict(list)
    for rank, card in enumerate(cards):
        values[card[key]].append(rank)
    return values


def _show(values: dict[Any, list[int]]) -> str:
    return "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in values.items())


def _memory_domain() -> str:
    """Equal where ranks can reach and trust each other's abstract Unix sockets."""
    return f"{lifetime.network()} {os.geteuid()}"
