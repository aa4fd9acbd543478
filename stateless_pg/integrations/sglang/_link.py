"""A torch process group with SGLang's workers, of which this side makes only the backend.

Each connection has a name of its own, so the clients of one server never share a group.
"""

from __future__ import annotations

import abc
import secrets

from stateless_pg._comm import Options
from stateless_pg._core.arguments import MAX_WORLD_SIZE
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group import PeerMonitor
from stateless_pg._os.listening import listen
from stateless_pg._store.hosted import HostedStore
from stateless_pg.integrations._engines.batches import Batch, Layout
from stateless_pg.integrations._engines.broadcasts import BroadcastLink
from stateless_pg.integrations._engines.link import Link
from stateless_pg.integrations._engines.place import Place
from stateless_pg.integrations._http.client import Request
from stateless_pg.integrations._http.fleet import Fleet

_DESTROY = "/destroy_weights_update_group"


class SglangLink(BroadcastLink):
    layout = Layout.FLAT
    backend: str

    def __init__(self, fleet: Fleet, options: Options, place: Place) -> None:
        super().__init__(fleet, options)
        self._name = f"stateless_pg_{secrets.token_hex(8)}"
        self._place = place
        self._store: HostedStore | None = None
        #: The groups that the workers may hold: this one once it is made, and failed ones.
        self._held: list[str] = []

    def _prepare(self, store: HostedStore) -> None:
        """Before the workers are asked to join."""

    @abc.abstractmethod
    def _join(self, store: HostedStore, ip: str) -> None:
        """While they do. `ip` is this host's address on the way to them."""

    def open(self) -> None:
        fleet, size = self._fleet, 1
        asked = fleet.await_start("/server_info")
        for request in asked:
            self.ranks[request.server] = range(size, size := size + _workers(request))
        self._watch(PeerMonitor(0, size, fleet.urls[0]))
        self.farewell(fleet.seconds)
        # This tries the key. If one server refused to join, the others would wait for it.
        fleet.post(_DESTROY, {"group_name": self._name}, excuse="does not exist")
        own, deadline = [request.local for request in asked], Deadline(fleet.seconds)
        shown, bound = self._place.hosts(own)
        listener = listen(bound, self._place.port, deadline)
        store = self._store = HostedStore(listener, deadline, self.check)
        self._prepare(store)
        info = {
            "master_address": shown,
            "master_port": store.endpoint.port,
            "world_size": size,
            "group_name": self._name,
            "backend": self.backend,
        }
        bodies = {server: info | {"rank_offset": r.start} for server, r in self.ranks.items()}
        self._held.append(self._name)
        with self._beside("/init_weights_update_group", bodies):
            ends = own if store.endpoint.is_wildcard else [store.endpoint]
            self._join(store, min(ends, key=lambda end: end.is_loopback).numeric_host())
        self.wait_response()

    def follow(self, earlier: Link) -> None:
        assert isinstance(earlier, SglangLink)
        self._held = earlier._held  # noqa: SLF001

    def farewell(self, seconds: float) -> None:
        while self._held:
            body = {"group_name": self._held[-1]}
            self._fleet.post(_DESTROY, body, excuse="", seconds=seconds)
            self._held.pop()

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._store:
                self._store.close()

    def _prefix(self, device: str) -> str:
        """Of a backend's keys. SGLang adds the name to them, and then torch does."""
        return f"{self._name}/{self._name}//{device}//"

    def _announcement(self, batch: Batch) -> tuple[str, object]:
        return "/update_weights_from_distributed", {
            "names": batch.names,
            "dtypes": batch.dtype_names,
            "shapes": batch.shapes,
            "group_name": self._name,
            "load_format": "flattened_bucket",
            "flush_cache": False,
        }


def _workers(request: Request) -> int:
    """A worker's rank is the offset plus its tensor-parallel rank, so no two may share that."""
    info = request.content
    count = info.get("tp_size")
    if type(count) is not int or not 0 < count < MAX_WORLD_SIZE:
        text = f"the server gave {count!r:.100} as its tp_size; is it SGLang, and not a router?"
    elif info.get("pp_size", 1) != 1:
        text = "SGLang gives its pipeline stages the same ranks, so it needs --pp-size 1"
    elif info.get("dp_size", 1) != 1 and not info.get("enable_dp_attention"):
        text = (
            "SGLang takes no weights with --dp-size above 1; start a server for each replica, "
            "and pass a list of their URLs"
        )
    else:
        return count
    raise Failure(request.server.blame(Cause("rendezvous", text)))
