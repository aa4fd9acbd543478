"""The libraries that take torch tensors: ours, torch's own backends, and vLLM's."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import stock_vllm
from benchmarks.libraries.base import Call, Library, Seat
from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg.cli._bench import machine


class _OnTorch(Library):
    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        torch.set_num_threads(1)
        os.environ.update(GLOO_SOCKET_IFNAME=seat.interface, NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_RAS_ENABLE="0", NCCL_IB_DISABLE="1")
        self._on_gpu = seat.device == "cuda"
        self.device = torch.device("cpu")
        if self._on_gpu:
            gpus = torch.cuda.device_count()
            if (
                gpus < seat.ranks
            ):  # NCCL lets ranks share a GPU only if they seem to be on two hosts
                os.environ["NCCL_HOSTID"] = f"bench-{seat.rank}"
            self.device = torch.device("cuda", seat.rank % gpus)
            torch.cuda.set_device(self.device)
            self.about["GPUs"] = f"{min(gpus, seat.ranks)} x {torch.cuda.get_device_name()}"
        self._token = torch.zeros(1, device=self.device)

    def use(self, memory: np.ndarray) -> None:
        self._host = torch.from_numpy(memory)
        self._bytes = self._host.to(self.device)

    def buffer(self, span: slice, dtype: str) -> torch.Tensor:
        return self._bytes[span].view(getattr(torch, dtype))

    def line_up(self) -> None:
        function, arguments = self.call("all_reduce", self._token, self._token, True)
        function(*arguments)
        self.finish()

    def upload(self, span: slice) -> None:
        if self._on_gpu:
            self._bytes[span].copy_(self._host[span])

    def download(self, span: slice) -> None:
        if self._on_gpu:
            self._host[span].copy_(self._bytes[span])

    def finish(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()


class Ours(_OnTorch):
    backend: str | None = None

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self.group = StatelessProcessGroup.create(seat.ip, seat.port, seat.rank, seat.ranks)
        self._comm = PyNcclCommunicator(self.group, self.device, backend=self.backend)
        self.sleeps = self._comm.backend == "gloo"
        if self._on_gpu:
            self.about |= machine.versions(with_cuda=True)

    def call(self, operation: str, source: Any, target: Any, in_place: bool) -> Call:
        if operation == "all_reduce":
            return self._comm.all_reduce, (target,) if in_place else (source, target)
        if operation == "broadcast":
            return self._comm.broadcast, (target, 0)
        return getattr(self._comm, operation), (target, source)

    def close(self) -> None:
        self._comm.destroy()
        self.group.close()


class OursOnGloo(Ours):
    backend = "gloo"


class TorchBackend(_OnTorch):
    """Gloo on the CPU and NCCL on a GPU. Its all_reduce is always in place."""

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        self.sleeps = not self._on_gpu
        dist.init_process_group(
            "nccl" if self._on_gpu else "gloo",
            store=dist.FileStore(f"{seat.folder}/store", seat.ranks),
            rank=seat.rank,
            world_size=seat.ranks,
            device_id=self.device if self._on_gpu else None,
        )

    def call(self, operation: str, source: Any, target: Any, in_place: bool) -> Call:
        if operation == "broadcast":
            return dist.broadcast, (target, 0)
        return dist.all_reduce, (target,)

    def close(self) -> None:
        dist.destroy_process_group()


class Vllm(_OnTorch):
    """Its group, and on a GPU its communicator."""

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        vllm = stock_vllm.load(self.device)
        self.about["vLLM"] = stock_vllm.wheel().name.split("-")[1]
        self.group = vllm.StatelessProcessGroup.create(
            "127.0.0.1", seat.port, seat.rank, seat.ranks
        )
        if self._on_gpu:
            self._comm = vllm.PyNcclCommunicator(self.group, self.device)
            if self._comm.disabled:
                raise RuntimeError("vLLM's communicator could not load NCCL, and disabled itself")

    def call(self, operation: str, source: Any, target: Any, in_place: bool) -> Call:
        return self._comm.all_reduce, (source, target)

    def close(self) -> None:
        if self._on_gpu:
            self._comm.destroy()


class VllmQueue(_OnTorch):
    """Its `MessageQueue`, as an engine sets it up: rank 0 writes, and the others read."""

    def __init__(self, seat: Seat) -> None:
        super().__init__(seat)
        vllm = stock_vllm.load_queue(seat.folder)
        self.about["vLLM"] = stock_vllm.wheel().name.split("-")[1]
        group = vllm.StatelessProcessGroup.create(seat.ip, seat.port, seat.rank, seat.ranks)
        readers = list(range(1, seat.ranks))
        if seat.rank == 0:
            self._queue = vllm.MessageQueue(len(readers), len(readers), readers)
            group.broadcast_obj(self._queue.export_handle(), 0)
        else:
            handle = group.broadcast_obj(None, 0)
            self._queue = vllm.MessageQueue.create_from_handle(handle, seat.rank)
        self._queue.wait_until_ready()

    def object_call(self, operation: str, value: Any, root: int) -> Call:
        return self._queue.broadcast_object, (value,)

    def close(self) -> None:
        del self._queue  # the writer's then removes its file from /dev/shm
