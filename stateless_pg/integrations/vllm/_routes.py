"""vLLM's requests around a transfer."""

from __future__ import annotations

from stateless_pg._core.failure import Failure
from stateless_pg._weights.summary import Version
from stateless_pg.integrations._engines.client import Routes
from stateless_pg.integrations._engines.link import Link
from stateless_pg.integrations._http.client import Server

INIT, SHUTDOWN = "/init_weight_transfer_engine", "/shutdown_weight_transfer_engine"
UPDATE = "/update_weights"

_SETTINGS = (
    "start vLLM with VLLM_SERVER_DEV_MODE=1 and "
    """--weight-transfer-config '{"backend": "stateless_pg"}', or "nccl" for a stock server"""
)
_ADVICE = {
    401: "pass the right api_key",
    403: "pass the right api_key",
    404: f"{_SETTINGS}, and give the server's root as the URL",
}


class VllmRoutes(Routes):
    engine = "vLLM"
    start_route = "/start_weight_update"
    finish_route = "/finish_weight_update"
    already_open = "already active"

    def running(self) -> list[Server]:
        answers = zip(self.fleet.servers, self.fleet.ask("/is_paused"), strict=True)
        return [server for server, said in answers if said and said.get("is_paused") is False]

    def pause(self) -> None:
        self.fleet.post(f"/pause?mode={self.pause_mode}")

    def commit(self, link: Link, version: Version) -> None:
        self._catch_up(link)
        link.check()
        link.abandoned = []
        label = None if version is None else {"weight_version": str(version)}
        self.fleet.post(self.finish_route, label)
        self._catch_up(link)

    def resume(self) -> None:
        self.fleet.post("/resume")

    def _catch_up(self, link: Link) -> None:
        """Hear what every worker has answered so far, and raise if that is an error.

        Before 0.36, vLLM stops reading a call's replies at the first error, so each error can leave
        other workers' replies one call further behind. As many calls that do nothing bring them in.
        Errors that only another process heard cannot be counted.
        """
        owed = {server: server.errors for server, ranks in link.ranks.items() if len(ranks) > 1}
        try:
            for turn in range(max(owed.values(), default=0)):
                behind = [server for server, errors in owed.items() if errors > turn]
                self.fleet.post("/collective_rpc", {"method": "check_health"}, to=behind)
        except Failure as failure:
            if failure.cause.kind != "aborted" or any(s.errors != n for s, n in owed.items()):
                raise
            self.log.warning("a worker's error may go unheard, as %s", failure.cause.text)


def advice(status: int, said: str) -> str | None:
    if status < 400:
        return "give the URL of the vLLM server itself"
    if "Invalid init_info" in said:
        return "pass backend= as the server has it, and use one version of stateless-pg on both"
    return _SETTINGS if "weight_transfer_config" in said else _ADVICE.get(status)
