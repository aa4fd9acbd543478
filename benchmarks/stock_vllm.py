"""vLLM's own group and communicator, unmodified, read straight from its wheel.

Only three of its modules are run. What they import from the rest of vLLM is stood in for, so that
nothing else of vLLM need be installed.
"""

from __future__ import annotations

import functools
import logging
import sys
import types
import zipfile
from pathlib import Path
from typing import Any

import torch

#: `make peers` downloads it here.
FOLDER = Path(__file__).parents[1] / "build" / "peers"

_MODULES = (
    "vllm.distributed.utils",
    "vllm.distributed.device_communicators.pynccl_wrapper",
    "vllm.distributed.device_communicators.pynccl",
)


class _Logger(logging.Logger):
    info_once = warning_once = debug_once = logging.Logger.debug


def wheel() -> Path:
    found = sorted(FOLDER.glob("vllm-*.whl"))
    if not found:
        raise FileNotFoundError(f"vLLM's wheel is not in {FOLDER}; run `make peers`")
    return found[-1]


def load(device: torch.device) -> Any:
    """An object with vLLM's `StatelessProcessGroup` and `PyNcclCommunicator`, for `device`."""
    if device.type == "cuda":
        # vLLM keeps the current stream at hand, rather than asking torch on every call.
        current_stream = functools.cache(torch.cuda.current_stream)
    else:
        current_stream = functools.partial(
            types.SimpleNamespace, cuda_stream=0, synchronize=lambda: None
        )
    platform = types.SimpleNamespace(is_rocm=lambda: False, fp8_dtype=lambda: torch.float8_e4m3fn)
    _module("vllm.envs", VLLM_DISABLE_PYNCCL=False, VLLM_USE_NCCL_SYMM_MEM=False)
    _module("vllm.logger", init_logger=_Logger)
    _module("vllm.platforms", current_platform=platform)
    _module("vllm.utils.nccl", find_nccl_library=lambda: "libnccl.so.2")
    _module("vllm.utils.network_utils", get_tcp_uri=None)
    _module("vllm.utils.system_utils", suppress_stdout=None)
    _module("vllm.utils.torch_utils", current_stream=current_stream)
    with zipfile.ZipFile(wheel()) as archive:
        for name in _MODULES:
            path = name.replace(".", "/") + ".py"
            exec(compile(archive.read(path), path, "exec"), vars(_module(name)))
    if device.type == "cuda":
        # It refuses an NCCL that cannot suspend, which no benchmark here does.
        library = sys.modules[_MODULES[1]].NCCLLibrary
        unused = ("ncclCommSuspend", "ncclCommResume")
        library.exported_functions = [f for f in library.exported_functions if f.name not in unused]
    return sys.modules[_MODULES[-1]]


def _module(name: str, **members: Any) -> types.ModuleType:
    module = sys.modules.setdefault(name, types.ModuleType(name))
    vars(module).update(members, __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(_module(parent), child, module)
    return module
