"""A communicator with the workers of vLLM's own `nccl` backend."""

from __future__ import annotations

import base64
import contextlib
import weakref

from stateless_pg._comm import Options, require_library
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group import PeerMonitor
from stateless_pg._os.listening import listen
from stateless_pg.integrations._engines.batches import Batch, Layout
from stateless_pg.integrations._engines.broadcasts import BroadcastLink
from stateless_pg.integrations._engines.link import Link
from stateless_pg.integrations._engines.place import Place
from stateless_pg.integrations._http.fleet import Fleet
from stateless_pg.integrations.vllm import _connect, _id_store
from stateless_pg.integrations.vllm._layout import NO_LIMIT, layout_for
from stateless_pg.integrations.vllm._routes import INIT, SHUTDOWN, UPDATE
from stateless_pg.integrations.vllm._survey import Survey

_REPLACED = Cause("aborted", "another client in this process has connected to the server")
#: By URL, the one that connected last. A server has a communicator with that one alone.
_latest: weakref.WeakValueDictionary[str, StockLink] = weakref.WeakValueDictionary()


class StockLink(BroadcastLink):
    def __init__(
        self,
        fleet: Fleet,
        options: Options,
        survey: Survey,
        packed: bool | None,
        store: Place | None,
    ) -> None:
        """It meets the workers through a `store`, or with None by sending them the id."""
        super().__init__(fleet, options)
        self.layout = Layout.UNPACKED
        self._survey, self._packed, self._store = survey, packed, store

    def open(self) -> None:
        fleet, survey, store = self._fleet, self._survey, self._store
        unique_id = bytes(require_library(self._options, 0).ncclGetUniqueId())
        if self._packed is not False:
            versions = [str((said or {}).get("version")) for said in fleet.ask("/version")]
            self.layout = layout_for(versions, must_pack=bool(self._packed))
        self.ranks = survey.ranks(1)
        size, packed = 1 + sum(map(len, self.ranks.values())), self.layout is not Layout.UNPACKED
        monitor = self._watch(PeerMonitor(0, size, fleet.urls[0]))
        info: dict[str, object] = {"world_size": size, "packed": packed}
        if packed:
            info["packed_buffer_size_bytes"] = NO_LIMIT
        with contextlib.ExitStack() as until_joined:
            if store is None:
                info["nccl_unique_id_b64"] = base64.b64encode(unique_id).decode()
            else:
                deadline, (shown, bound) = Deadline(fleet.seconds), store.hosts(survey.own)
                id_store = _id_store.IdStore(listen(bound, store.port, deadline))
                until_joined.callback(id_store.close)
                id_store.post(unique_id, deadline)
                info |= {"master_address": shown, "master_port": id_store.endpoint.port}
            bodies = {
                server: {"init_info": info | {"rank_offset": survey.offset(server, ranks)}}
                for server, ranks in self.ranks.items()
            }
            _latest.update(dict.fromkeys(fleet.urls, self))
            with self._beside(INIT, bodies):
                self.comm = _connect.join(self._options, monitor, unique_id)
        self.wait_response()

    @property
    def is_usable(self) -> bool:
        """Whether the workers' communicator is this one's, as far as this process knows."""
        return self.is_open and all(_latest.get(url) is self for url in self._fleet.urls)

    def check(self) -> None:
        super().check()
        if not self.is_usable:
            raise Failure(_REPLACED)

    def follow(self, earlier: Link) -> None:
        self.abandoned, self.spoiled = earlier.abandoned, earlier.spoiled

    def failed(self, error: BaseException) -> None:
        """A worker's error ends the update without finishing it.

        Its layers would then count the old tensors toward the next update, and skip new ones.
        """
        if isinstance(error, Failure):
            self.abandoned, self.spoiled = [], self.spoiled or bool(self.abandoned)
        super().failed(error)

    def farewell(self, seconds: float) -> None:
        if self.is_open and not self.abandoned:  # it is refused during an update
            ours = [server for server in self._fleet.servers if _latest.get(server.url) is self]
            self._fleet.post(SHUTDOWN, to=ours, seconds=seconds)

    def _announcement(self, batch: Batch) -> tuple[str, object]:
        info = {"names": batch.names, "dtype_names": batch.dtype_names, "shapes": batch.shapes}
        return UPDATE, {"update_info": info}
