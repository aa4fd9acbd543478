"""Small aids for tests."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import TypeVar

from stateless_pg._comm import cuda

_F = TypeVar("_F", bound=Callable[..., object])


def get_open_port(host: str = "127.0.0.1") -> int:
    """A port on `host` that is free, and that the system will give to nobody else for a minute.

    It is left in TIME_WAIT, where only a socket that asks for it by number, with SO_REUSEADDR, can
    have it. This package's servers and torch's do so.
    """
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    with socket.create_server(address, family=family) as listener, socket.socket(family) as client:
        client.connect(listener.getsockname())
        listener.accept()[0].close()  # the side that closes first is the one that lingers
        return int(listener.getsockname()[1])


def multi_gpu_test(num_gpus: int) -> Callable[[_F], _F]:
    """A pytest decorator that skips the test with fewer GPUs. It does not initialise CUDA."""
    import pytest

    visible = cuda.visible_gpus()
    reason = f"needs {num_gpus} GPU{'s' * (num_gpus != 1)}, and {visible} are visible"
    return pytest.mark.skipif(visible < num_gpus, reason=reason)
