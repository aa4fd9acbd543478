"""Real servers, from the environments that `make engines` has made."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch

from stateless_pg.testing import get_open_port
from tests.support import HOST

FOLDER = Path(__file__).parents[2] / "build" / "engines"
SMOLLM, PYTHIA = FOLDER / "SmolLM2-135M-Instruct", FOLDER / "pythia-160m"
START_SECONDS, SECONDS = 600, 120
PROMPT, TOKENS = "The capital of France is", 12


def true_weights(model):
    return safetensors.torch.load_file(model / "model.safetensors")


def random_weights(model):
    generator = torch.Generator().manual_seed(0)
    return {
        name: (0.05 * torch.randn(each.shape, generator=generator)).to(each.dtype)
        for name, each in true_weights(model).items()
    }


class Server(contextlib.ExitStack):
    headers = {}  # noqa: RUF012

    def start(self, engine, arguments, **variables):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make test-engines`"
        self.port = get_open_port()
        self.url = f"http://{HOST}:{self.port}"
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self._log = Path(folder, "log")
        command = [FOLDER / engine / "bin" / "python", *arguments]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "--host", HOST, "--port", str(self.port)],
                cwd=folder,  # where it cannot import the package from the source tree
                env=os.environ | {"HOME": folder, "HF_HUB_OFFLINE": "1"} | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(self._stop)

    def wait(self):
        until = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < until:
            with contextlib.suppress(ConnectionRefusedError):
                socket.create_connection((HOST, self.port)).close()
                return self
            time.sleep(0.5)
        raise AssertionError("the server did not start")

    def ask(self, route, body=None):
        headers = {"Content-Type": "application/json"} | self.headers
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, SECONDS)) as web:
            web.request(
                "GET" if body is None else "POST", route, body and json.dumps(body), headers
            )
            response = web.getresponse()
            assert response.status == 200, response.read()
            return json.load(response)

    def _stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self._log.read_text(errors="replace")[-20_000:])


class Vllm(Server):
    def __init__(self, model, *options, backend="stateless_pg"):
        super().__init__()
        arguments = ["-m", "vllm.entrypoints.openai.api_server", "--model", model, *options]
        arguments += ["--enforce-eager", "--max-model-len", "256", "--dtype", "bfloat16"]
        arguments += ["--weight-transfer-config", json.dumps({"backend": backend})]
        self.start(
            "vllm",
            arguments,
            VLLM_TARGET_DEVICE="cpu",
            VLLM_SERVER_DEV_MODE="1",
            VLLM_CPU_KVCACHE_SPACE="1",
            VLLM_CPU_OMP_THREADS_BIND="nobind",
            VLLM_NO_USAGE_STATS="1",
            VLLM_HOST_IP=HOST,
            OMP_NUM_THREADS="1",
        )

    def generate(self):
        body = {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        (choice,) = self.ask("/v1/completions", body | {"return_token_ids": True})["choices"]
        return choice["text"], choice["token_ids"]

    def version(self):
        return self.ask("/weight_info")["weight_version"]


class Sglang(Server):
    def __init__(self, model, *options):
        super().__init__()
        arguments = [Path(__file__).with_name("sglang_without_gpu.py"), "--model-path", model]
        arguments += ["--device", "cpu", "--attention-backend", "torch_native"]
        arguments += ["--sampling-backend", "pytorch", "--grammar-backend", "none"]
        arguments += ["--disable-overlap-schedule", "--skip-server-warmup"]
        arguments += ["--max-total-tokens", "2048", *options]
        self.start("sglang", arguments, SGLANG_USE_CPU_ENGINE="1", OMP_NUM_THREADS="1")

    def generate(self, tokens=TOKENS):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        answer = self.ask("/generate", {"text": PROMPT, "sampling_params": sampling})
        return answer["text"], answer["output_ids"]

    def version(self):
        return self.ask("/model_info")["weight_version"]
