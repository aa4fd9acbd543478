"""`WeightClient`: a trainer's side of a vLLM server's weight updates."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import Literal, NoReturn

from torch.nn import Module

from stateless_pg._comm import Device, LibraryPath, Options, parse_device
from stateless_pg._core import arguments
from stateless_pg._core.call import Call
from stateless_pg._core.deadline import DEFAULT_TIMEOUT, SLICE, Deadline, Timeout, to_seconds
from stateless_pg._core.failure import FORKED, Cause, Failure
from stateless_pg._os import lifetime
from stateless_pg._os.address import parse_host, parse_port
from stateless_pg._weights.progress import Progress
from stateless_pg._weights.source import Source
from stateless_pg._weights.source_pass import SourcePass
from stateless_pg._weights.summary import Summary, Version, check_version
from stateless_pg.integrations._http.client import Server
from stateless_pg.integrations.vllm._batches import Batch, batches, checked
from stateless_pg.integrations.vllm._layout import ALIGNMENT
from stateless_pg.integrations.vllm._workers import StoreAddress, WorkerGroup

_log = logging.getLogger("stateless_pg.vllm")
_CLOSED = Cause("closed", "the client was closed in this process; make a new one")
_BUCKET_BYTES = 256 << 20
_FAREWELL_SECONDS = 5.0
_PAUSES = ("keep", "wait", "abort", None)
_SETTINGS = (
    'start vLLM with VLLM_SERVER_DEV_MODE=1 and --weight-transfer-config \'{"backend": "nccl"}\''
)
_ADVICE = {
    401: "pass the right api_key",
    403: "pass the right api_key",
    404: f"{_SETTINGS}, and give the server's root as the URL, without /v1",
}


class WeightClient:
    """Pushes weights to all the workers of the vLLM server at `url`, from `device`.

    It waits for the server to listen, and connects. `timeout` bounds each wait. `pause` is vLLM's
    mode for the requests that are running at a push; None leaves pausing and resuming to the
    caller. By default tensors are `packed` only for a release of vLLM whose layout is known.
    `rendezvous="store"` meets the workers at `host` and `port`, which default to this host's
    address toward the server and a free port, rather than by sending them a unique id.
    """

    def __init__(
        self,
        url: str,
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
    ) -> None:
        if pause not in _PAUSES:
            raise ValueError(f"pause must be 'keep', 'wait', 'abort' or None, not {pause!r}")
        if packed is not None and not isinstance(packed, bool):
            raise TypeError(f"packed must be True, False or None, not {packed!r}")
        self._pause = pause
        self._store = _store_address(rendezvous, host, port, bind_host)
        self._options = Options(parse_device(device), library_path, to_seconds(timeout))
        self._server = Server(url, api_key, _advice)
        self._workers = WorkerGroup(self._server, self._options, packed)
        self._label = f"the vLLM server at {self._server.url}"
        self._process = lifetime.identity()
        self._lock = threading.Lock()
        self._closed = False
        #: Whether the server still holds open an update that this client gave up on.
        self._abandoned = False
        #: Whether pausing is the caller's job, and the server can say if it was done.
        self._asks_if_paused = False
        with Call("WeightClient()", self._label):
            self._connect()

    def push(
        self,
        named_tensors: Source,
        *,
        bucket_bytes: int | None = None,
        version: Version = None,
        progress: bool = False,
        partial: bool = False,
    ) -> Summary:
        """Replace the server's weights with a module's, a mapping's or an iterable's.

        It returns once every worker has loaded them all. `version` becomes the server's
        `weight_version`. After a failure the server is left paused, perhaps with mixed weights:
        push again, which reconnects if need be. A source that may be only the rest of an
        iterator is refused, unless `partial`.
        """
        version, size = check_version(version), _bucket_size(bucket_bytes)
        with Call("push", self._label), self._turn():
            if not self._workers.is_open:
                self._connect()
            if self._asks_if_paused and self._is_paused() is False:
                raise ValueError(
                    "the server is not paused, so it could generate with half-loaded weights; "
                    "pause it or put it to sleep first, or do not pass pause=None"
                )
            layout = self._workers.layout
            source_pass = SourcePass(named_tensors, self._workers.comm, self._server.url, partial)
            pairs, manifest = checked(source_pass, layout, isinstance(named_tensors, Module))
            tracker = Progress(version, manifest, "push", progress)
            try:
                self._update(batches(pairs, manifest, layout, self._options.device, size), tracker)
                self._commit(version)
            except BaseException as error:
                try:
                    self._recover(error)
                finally:
                    source_pass.failed(error)
                raise
            finally:
                summary = tracker.close()
            source_pass.succeeded()
        return summary

    def close(self) -> None:
        """Free the communicator here and in the workers. It ends another thread's push."""
        if self._closed or self._process != lifetime.identity():
            return
        self._closed = True
        if not self._lock.acquire(False):  # the push closes the worker group on its way out
            self._server.hindrance = _CLOSED
            self._workers.interrupt(Cause("aborted", _CLOSED.text))
            return
        try:
            if self._workers.is_open and not self._abandoned:  # it is refused during an update
                seconds = min(self._options.seconds, _FAREWELL_SECONDS)
                self._server.post("/shutdown_weight_transfer_engine", seconds)
        except Failure as failure:
            _log.warning("%s may still hold its communicator: %s", self._label, failure)
        finally:
            self._workers.close()
            self._lock.release()

    def __enter__(self) -> WeightClient:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a WeightClient cannot be pickled or copied; make it where it is used")

    def __repr__(self) -> str:
        return f"<WeightClient for {self._server.url}, on {self._options.device}>"

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        if self._process != lifetime.identity():
            raise Failure(FORKED)
        deadline = Deadline(self._options.seconds)
        while not self._lock.acquire(timeout=SLICE):
            if self._closed:
                raise Failure(_CLOSED)
            if deadline.passed():
                text = f"timed out after {deadline.seconds:g} s behind another thread's push"
                raise Failure(Cause("timeout", text))
        try:
            if self._closed:
                raise Failure(_CLOSED)
            yield
        finally:
            self._lock.release()
            if self._closed and self._lock.acquire(False):
                try:
                    self._workers.close()
                finally:
                    self._lock.release()

    def _connect(self) -> None:
        try:
            self._workers.open(self._store)
        except Failure as failure:
            if failure.cause.kind != "aborted":
                raise
            raise Failure(failure.cause._replace(kind="rendezvous")) from None
        self._asks_if_paused = self._pause is None and self._is_paused() is not None

    def _is_paused(self) -> object:
        return self._server.ask("/is_paused", self._options.seconds).get("is_paused")

    def _update(self, source: Iterator[Batch], tracker: Progress) -> None:
        for batch in source:
            self._workers.check()
            if not tracker.tensors:  # only now, so a source that fails at once leaves the server be
                self._start()
            self._workers.send(batch)
            tracker.tensors += len(batch.names)
            tracker.moved(batch.nbytes)
        self._workers.wait_response()

    def _start(self) -> None:
        """The server starts no update while one is open, and has no way to cancel that one.

        So it is finished here, paused and with no version, just before it is overwritten. vLLM may
        refuse that, as weights are missing, but ends the update even so.
        """
        if self._pause:
            self._post(f"/pause?mode={self._pause}")
        # Where we know of it we do not wait to be refused, which puts the workers out of step.
        if self._abandoned or not self._post_unless("/start_weight_update", "already active"):
            _log.warning("%s was left in the middle of an update, which is replaced", self._label)
            self._post_unless("/finish_weight_update")
            self._post("/start_weight_update")
        self._abandoned = True  # until it is finished, or the server ends it

    def _commit(self, version: Version) -> None:
        self._workers.catch_up()
        self._workers.check()
        self._abandoned = False
        label = None if version is None else {"weight_version": str(version)}
        self._post("/finish_weight_update", label)
        self._workers.catch_up()
        if self._pause:
            self._post("/resume")

    def _recover(self, error: BaseException) -> None:
        """After an error of the source's own, the workers are still in step, and are kept."""
        if isinstance(error, Failure):
            self._abandoned = False
        elif isinstance(error, Exception):
            with contextlib.suppress(Failure):
                self._workers.wait_response()
            return
        self._workers.close()

    def _post(self, route: str, body: object = None) -> None:
        self._server.post(route, self._options.seconds, body)

    def _post_unless(self, route: str, excuse: str = "") -> bool:
        """Returns False if the server refuses, and says `excuse`."""
        try:
            self._post(route)
        except Failure as failure:
            if failure.cause.kind != "aborted" or excuse not in failure.cause.reason:
                raise
            return False
        return True


def _advice(status: int, said: str) -> str | None:
    if status < 400:
        return "give the URL of the vLLM server itself"
    return _SETTINGS if "weight_transfer_config" in said else _ADVICE.get(status)


def _bucket_size(bucket_bytes: int | None) -> int:
    size = (
        _BUCKET_BYTES if bucket_bytes is None else arguments.integer(bucket_bytes, "bucket_bytes")
    )
    if size < ALIGNMENT:
        raise ValueError(f"bucket_bytes must be at least {ALIGNMENT}, not {size}")
    return size - size % ALIGNMENT


def _store_address(
    rendezvous: str, host: str | None, port: int | str, bind_host: str | None
) -> StoreAddress | None:
    if rendezvous == "store":
        shown, bound = (each if each is None else parse_host(each) for each in (host, bind_host))
        if shown in ("0.0.0.0", "::"):
            shown, bound = None, bound or shown  # the workers cannot dial a wildcard
        return StoreAddress(shown, parse_port(port), bound)
    if rendezvous != "id":
        raise ValueError(f"rendezvous must be 'id' or 'store', not {rendezvous!r}")
    if host is not None or port != 0 or bind_host is not None:
        raise ValueError("host, port and bind_host place a store, so they need rendezvous='store'")
    return None
