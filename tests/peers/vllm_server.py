"""A vLLM server without a model or a GPU, made of vLLM's own code as far as that will run.

Unmodified, from the wheel: the HTTP routes, the request classes, the weight-update methods of
`AsyncLLM` and of the GPU worker, the factory that finds our plug-in, the NCCL transfer engine, the
unpacking, the later releases' check that an update is complete, the group and the communicator.
Ours: the pipes from the front end to the workers, a model that records what it is given, and CUDA's
streams and events, which have nothing to do on the host library.
"""

import ast
import asyncio
import contextlib
import fnmatch
import http.client
import json
import multiprocessing
import socket
import sys
from types import SimpleNamespace
from typing import Literal
from unittest import mock

import torch

import stateless_pg_vllm
from benchmarks import stock_vllm
from benchmarks.stock_vllm import FOLDER, load, run, source, stand_in
from stateless_pg import host_library_path
from tests.support import DEADLINE, HOST
from tests.support.vllm_weights import fingerprints

CPU = torch.device("cpu")
VERSIONS = ("0.33.0", "0.35.0", "0.36.0")
WHEELS = FOLDER / "engines"
TRANSFER = "vllm.distributed.weight_transfer"


def nothing(*args, **kwargs):
    """CUDA's part, or that of a model's layers."""


def no_context(*args, **kwargs):
    return contextlib.nullcontext()


def load_transfer(version):
    """vLLM's communicator module, with its transfer modules imported beside it."""
    sys.path.insert(0, str(FOLDER / "server"))
    if version == "0.36.0":
        stock_vllm.FOLDER = WHEELS
    pynccl = load(CPU, version)
    sys.modules[f"{pynccl.__name__}_wrapper"].find_nccl_library = host_library_path
    _without_cuda()
    pynccl.current_stream = torch.cuda.current_stream
    stand_in("vllm.utils.nccl", unpinned_nccl_env=no_context)
    stand_in("vllm.config.parallel", ParallelConfig=object)
    stand_in("vllm.config.weight_transfer", WeightTransferConfig=object)
    loader = "vllm.model_executor.model_loader"
    stand_in(f"{loader}.mtp_validation", disable_mtp_completeness_check=no_context)
    reloading = "start_reload finish_reload plan_loads load_planned check_plannable"
    reloading += " initialize_layerwise_reload finalize_layerwise_reload"
    reload = stand_in(f"{loader}.reload", **dict.fromkeys(reloading.split(), nothing))
    if version == "0.33.0":
        del reload.start_reload, reload.finish_reload
    else:
        reload.start_reload, reload.finish_reload = _completeness_check(loader, version)
    run("vllm.utils.math_utils", version)
    for name in ("base", "packed_tensor", "nccl_common", "nccl_engine", "factory"):
        run(f"{TRANSFER}.{name}", version)
    return pynccl


def _completeness_check(loader, version):
    """What to call at an update's start and at its end. The rest of reloading needs a model."""
    wanted = ("track_loaded_params", "_check_update_complete")
    tree = ast.parse(source(f"{loader}.reload.direct", version))
    tree.body = [node for node in tree.body if getattr(node, "name", None) in wanted]
    names = {"torch": torch, "ModelConfig": object, "fnmatchcase": fnmatch.fnmatchcase}
    exec(compile(tree, "direct", "exec"), names)
    track, check = (names[name] for name in wanted)
    return track, lambda model, config, device: check(model, config)


def _without_cuda():
    waits = "synchronize wait_stream wait_event record"
    members = dict.fromkeys(["__init__", *waits.split()], nothing)
    members |= {"cuda_stream": 0, "native_handle": 0, "device": CPU}
    torch.cuda.Stream = torch.Stream = torch.Event = type("Idle", (), members)
    idle = torch.cuda.Stream()
    torch.cuda.current_stream = torch.accelerator.current_stream = lambda *a: idle
    torch.cuda.stream = no_context
    torch.accelerator.current_device_index = lambda: "cpu"
    torch.accelerator.synchronize = torch.accelerator.empty_cache = nothing
    torch.Tensor.record_stream = nothing


def weight_methods(module, name, version, **names):
    """The methods of a class that concern weight updates. The rest of it needs all of vLLM."""
    tree = ast.parse(source(module, version))
    (found,) = [node for node in tree.body if getattr(node, "name", None) == name]
    words = ("weight_transfer", "weight_update", "update_weight", "check_health")
    found.body = [node for node in found.body if any(w in getattr(node, "name", "") for w in words)]
    found.bases, tree.body = [], [found]
    exec(compile(tree, module, "exec"), names)
    return names[name]


class Recorder(torch.nn.Module):
    def __init__(self, required):
        super().__init__()
        self.loaded, self._required_params = [], required

    def load_weights(self, pairs):
        for name, tensor in pairs:
            if name == "unknown":
                raise KeyError("the model has no parameter named 'unknown'")
            self.loaded += fingerprints([(name, tensor)])
        return {name for name, _ in pairs}


def work(pipe, version, replica, rank, per_replica, required, backend):
    """One worker's process."""
    load_transfer(version)
    contexts = ("set_current_vllm_config", "kv_cache_lent_for_weight_update")
    worker = weight_methods(
        "vllm.v1.worker.gpu_worker", "Worker", version, **dict.fromkeys(contexts, no_context)
    )()
    parallel = SimpleNamespace(data_parallel_index=replica, world_size=per_replica, rank=rank)
    config = SimpleNamespace(parallel_config=parallel, model_config=None, speculative_config=None)
    model = Recorder(required)
    stateless_pg_vllm.register()
    factory = sys.modules[f"{TRANSFER}.factory"].WeightTransferEngineFactory
    vars(worker).update(
        vllm_config=config,
        weight_transfer_engine=factory.create_engine(
            SimpleNamespace(backend=backend), config, CPU, model
        ),
        model_runner=mock.Mock(),
        _weight_update_active=False,
        _weight_update_is_draft=False,
        _incomplete_weight_updates=set(),
        _weight_update_kv_cache_loan=contextlib.ExitStack(),
        _kv_cache_reclaimable=False,
    )

    def report():
        loaded, model.loaded = model.loaded, []
        return loaded

    worker.report = report
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send((None, getattr(worker, method)(**arguments)))
        except Exception as error:
            pipe.send((repr(error), None))


def serve(listener, version, shown_version, pipes, per_replica, backend):
    """The front end's process."""
    load_transfer(version)
    import fastapi
    import uvicorn

    stand_in("vllm.engine.protocol", EngineClient=object)
    stand_in("vllm.v1.engine", PauseMode=Literal["abort", "wait", "keep"])
    run("vllm.entrypoints.rl.online.metrics", version)
    routes = run("vllm.entrypoints.rl.online.api_router", version)
    names = vars(sys.modules[f"{TRANSFER}.base"])
    state = SimpleNamespace(paused=False, version=None)

    class Engine(weight_methods("vllm.v1.engine.async_llm", "AsyncLLM", version, **names)):
        vllm_config = SimpleNamespace(
            parallel_config=SimpleNamespace(world_size=per_replica, world_size_across_dp=len(pipes))
        )

        async def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
            def call():
                for pipe in pipes:
                    pipe.send((method, kwargs or {}))
                return [pipe.recv() for pipe in pipes]

            async with one_at_a_time:
                errors, results = zip(*await asyncio.to_thread(call), strict=True)
            if error := next(filter(None, errors), None):
                raise RuntimeError(f"Worker failed with error {error}")
            return results

        async def pause_generation(self, mode, clear_cache):
            state.paused = True

        async def resume_generation(self):
            state.paused = False

        async def is_paused(self):
            return state.paused

        async def update_weight_version(self, new_version):
            state.version = new_version

        async def get_weight_version(self):
            return state.version

    one_at_a_time = asyncio.Lock()
    app = fastapi.FastAPI()
    app.state.engine_client = Engine()
    app.include_router(routes.router)
    app.include_router(run("vllm.entrypoints.serve.dev.rpc.api_router", version).router)

    @app.exception_handler(RuntimeError)
    def explain(request, error):
        return fastapi.responses.JSONResponse({"error": {"message": str(error)}}, 500)

    @app.get("/version")
    def show_version():
        return {"version": shown_version or version}

    @app.get("/server_info")
    def show_config():
        return {"vllm_config": {"weight_transfer_config": {"backend": backend}}}

    @app.get("/report")
    async def report():
        return [list(map(digest, each)) for each in await Engine().collective_rpc("report")]

    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def digest(fingerprint):
    name, dtype, shape, raw = fingerprint
    return [name, str(dtype), list(shape), raw.hex()]


class Front:
    def listen(self, crowd, serve, *arguments):
        with socket.create_server((HOST, 0)) as listener:
            self.port = listener.getsockname()[1]
            self.front = crowd.start(serve, listener, *arguments)
        self.url = f"http://{HOST}:{self.port}"

    def get(self, route, method="GET"):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, DEADLINE)) as web:
            web.request(method, route)
            return json.load(web.getresponse())

    def assert_loaded(self, weights):
        """Each worker got just these since the last look, in order and bit for bit."""
        expected = list(map(digest, fingerprints(weights.items())))
        assert self.get("/report") == [expected] * len(self.workers)


class StockServer(Front):
    """Starts the processes, which end with `crowd`."""

    def __init__(
        self,
        crowd,
        version,
        replicas=1,
        per_replica=1,
        shown_version=None,
        required=None,
        backend="nccl",
    ):
        self.workers, pipes = [], []
        for replica in range(replicas):
            for rank in range(per_replica):
                ours, theirs = multiprocessing.Pipe()
                place = replica, rank, per_replica
                self.workers.append(crowd.start(work, theirs, version, *place, required, backend))
                theirs.close()
                pipes.append(crowd.enter_context(ours))
        self.listen(crowd, serve, version, shown_version, pipes, per_replica, backend)
