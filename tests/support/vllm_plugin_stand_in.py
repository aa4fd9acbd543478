"""Our plug-in, in workers that have as much of vLLM as it touches.

tests/peers runs it under vLLM's own worker code, and tests/engines in a real server.
"""

import functools
import logging
from types import SimpleNamespace

import torch

from benchmarks.stock_vllm import stand_in
from tests.support.engine_stand_in import Server
from tests.support.vllm_stand_in import FINISH, INIT, SHUTDOWN, START, UPDATE, Engine
from tests.support.vllm_weights import fingerprints


class Base:
    def __init__(self, parallel_config, device, model):
        self.parallel_config, self.device, self.model = parallel_config, device, model
        self.model_config = None

    def parse_update_info(self, info):
        return self.update_info_cls(**info)


class Model(torch.nn.Module):
    """What it was given counts as loaded once a reload has finished."""

    def __init__(self, engine, worker):
        super().__init__()
        self._engine, self._worker, self._pending = engine, worker, None

    def start(self):
        assert self._pending is None, "the last reload was never finished"
        self._pending = []

    def load_weights(self, pairs):
        assert "unknown" not in dict(pairs), "the model has no such parameter"
        self._pending += fingerprints(pairs)

    def finish(self, *settings):
        given, self._pending = self._pending, None
        self._engine.loaded[self._worker] = given
        assert self._engine.required <= {name for name, *_ in given}, "a parameter is missing"


class PluginEngine(Engine):
    def __init__(self, workers, version, config, find_device):
        chosen = {"weight_transfer_config": {"backend": "stateless_pg"}}
        super().__init__(workers, version, (config or {}) | chosen, find_device)
        stand_in("vllm.distributed.weight_transfer.base", WeightTransferEngine=Base)
        stand_in("vllm.logger", init_logger=logging.getLogger)
        names = "start_reload", "finish_reload"
        if version < "0.35":
            names = "initialize_layerwise_reload", "finalize_layerwise_reload"
        steps = dict(zip(names, (Model.start, Model.finish), strict=True))
        stand_in("vllm.model_executor.model_loader.reload", **steps)
        from stateless_pg.integrations.vllm import _plugin

        _plugin._PART_BYTES = 512
        self.plugins, self.erred = [], False
        for worker in range(workers):
            replica, rank = divmod(self.first + worker, self.per_replica)
            place = {"data_parallel_index": replica, "world_size": self.per_replica, "rank": rank}
            given = SimpleNamespace(**place), torch.device(self.device), Model(self, worker)
            self.plugins.append(_plugin.StatelessEngine(*given))

    def transfer(self, route, body):
        """After an error, several workers are out of step for good, as before vLLM 0.36."""
        assert not self.erred, "a stale reply was read"
        try:
            self._transfer(route, body)
        except Exception:
            self.erred = self.workers > 1
            raise

    def _transfer(self, route, body):
        if route == INIT:
            self._call("init_transfer_engine", self.plugins[0].init_info_cls(**body["init_info"]))
        elif route == SHUTDOWN:
            assert not self.active, "a weight update is active"
            self._call("shutdown")
        elif route == START:
            assert not self.active, "a weight update is already active"
            self._call("start_weight_update")
            self.active = True
        elif route == UPDATE:
            assert self.active
            self._call("update_weights", body["update_info"])
        elif route == FINISH:
            assert self.active, "called without a matching start"
            self._call("finish_weight_update")
            self.active = False

    def _call(self, method, *arguments):
        self.on_workers(lambda worker: getattr(self.plugins[worker], method)(*arguments))


class PluginStandIn(Server):
    """`loaded` gives only the last reload."""

    def __init__(
        self, crowd, workers=2, version="0.36.0", *, config=None, find_device=None, **options
    ):
        make = functools.partial(PluginEngine, workers, version, config, find_device)
        super().__init__(crowd, make, workers, **options)
