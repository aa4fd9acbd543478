"""A communicator with a server's workers. Each of its calls is the other half of a request."""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from stateless_pg._comm.backends.base import PATIENCE
from stateless_pg._comm.communicator import PyNcclCommunicator
from stateless_pg._comm.link import Link
from stateless_pg._comm.startup import Setup
from stateless_pg._group.cause import Cause, Failure
from stateless_pg._group.deadline import Deadline
from stateless_pg._group.server import listen
from stateless_pg._group.wire import MAX_WORLD_SIZE
from stateless_pg.errors import StatelessError
from stateless_pg.integrations.vllm import _connect, _store
from stateless_pg.integrations.vllm._batches import Batch
from stateless_pg.integrations.vllm._http import Request, Server
from stateless_pg.integrations.vllm._layout import NO_LIMIT, Layout, layout_for


@dataclass(frozen=True)
class StoreAddress:
    """With no host, the store is at the address by which this host reaches the server."""

    host: str | None
    port: int
    bind_host: str | None


class Channel:
    """One thread uses it, though any may `interrupt` it. A failure closes it."""

    def __init__(self, server: Server, setup: Setup, packed: bool | None) -> None:
        #: Chosen at each `open`, as another server may have taken the URL.
        self.layout = Layout.UNPACKED
        self._packed = packed
        self._server = server
        self._setup = setup
        self._link: Link | None = None
        self._comm: PyNcclCommunicator | None = None
        self._request: Request | None = None

    @property
    def is_open(self) -> bool:
        return self._comm is not None

    def open(self, store: StoreAddress | None) -> None:
        """Meet the workers through `store`, or with None by sending them the id."""
        server, seconds = self._server, self._setup.seconds
        unique_id = _connect.new_id(self._setup, 0)
        assert unique_id is not None
        asked = Request(server, "GET", "/get_world_size", seconds, patient=True)
        workers = asked.answer().get("world_size")  # over all data-parallel replicas
        if type(workers) is not int or not 0 < workers < MAX_WORLD_SIZE:
            text = f"the server gave {workers!r:.100} as its world size; is it vLLM?"
            raise Failure(Cause("rendezvous", text))
        if self._packed is not False:
            self.layout = layout_for(self._server_version(), must_pack=bool(self._packed))
        packed = self.layout is not Layout.UNPACKED
        link = self._link = Link(0, 1 + workers, server.url)
        server.check()  # in case `interrupt` came before there was a link to break
        info: dict[str, object] = {"rank_offset": 1, "world_size": 1 + workers, "packed": packed}
        if packed:
            info["packed_buffer_size_bytes"] = NO_LIMIT
        with contextlib.ExitStack() as until_joined:
            if store is None:
                info["nccl_unique_id_b64"] = base64.b64encode(unique_id).decode()
            else:
                deadline, own = Deadline(seconds), asked.local.numeric_host()
                listener = listen(store.bind_host or store.host or own, store.port, deadline)
                board = until_joined.enter_context(contextlib.closing(_store.Noticeboard(listener)))
                board.post(unique_id, deadline)
                info |= {"master_address": store.host or own, "master_port": board.endpoint.port}
            with self._beside("/init_weight_transfer_engine", {"init_info": info}):
                self._comm = _connect.join(self._setup, link, unique_id)
        self.settle()

    def send(self, batch: Batch) -> None:
        """Returns once the batch's memory is free. The workers load it while the next is made."""
        self.settle()
        comm = self._comm
        assert comm is not None
        with self._beside("/update_weights", {"update_info": batch.update_info()}):
            for tensor in batch.broadcasts:
                comm.broadcast(tensor, 0)
            comm.synchronize()

    def settle(self) -> None:
        """Wait for the answer to the last request."""
        request, self._request = self._request, None
        try:
            if request:
                request.answer()
        except BaseException:
            self.close()
            raise

    def interrupt(self, cause: Cause) -> None:
        if link := self._link:
            link.line.fail(cause)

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
        assert self._link is not None
        line, seconds = self._link.line, self._setup.seconds
        try:
            request = Request(self._server, "POST", route, seconds, body, on_failure=line.fail)
            self._request = request
            try:
                yield
            except (Failure, StatelessError) as error:
                own = error.cause if isinstance(error, Failure) else line.cause
                if own is None:
                    raise
                self._server.check()
                # The library may notice first that a worker has gone, but the server knows why.
                told = request.failure_within(0 if own.kind == "timeout" else PATIENCE)
                raise Failure(told._replace(ranks=own.ranks) if told else own) from None
        except BaseException:
            self.close()
            raise

    def _server_version(self) -> str:
        try:
            answer = Request(self._server, "GET", "/version", self._setup.seconds).answer()
        except Failure as failure:
            if failure.cause.kind != "aborted":
                raise
            return ""
        return str(answer.get("version"))
