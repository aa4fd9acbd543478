"""A communicator with a server's workers. Each of its calls is the other half of a request."""

from __future__ import annotations

import base64
import contextlib
import logging
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from stateless_pg._comm import Options, PyNcclCommunicator, require_library
from stateless_pg._core.arguments import MAX_WORLD_SIZE
from stateless_pg._core.deadline import PATIENCE, Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group import PeerMonitor
from stateless_pg._os.listening import listen
from stateless_pg.errors import StatelessError
from stateless_pg.integrations._http.client import Request, Server
from stateless_pg.integrations.vllm import _connect, _id_store
from stateless_pg.integrations.vllm._batches import Batch
from stateless_pg.integrations.vllm._layout import NO_LIMIT, Layout, layout_for

_log = logging.getLogger("stateless_pg.vllm")
_REPLACED = Cause("aborted", "another client in this process has connected to the server")
#: By URL, the one that connected last. A server has a communicator with that one alone.
_latest: weakref.WeakValueDictionary[str, WorkerGroup] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class StoreAddress:
    """With no host, the store is at the address by which this host reaches the server."""

    host: str | None
    port: int
    bind_host: str | None


class WorkerGroup:
    """One thread uses it, though any may `interrupt` it. A failure closes it."""

    def __init__(self, server: Server, options: Options, packed: bool | None) -> None:
        #: Chosen at each `open`, as another server may have taken the URL.
        self.layout = Layout.UNPACKED
        self._count = 0
        self._packed = packed
        self._server = server
        self._options = options
        self._monitor: PeerMonitor | None = None
        self._comm: PyNcclCommunicator | None = None
        self._request: Request | None = None

    @property
    def is_open(self) -> bool:
        """Whether the workers' communicator is this one's, as far as this process knows."""
        return self._comm is not None and _latest.get(self._server.url) is self

    @property
    def comm(self) -> PyNcclCommunicator:
        assert self._comm is not None
        return self._comm

    def check(self) -> None:
        self._server.check()
        if not self.is_open:
            raise Failure(_REPLACED)

    def open(self, store: StoreAddress | None) -> None:
        """Meet the workers through `store`, or with None by sending them the id."""
        self.close()
        server, seconds = self._server, self._options.seconds
        unique_id = bytes(require_library(self._options, 0).ncclGetUniqueId())
        asked = Request(server, "GET", "/get_world_size", seconds, patient=True)
        workers = asked.answer().get("world_size")  # over all data-parallel replicas
        if type(workers) is not int or not 0 < workers < MAX_WORLD_SIZE:
            text = f"the server gave {workers!r:.100} as its world size; is it vLLM?"
            raise Failure(Cause("rendezvous", text))
        self._count = workers
        if self._packed is not False:
            version = self._server.ask("/version", seconds).get("version")
            self.layout = layout_for(str(version), must_pack=bool(self._packed))
        packed = self.layout is not Layout.UNPACKED
        monitor = self._monitor = PeerMonitor(0, 1 + workers, server.url)
        server.check()  # in case `interrupt` came before there was a monitor to break
        info: dict[str, object] = {"rank_offset": 1, "world_size": 1 + workers, "packed": packed}
        if packed:
            info["packed_buffer_size_bytes"] = NO_LIMIT
        with contextlib.ExitStack() as until_joined:
            if store is None:
                info["nccl_unique_id_b64"] = base64.b64encode(unique_id).decode()
            else:
                deadline, own = Deadline(seconds), asked.local.numeric_host()
                listener = listen(store.bind_host or store.host or own, store.port, deadline)
                id_store = until_joined.enter_context(
                    contextlib.closing(_id_store.IdStore(listener))
                )
                id_store.post(unique_id, deadline)
                info |= {"master_address": store.host or own, "master_port": id_store.endpoint.port}
            _latest[server.url] = self
            with self._beside("/init_weight_transfer_engine", {"init_info": info}):
                self._comm = _connect.join(self._options, monitor, unique_id)
        self.wait_response()

    def send(self, batch: Batch) -> None:
        """Returns once the batch's memory is free. The workers load it while the next is made."""
        self.wait_response()
        comm = self.comm
        with self._beside("/update_weights", {"update_info": batch.update_info()}):
            for tensor in batch.broadcasts:
                comm.broadcast(tensor, 0)
            comm.synchronize()

    def wait_response(self) -> None:
        """Wait for the answer to the last request."""
        request, self._request = self._request, None
        try:
            if request:
                request.answer()
        except BaseException:
            self.close()
            raise

    def catch_up(self) -> None:
        """Hear what every worker has answered so far, and raise if that is an error.

        vLLM stops reading a call's replies at the first error, so each error can leave other
        workers' replies one call further behind. As many calls that do nothing bring them in.
        Errors that only another process heard cannot be counted.
        """
        server, errors = self._server, self._server.errors
        try:
            for _ in range(errors if self._count > 1 else 0):
                server.post("/collective_rpc", self._options.seconds, {"method": "check_health"})
        except Failure as failure:
            if failure.cause.kind != "aborted" or server.errors != errors:
                raise
            _log.warning("a worker's error may go unheard, as %s", failure.cause.text)

    def interrupt(self, cause: Cause) -> None:
        if monitor := self._monitor:
            monitor.fail(cause)

    def close(self) -> None:
        request, comm, self._request, self._comm = self._request, self._comm, None, None
        try:
            if request:
                request.close()
        finally:
            if comm:
                comm.destroy()

    @contextlib.contextmanager
    def _beside(self, route: str, body: object) -> Iterator[None]:
        """Run the block's collectives while a request is out. Its failure ends their wait."""
        assert self._monitor is not None
        monitor, seconds = self._monitor, self._options.seconds
        try:
            request = Request(self._server, "POST", route, seconds, body, on_failure=monitor.fail)
            self._request = request
            try:
                yield
            except (Failure, StatelessError) as error:
                own = error.cause if isinstance(error, Failure) else monitor.cause
                if own is None:
                    raise
                self._server.check()
                # The library may notice first that a worker has gone, but the server knows why.
                told = request.failure_within(0 if own.kind == "timeout" else PATIENCE)
                raise Failure(told._replace(ranks=own.ranks) if told else own) from None
        except BaseException:
            self.close()
            raise
