"""Our NCCL communicator, among workers that run torch's."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence

from torch import Tensor

from stateless_pg._comm import Options, communicator_from_id, require_library
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._store.hosted import HostedStore
from stateless_pg.integrations._engines.place import Place
from stateless_pg.integrations._http.fleet import Fleet
from stateless_pg.integrations.sglang._link import SglangLink

#: torch starts a larger group from several ids.
_MOST_RANKS = 128

_log = logging.getLogger("stateless_pg.sglang")


class NcclLink(SglangLink):
    backend = "nccl"

    def __init__(self, fleet: Fleet, options: Options, place: Place) -> None:
        super().__init__(fleet, options, place)
        self._id = require_library(options, 0).ncclGetUniqueId()
        if options.device.type == "cuda" and os.environ.get("NCCL_CUMEM_ENABLE") != "0":
            _log.warning(
                "SGLang runs with NCCL_CUMEM_ENABLE=0 unless it is told otherwise, and NCCL can "
                "hang if the ranks differ; set the same here, before this process first uses NCCL"
            )

    def _prepare(self, store: HostedStore) -> None:
        """torch has two NCCL backends, and each looks for the id under a key of its own."""
        if (size := self._monitor.world_size) > _MOST_RANKS:
            text = (
                f"the servers have {size - 1} workers, and one client reaches at most "
                f"{_MOST_RANKS - 1} by NCCL; share the URLs among several clients"
            )
            raise Failure(Cause("rendezvous", text))
        for key in ("0", f"{self._name}/nccl_storekey_0"):
            store.set(self._prefix("cuda") + key, bytes(self._id))

    def _join(self, store: HostedStore, ip: str) -> None:
        """torch starts NCCL only at the first broadcast."""

    def _broadcast(self, tensors: Sequence[Tensor]) -> None:
        if self.comm is None:
            self.comm = communicator_from_id(self._options, self._monitor, self._id)
        super()._broadcast(tensors)
