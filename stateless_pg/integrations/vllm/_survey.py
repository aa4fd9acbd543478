"""Which workers are behind each URL, and how they take weights.

A worker's rank is its server's `rank_offset`, plus its index among all the workers of its
data-parallel deployment. Under external or hybrid load balancing, a URL reaches only some of those.
"""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from stateless_pg._core.arguments import MAX_WORLD_SIZE
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._os.address import Endpoint
from stateless_pg._weights.summary import some
from stateless_pg.integrations._http.client import Server
from stateless_pg.integrations._http.fleet import Fleet

STOCK, PLUGIN = "nccl", "stateless_pg"


class Survey(NamedTuple):
    backend: str
    #: For each server, the indices of the workers that it reaches. Lower indices come first.
    workers: dict[Server, range]
    #: This host's end of its connection to each.
    own: list[Endpoint]

    def ranks(self, first: int) -> dict[Server, range]:
        """In this order no server's offset is below `first`, which vLLM would refuse."""
        ranks = {}
        for server, indices in self.workers.items():
            ranks[server] = range(first, first := first + len(indices))
        return ranks

    def offset(self, server: Server, ranks: range) -> int:
        return ranks.start - self.workers[server].start


class _Part(NamedTuple):
    """A URL's share of a deployment."""

    replicas: range
    of: int
    per_replica: int


def take(fleet: Fleet, backend: str | None) -> Survey:
    """It waits for the servers to start. `backend` is the one that the caller expects."""
    asked = fleet.await_start("/get_world_size")
    infos = fleet.ask("/server_info?config_format=json")
    parts, backends = {}, {}
    for request, info in zip(asked, infos, strict=True):
        server, total = request.server, request.content.get("world_size")
        if type(total) is not int or not 0 < total < MAX_WORLD_SIZE:
            text = f"the server gave {total!r:.100} as its world size; is it vLLM?"
            raise Failure(server.blame(Cause("rendezvous", text)))
        config = (info or {}).get("vllm_config")
        parts[server] = _part(config, total)
        backends[server] = _backend(server, config, backend)
    _require_whole(parts)
    if len(set(backends.values())) > 1:
        listed = some([f"{server.url} has {name!r}" for server, name in backends.items()])
        text = f"the servers differ in their weight-transfer backend: {listed}; make two clients"
        raise Failure(Cause("rendezvous", text))
    workers = {
        server: range(replicas.start * size, replicas.stop * size)
        for server, (replicas, _, size) in sorted(parts.items(), key=lambda e: e[1].replicas.start)
    }
    return Survey(backends[fleet.servers[0]], workers, [request.local for request in asked])


def _part(config: Any, total: int) -> _Part:
    match config:
        case {
            "parallel_config": {
                "data_parallel_size": int(size),
                "data_parallel_rank": int(first),
                "data_parallel_size_local": int(count),
            } as parallel
        } if size > 0 and any(
            parallel.get(f"data_parallel_{k}_lb") for k in ("external", "hybrid")
        ):
            return _Part(range(first, first + count), size, total // size)
    return _Part(range(1), 1, total)


def _backend(server: Server, config: Any, expected: str | None) -> str:
    match config:
        case {"weight_transfer_config": {"backend": str(name)}}:
            if name not in ((expected,) if expected else (STOCK, PLUGIN)):
                text = (
                    f"the server's weight-transfer backend is {name!r:.100}; start it with "
                    f'--weight-transfer-config \'{{"backend": "{expected or PLUGIN}"}}\''
                )
                raise Failure(server.blame(Cause("rendezvous", text)))
            return name
    return expected or STOCK


def _require_whole(parts: dict[Server, _Part]) -> None:
    """A replica that is left out would go on with the old weights, or stall the others."""
    for server, own in parts.items():
        alike = [part for part in parts.values() if part[1:] == own[1:]]
        counts = collections.Counter(index for part in alike for index in part.replicas)
        if missing := [
            str(index) for index in range(own.of) if counts[index] < max(counts.values())
        ]:
            text = (
                f"the server is one of {own.of} data-parallel replicas behind an outside load "
                f"balancer, and no URL reaches replica {some(missing)}; list all their URLs"
            )
            raise Failure(server.blame(Cause("rendezvous", text)))
