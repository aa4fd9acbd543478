"""vLLM's own group, communicator and message queue, unmodified, read straight from its wheel.

Only four of its modules are run. What they import from the rest of vLLM is stood in for, so that
nothing else of vLLM need be installed.
"""

from __future__ import annotations

import functools
import logging
import sys
import types
import uuid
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


def wheel(version: str = "*") -> Path:
    """The newest, unless `version` names one."""
    found = sorted(FOLDER.glob(f"vllm-{version}-*.whl"))
    if not found:
        raise FileNotFoundError(f"vLLM's wheel is not in {FOLDER}; run `make peers`")
    return found[-1]


def load(device: torch.device, version: str = "*") -> Any:
    """An object with vLLM's `StatelessProcessGroup` and `PyNcclCommunicator`, for `device`."""
    if device.type == "cuda":
        # vLLM keeps the current stream at hand, rather than asking torch on every call.
        current_stream = functools.cache(torch.cuda.current_stream)
    else:
        current_stream = functools.partial(
            types.SimpleNamespace, cuda_stream=0, synchronize=lambda: None
        )
    platform = types.SimpleNamespace(is_rocm=lambda: False, fp8_dtype=lambda: torch.float8_e4m3fn)
    stand_in("vllm.envs", VLLM_DISABLE_PYNCCL=False, VLLM_USE_NCCL_SYMM_MEM=False)
    stand_in("vllm.logger", init_logger=_Logger)
    stand_in("vllm.platforms", current_platform=platform)
    stand_in("vllm.utils.nccl", find_nccl_library=lambda: "libnccl.so.2")
    stand_in("vllm.utils.network_utils", get_tcp_uri=None)
    stand_in("vllm.utils.system_utils", suppress_stdout=None)
    stand_in("vllm.utils.torch_utils", current_stream=current_stream)
    for name in _MODULES:
        run(name, version)
    if device.type == "cuda":
        # It refuses an NCCL that cannot suspend, which no benchmark here does.
        library = sys.modules[_MODULES[1]].NCCLLibrary
        unused = ("ncclCommSuspend", "ncclCommResume")
        library.exported_functions = [f for f in library.exported_functions if f.name not in unused]
    return sys.modules[_MODULES[-1]]


def load_queue(folder: str) -> Any:
    """An object with vLLM's `MessageQueue` and its group. The queue's sockets go in `folder`."""
    load(torch.device("cpu"))
    sys.path.append(str(FOLDER / "queue"))  # pyzmq
    stand_in("vllm.envs", VLLM_USE_SPINLOOP_EXT=False, VLLM_RINGBUFFER_WARNING_INTERVAL=60)
    stand_in("vllm.utils.cpu_resource_utils", check_cgroup_memory_available=lambda *_, **__: None)
    stand_in(
        "vllm.utils.network_utils",
        get_ip=lambda: "127.0.0.1",  # its own aims a socket at a public address
        get_open_zmq_inproc_path=lambda: f"inproc://{uuid.uuid4()}",
        get_open_zmq_ipc_path=lambda: f"ipc://{folder}/{uuid.uuid4()}",
        is_valid_ipv6_address=lambda address: False,
    )
    return run("vllm.distributed.device_communicators.shm_broadcast", "*")


def source(name: str, version: str) -> bytes:
    with zipfile.ZipFile(wheel(version)) as archive:
        return archive.read(name.replace(".", "/") + ".py")


def run(name: str, version: str) -> types.ModuleType:
    """Import one module from the wheel. What it imports of vLLM must be there already."""
    module = stand_in(name)
    exec(compile(source(name, version), name, "exec", dont_inherit=True), vars(module))
    return module


def stand_in(name: str, **members: Any) -> types.ModuleType:
    module = sys.modules.setdefault(name, types.ModuleType(name))
    vars(module).update(members, __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(stand_in(parent), child, module)
    return module
