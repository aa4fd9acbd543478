"""`WeightClient`: a trainer's side of SGLang's weight updates."""

from __future__ import annotations

from typing import Literal

from stateless_pg._comm import Device, LibraryPath, Options, parse_device
from stateless_pg._core.deadline import DEFAULT_TIMEOUT, Timeout, to_seconds
from stateless_pg.integrations._engines.client import EngineClient
from stateless_pg.integrations._engines.link import Link
from stateless_pg.integrations._engines.place import Place
from stateless_pg.integrations._http.client import Manners, check_key
from stateless_pg.integrations._http.fleet import Fleet, Urls
from stateless_pg.integrations.sglang._gloo_link import GlooLink
from stateless_pg.integrations.sglang._nccl_link import NcclLink
from stateless_pg.integrations.sglang._routes import SglangRoutes, advice

_LINKS = {"cpu": GlooLink, "cuda": NcclLink}


class WeightClient(EngineClient):
    """Pushes weights from `device` to all the workers of the SGLang server at `url`, or of a list.

    It waits for the servers to listen, and connects: by NCCL from a GPU, or by Gloo from the CPU.
    `timeout` bounds each wait. `api_key` and `admin_api_key` are the server's, and if it has only
    one, either will do. At a push, `pause="keep"` has running requests recomputed, and "abort"
    drops them; None leaves pausing and resuming to the caller. The workers meet this process at
    `host` and `port`, which default to its address toward the servers and a free port.
    """

    def __init__(
        self,
        url: Urls,
        device: Device,
        library_path: LibraryPath = None,
        *,
        timeout: Timeout = DEFAULT_TIMEOUT,
        api_key: str | None = None,
        admin_api_key: str | None = None,
        pause: Literal["keep", "retract", "abort"] | None = "keep",
        host: str | None = None,
        port: int | str = 0,
        bind_host: str | None = None,
    ) -> None:
        if pause not in ("keep", "retract", "abort", None):
            raise ValueError(
                f"pause must be 'keep' (SGLang's 'retract'), 'abort' or None, not {pause!r}; "
                "SGLang cannot wait for running requests, and in place they keep a stale cache"
            )
        self._place = Place.parse(host, port, bind_host)
        options = Options(parse_device(device), library_path, to_seconds(timeout))
        key, admin = check_key(api_key, "api_key"), check_key(admin_api_key, "admin_api_key")
        manners = Manners({"GET": key or admin, "POST": admin or key}, advice)
        super().__init__(SglangRoutes(Fleet(url, manners, options.seconds), pause), options)

    def _new_link(self) -> Link:
        return _LINKS[self._options.device.type](self._fleet, self._options, self._place)
