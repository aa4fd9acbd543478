"""An SGLang server without a model, made of SGLang's own code as far as that will run.

Unmodified, from the wheel: the HTTP routes, the request classes, the rule on keys, the scheduler's
update session, and the workers' rendezvous, receiving and unpacking, on torch's Gloo. Ours: the
pipes from the front end to the workers, and a model that records what it is given.
"""

import __future__

import ast
import asyncio
import contextlib
import logging
import multiprocessing
import sys
import time
import typing
import zipfile
from http import HTTPStatus
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch

from benchmarks.stock_vllm import FOLDER, stand_in
from tests.peers.vllm_server import WHEELS, Front, Recorder, digest, nothing

VERSIONS = ("0.5.23", "1.0.1")
KINDS = "InitWeightsUpdateGroup DestroyWeightsUpdateGroup BeginWeightUpdate EndWeightUpdate"
KINDS += " UpdateWeightsFromDistributed"
TO_WORKERS = "init_weights_update_group destroy_weights_update_group begin_weight_update"
TO_WORKERS += " end_weight_update update_weights_from_distributed"


def read(path, version):
    (wheel,) = WHEELS.glob(f"sglang-{version}-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(f"sglang/srt/{path}")


def take(path, version, scope, names, methods=None, typed=False):
    """Run the definitions called `names`, and of a class only its `methods`, if they are given."""
    tree = ast.parse(read(path, version))
    tree.body = [node for node in tree.body if getattr(node, "name", None) in names.split()]
    for node in tree.body if methods else ():
        if isinstance(node, ast.ClassDef):
            node.body = [each for each in node.body if getattr(each, "name", "") in methods.split()]
            node.bases = node.decorator_list = []
    flags = 0 if typed else __future__.annotations.compiler_flag
    exec(compile(tree, path, "exec", flags, dont_inherit=True), scope)


def run(name, version):
    path = name.replace(".", "/") + ".py"
    module = stand_in(f"sglang.srt.{name}")
    exec(compile(read(path, version), path, "exec", dont_inherit=True), vars(module))
    return vars(module)


def load_requests(version):
    """A module with the request classes, in which the rest is then defined too."""
    common = {name: getattr(typing, name) for name in typing.__all__}
    common |= {"msgspec": msgspec, "torch": torch, "logger": logging.getLogger("sglang")}
    scope = vars(stand_in("sglang.srt.managers.io_struct", **common))
    schema = "msgspec_struct_pydantic_core_schema"
    scope[schema] = run("utils.msgspec_utils", version)[schema]
    kinds = f"{KINDS} PauseGeneration ContinueGeneration UpdateWeightVersion".split()
    names = " ".join(f"{kind}ReqInput {kind}ReqOutput" for kind in kinds)
    take("managers/io_struct.py", version, scope, f"BaseReq {names}", typed=True)
    return scope


def work(pipe, version, rank):
    """One worker's process. As in a real one, torch's world is the server's own."""
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    scope, model = load_requests(version), Recorder(None)
    idle = "assert_weight_cache_inactive _unsupported_derived_weight_cache_error"
    scope |= dict.fromkeys(f"{idle} control_request_barrier".split(), nothing)
    buckets = run("weight_sync.tensor_bucket", version)
    scope |= {name: value for name, value in buckets.items() if name.startswith("Flattened")}
    scope |= {
        "control_request_all_gather_object": lambda own: [own],
        "_in_weight_scope": lambda method: method,
        "torch_release": tuple(map(int, torch.__version__.split(".")[:2])),
        "dist": dist,
        "time": time,
        "contextmanager": contextlib.contextmanager,
    }
    for name in ("psutil", "zmq.auth.thread"):
        stand_in(name, ThreadAuthenticator=None, Context=None, Socket=None)
    scope["NetworkAddress"] = run("utils.network", version)["NetworkAddress"]
    home = "utils/common.py" if version == "0.5.23" else "utils/process_group.py"
    take(home, version, scope, "init_custom_process_group")

    methods = "init_weights_update_group destroy_weights_update_group load_weights_from_distributed"
    methods += " receive_weights_from_distributed _receive_bucketed_weights_from_distributed"
    path = "model_executor/model_runner_components/weight_updater.py"
    take(path, version, scope, "WeightUpdater", methods)
    updater = scope["WeightUpdater"]()
    vars(updater).update(
        tp_rank=rank, device="cpu", _model_update_group={}, get_model=lambda: model
    )
    for name in ("begin_weight_update", "end_weight_update", "_assert_weight_cache_inactive"):
        setattr(updater, name, nothing)
    runner = SimpleNamespace(weight_updater=updater)

    methods = "init_weights_update_group destroy_weights_update_group"
    take("managers/tp_worker.py", version, scope, "BaseTpWorker", methods)
    worker = scope["BaseTpWorker"]()
    worker.model_runner = runner

    path = "managers/scheduler_components/weight_updater.py"
    take(path, version, scope, "_WeightUpdateSession", typed=True)
    methods = f"{TO_WORKERS} flush_cache_after_weight_update _load_into_selected_runners"
    take(path, version, scope, "SchedulerWeightUpdaterManager", f"{methods} _observe_weight_load")
    manager = scope["SchedulerWeightUpdaterManager"]()
    vars(manager).update(
        tp_worker=worker,
        scheduler=mock.Mock(),
        metrics_collector=None,
        tp_cpu_group=None,
        record_weight_version_after_update=nothing,
        _session=None,
        _weight_update_error=nothing,
        _select_runners=lambda selector="all": [("target", runner)],
    )
    while True:
        method, request = pipe.recv()
        if method == "report":
            pipe.send(model.loaded)
            model.loaded = []
        else:
            answer = getattr(manager, method)(request)
            pipe.send((answer.success, answer.message))


def serve(listener, version, pipes, keys):
    """The front end's process."""
    sys.path.insert(0, str(FOLDER / "server"))
    import fastapi
    import uvicorn

    def call(method, request=None):
        for pipe in pipes:
            pipe.send((method, request))
        return [pipe.recv() for pipe in pipes]

    class Tokenizer:
        paused, version, flushes = False, None, 0

        def __getattr__(self, method):
            async def pass_on(request, raw):
                return min(await asyncio.to_thread(call, method, request))

            return pass_on

        def is_ready(self):
            return not self.paused

        async def pause_generation(self, request):
            self.paused = True

        async def continue_generation(self, request):
            self.paused = False

        async def update_weight_version(self, request):
            self.version = request.new_version

        async def flush_cache(self, timeout_s):
            self.flushes += 1
            return SimpleNamespace(success=True)

    app, tokenizer, scope = fastapi.FastAPI(), Tokenizer(), load_requests(version)
    response = fastapi.responses.JSONResponse
    stand_in("sglang.srt.environ", envs=mock.MagicMock())
    stand_in("sglang.srt.utils.json_response", ORJSONResponse=response)
    stand_in("sglang.srt.utils.auth", __file__="auth.py")
    if version == "0.5.23":
        auth = run("utils.auth", version)
    else:
        levels = read("utils/auth_levels.json", version).decode()
        with mock.patch("pathlib.Path.read_text", return_value=levels):
            auth = run("utils.auth", version)
    scope |= {name: auth.get(name) for name in ("auth_level", "AuthLevel")}
    scope |= {name: getattr(fastapi, name) for name in ("Body", "Query", "Request", "Response")}
    scope |= {"app": app, "ORJSONResponse": response, "HTTPStatus": HTTPStatus}
    scope["_global_state"] = SimpleNamespace(tokenizer_manager=tokenizer)
    routes = "pause_generation continue_generation flush_cache update_weight_version ready"
    take("entrypoints/http_server.py", version, scope, f"{TO_WORKERS} {routes}", typed=True)

    @app.middleware("http")
    async def check_the_key(request, proceed):
        decision = auth["decide_request_auth"](
            method=request.method,
            path=request.url.path,
            authorization_header=request.headers.get("Authorization"),
            auth_level=auth["_get_auth_level_from_app_and_scope"](app, request.scope),
            **keys,
        )
        if decision.allowed or request.url.path in ("/report", "/state"):
            return await proceed(request)
        return response({"error": "no"}, decision.error_status_code)

    app.get("/server_info")(lambda: {"tp_size": len(pipes), "pp_size": 1, "dp_size": 1})
    app.get("/report")(lambda: [list(map(digest, each)) for each in call("report")])
    app.get("/state")(lambda: [tokenizer.paused, tokenizer.version, tokenizer.flushes])
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


class SglangServer(Front):
    def __init__(self, crowd, version, workers=1, api_key=None, admin_api_key="admin"):
        keys = {"api_key": api_key, "admin_api_key": admin_api_key}
        self.workers, pipes = [], []
        for rank in range(workers):
            ours, theirs = multiprocessing.Pipe()
            self.workers.append(crowd.start(work, theirs, version, rank))
            theirs.close()
            pipes.append(crowd.enter_context(ours))
        self.listen(crowd, serve, version, pipes, keys)
