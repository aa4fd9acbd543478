"""SGLang's requests around a transfer."""

from __future__ import annotations

from stateless_pg._weights.summary import Version
from stateless_pg.integrations._engines.client import Routes
from stateless_pg.integrations._engines.link import Link
from stateless_pg.integrations._http.client import Server

_ADVICE = {
    401: "pass the server's --admin-api-key as admin_api_key, and its --api-key as api_key",
    403: (
        "SGLang takes weights only if it was started with --admin-api-key, so restart it with one, "
        "and pass that as admin_api_key"
    ),
    404: "give the root URL of an SGLang server, 0.5.23 or newer, and not that of a router",
}


class SglangRoutes(Routes):
    engine = "SGLang"
    start_route = "/begin_weight_update"
    finish_route = "/end_weight_update"
    already_open = "already open"
    empty: object = {}

    def running(self) -> list[Server]:
        """A server that is paused answers that it is not ready."""
        answers = zip(self.fleet.servers, self.fleet.ask("/ready", plain=True), strict=True)
        return [server for server, said in answers if said is not None]

    def pause(self) -> None:
        mode = "abort" if self.pause_mode == "abort" else "retract"
        self.fleet.post("/pause_generation", {"mode": mode})

    def commit(self, link: Link, version: Version) -> None:
        """The last bucket could carry the flush and the version, but the end may yet fail."""
        link.check()
        link.abandoned = []
        self.fleet.post(self.finish_route, {})
        self.fleet.post("/flush_cache", plain=True)
        if version is not None:
            label = {"new_version": str(version), "abort_all_requests": False}
            self.fleet.post("/update_weight_version", label)

    def resume(self) -> None:
        self.fleet.post("/continue_generation", {})


def advice(status: int, said: str) -> str | None:
    return "give the URL of the SGLang server itself" if status < 400 else _ADVICE.get(status)
