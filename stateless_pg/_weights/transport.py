"""The communicator as a transfer uses it: flat bytes, buffers, and on CUDA a side stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import Tensor

from stateless_pg._comm import PyNcclCommunicator, internals_of
from stateless_pg._comm.cuda import Gpu
from stateless_pg._weights import memory


class BroadcastTransport:
    """On the CPU a call is done when it returns, so one buffer serves."""

    def __init__(self, comm: PyNcclCommunicator, src: int) -> None:
        self._comm = comm
        self._src = src
        self._buffers: list[Tensor | None] = [None]

    def buffer(self, nbytes: int) -> Tensor:
        """Staging memory that no transfer is using."""
        self.follow_stream()
        whole = self._buffers[0]
        if whole is None or len(whole) < nbytes:
            whole = self._buffers[0] = None
            # Zeros, because the gaps between packed tensors are sent too.
            whole = self._buffers[0] = memory.zeros(nbytes, self._comm.device)
        return whole[:nbytes]

    def send(self, flat: Tensor) -> None:
        """The memory is in use until `synchronize`."""
        self._comm.broadcast(flat, self._src)

    def send_buffer(self, flat: Tensor) -> None:
        """Send the start of what `buffer` gave last."""
        self.send(flat)

    def receive(self, flat: Tensor) -> None:
        self.send(flat)
        self.synchronize()

    def synchronize(self) -> None:
        """Wait for the transfers, and raise if one failed."""

    def follow_stream(self) -> None:
        """Before a copy, since a lazy source or a consumer may have changed the current stream."""

    @contextlib.contextmanager
    def control(self) -> Iterator[None]:
        """Around small messages that the host reads, once all earlier work is done."""
        yield

    def release(self) -> None:
        self._buffers = [None] * len(self._buffers)


class CudaTransport(BroadcastTransport):
    """Copies run on the caller's stream, behind whatever made the tensors. Transfers run beside it.

    One buffer at most is in flight, so the other can be packed meanwhile. The host does the waiting
    for a buffer, in the communicator, where it also hears of failures.
    """

    def __init__(self, comm: PyNcclCommunicator, src: int, gpu: Gpu) -> None:
        super().__init__(comm, src)
        self._buffers = [None, None]
        self._gpu = gpu
        self._side = gpu.new_stream()
        #: The caller's stream when last seen. It is behind every copy so far.
        self._copying = gpu.current_stream()

    def send(self, flat: Tensor) -> None:
        self._follow_copies()
        self._comm.broadcast(flat, self._src, self._side)

    def send_buffer(self, flat: Tensor) -> None:
        self.synchronize()
        self.send(flat)
        self._buffers.reverse()

    def synchronize(self) -> None:
        self._comm.synchronize()

    def follow_stream(self) -> None:
        if self._gpu.current_stream_handle() != self._copying.cuda_stream:
            former, self._copying = self._copying, self._gpu.current_stream()
            self._copying.wait_stream(former)

    @contextlib.contextmanager
    def control(self) -> Iterator[None]:
        self.synchronize()  # or the copy of a message to the device would block inside CUDA
        self._follow_copies()
        with self._gpu.using(self._side):
            yield

    def _follow_copies(self) -> None:
        self.follow_stream()
        self._side.wait_stream(self._copying)


def transport_for(comm: PyNcclCommunicator, src: int) -> BroadcastTransport:
    gpu = internals_of(comm).gpu
    return CudaTransport(comm, src, gpu) if gpu else BroadcastTransport(comm, src)
