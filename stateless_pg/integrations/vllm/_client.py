"""`WeightClient`: a trainer's side of vLLM's weight updates."""

from __future__ import annotations

import functools
from typing import Literal

from torch.distributed import ProcessGroup

from stateless_pg._comm import Device, LibraryPath, Options, parse_device, require_library
from stateless_pg._core.deadline import DEFAULT_TIMEOUT, Timeout, to_seconds
from stateless_pg._group import StatelessProcessGroup
from stateless_pg.integrations._engines.client import EngineClient
from stateless_pg.integrations._engines.link import Link
from stateless_pg.integrations._engines.place import Place
from stateless_pg.integrations._http.client import Manners, check_key
from stateless_pg.integrations._http.fleet import Fleet, Urls
from stateless_pg.integrations.vllm import _crew, _survey
from stateless_pg.integrations.vllm._plugin_link import PluginLink
from stateless_pg.integrations.vllm._routes import VllmRoutes, advice
from stateless_pg.integrations.vllm._stock_link import StockLink
from stateless_pg.integrations.vllm._survey import PLUGIN, STOCK


class WeightClient(EngineClient):
    """Pushes weights from `device` to all the workers of the vLLM server at `url`, or of a list.

    It waits for the servers to listen, asks which `backend` they have, and connects. `timeout`
    bounds each wait. `pause` is vLLM's mode for the requests that are running at a push; None
    leaves pausing and resuming to the caller.

    With this package's plug-in, every rank of the trainer's `group` may make a client and push its
    own shards. The workers meet them at `host` and `port`, which default to rank 0's address
    toward the servers and a free port.

    A stock server is sent a unique id, or with `rendezvous="store"` reads it at that address. By
    default its tensors are `packed` only for a release of vLLM whose layout is known.
    """

    def __init__(
        self,
        url: Urls,
        device: Device,
        library_path: LibraryPath = None,
        *,
        timeout: Timeout = DEFAULT_TIMEOUT,
        api_key: str | None = None,
        pause: Literal["keep", "wait", "abort"] | None = "keep",
        packed: bool | None = None,
        rendezvous: Literal["id", "store"] = "id",
        host: str | None = None,
        port: int | str = 0,
        bind_host: str | None = None,
        backend: Literal["stateless_pg", "nccl"] | None = None,
        group: StatelessProcessGroup | ProcessGroup | None = None,
    ) -> None:
        if pause not in ("keep", "wait", "abort", None):
            raise ValueError(f"pause must be 'keep', 'wait', 'abort' or None, not {pause!r}")
        if packed is not None and not isinstance(packed, bool):
            raise TypeError(f"packed must be True, False or None, not {packed!r}")
        if rendezvous not in ("id", "store"):
            raise ValueError(f"rendezvous must be 'id' or 'store', not {rendezvous!r}")
        if backend not in (PLUGIN, STOCK, None):
            raise ValueError(f"backend must be 'stateless_pg', 'nccl' or None, not {backend!r}")
        several = _crew.size_of(group) > 1
        if several and backend == STOCK:
            raise ValueError("a stock server takes one sender, so group needs the plug-in")
        self._place = Place.parse(host, port, bind_host)
        listens = rendezvous == "store" or backend == PLUGIN or group is not None
        if not listens and (host is not None or port != 0 or bind_host is not None):
            raise ValueError(
                "host, port and bind_host say where this process listens, so they need "
                "backend='stateless_pg', or for a stock server, rendezvous='store'"
            )
        self._backend, self._packed, self._by_store = backend, packed, rendezvous == "store"
        options = Options(parse_device(device), library_path, to_seconds(timeout))
        key = check_key(api_key, "api_key")
        fleet = Fleet(url, Manners({"GET": key, "POST": key}, advice), options.seconds)
        self._trainers = _crew.Trainers(group, options.seconds) if group and several else None
        super().__init__(VllmRoutes(fleet, pause), options)

    def _new_link(self) -> Link:
        fleet, options, place = self._fleet, self._options, self._place
        if self._trainers:
            later = functools.partial(_survey.take, fleet, PLUGIN)
            return PluginLink(fleet, options, self._trainers.new_crew(), place, later)
        require_library(options, 0)
        survey = _survey.take(fleet, self._backend)
        if survey.backend == PLUGIN:
            return PluginLink(fleet, options, _crew.Crew(), place, lambda: survey)
        return StockLink(fleet, options, survey, self._packed, place if self._by_store else None)

    def _release(self) -> None:
        try:
            super()._release()
        finally:
            if self._trainers:
                self._trainers.close()
