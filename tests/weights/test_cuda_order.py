"""The order of copies, transfers and waits on CUDA, against the note-taking stand-in for a GPU."""

import collections
import time
from types import SimpleNamespace

import pytest
import torch

from stateless_pg import GroupTimeoutError
from stateless_pg._group import PeerMonitor
from stateless_pg._weights import copying
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.support import caught
from tests.support.weights import connect, layers


class Device:
    """Follows which memory a real device would still be using, and notes every hazard."""

    def __init__(self, comm):
        self.gpu = gpu = comm._backend.gpu
        self.in_flight, self.hazards, self.overlaps = set(), [], 0
        #: The number of the last copy, and for each stream, that of the last which it is behind.
        self.copies, self.behind = 0, collections.Counter()
        gpu.stream, gpu.new_stream = self.stream(0), lambda: self.stream(9)
        self._before(comm, "broadcast", self._transfer)
        self._before(comm, "all_gather", lambda *_: self._require_order("a round"))
        self._before(comm, "synchronize", self.in_flight.clear)
        for name in ("pack", "read"):
            self._before(copying, name, self._pack)
        for name in ("unpack", "write"):
            self._before(copying, name, self._unpack)

    def stream(self, handle):
        def wait_stream(other):
            self.behind[handle] = max(self.behind[handle], self.behind[other.cuda_stream])

        return SimpleNamespace(cuda_stream=handle, wait_stream=wait_stream)

    def _before(self, owner, name, note):
        real = getattr(owner, name)
        setattr(owner, name, lambda *given: (note(*given), real(*given))[1])

    def _require_order(self, what, handle=9):
        if self.behind[handle] < self.copies:
            self.hazards.append(f"{what} on stream {handle} does not wait for an earlier copy")

    def _transfer(self, flat, src, stream=None):
        self._require_order("a transfer")
        if (stream or self.gpu.stream).cuda_stream != 9:
            self.hazards.append("a transfer is on the caller's stream")
        self.in_flight.add(flat.untyped_storage().data_ptr())

    def _pack(self, flat, *_):
        self.overlaps += bool(self.in_flight)
        self._unpack(flat)

    def _unpack(self, flat, *_):
        if flat.untyped_storage().data_ptr() in self.in_flight:
            self.hazards.append("a buffer is copied while it is in flight")
        self._require_order("a copy", handle := self.gpu.stream.cuda_stream)
        self.behind[handle] = self.copies = self.copies + 1


@pytest.mark.ranks(2)
def test_packing_overlaps_the_transfer_and_nothing_in_flight_is_touched(group):
    comm = connect(group, "stand-in")
    device = Device(comm)

    def on_other_streams(weights):
        for index, pair in enumerate(weights.items()):
            with device.gpu.using(device.stream(index % 3)):
                yield pair
            assert pair[1].untyped_storage().data_ptr() not in device.in_flight

    small, odd, plain = layers(), {"odd": torch.ones(32, 24).T}, {"plain": torch.ones(999)}
    for weights, form, overlaps in [
        (small, dict, 5),  # each of six buckets but the first
        (odd, dict, 5),
        (small, on_other_streams, 10),
        (plain | odd | small, on_other_streams, 15),
    ]:
        device.overlaps = 0
        if comm.rank == 0:
            send_weights(comm, form(weights), bucket_bytes=512)
            assert device.overlaps == overlaps
        else:
            recv_weights_into(comm, weights)
        assert (device.hazards, device.in_flight, device.behind[9]) == ([], set(), device.copies)


@pytest.mark.ranks(2)
def test_a_consumer_may_change_the_current_stream_between_tensors(group):
    comm = connect(group, "stand-in")
    device = Device(comm)
    if comm.rank == 0:
        send_weights(comm, layers(), bucket_bytes=512)
        return
    for index, _ in enumerate(recv_weights(comm)):
        assert device.behind[device.gpu.stream.cuda_stream] == device.copies
        device.gpu.stream = device.stream(index % 3)
    assert device.hazards == [] and device.copies == 6


@pytest.mark.ranks(2)
def test_an_idle_receiver_has_enqueued_nothing(group):
    comm = connect(group, "stand-in")
    backend, enqueued = comm._backend, []
    if comm.rank == 1:
        gather = comm.all_gather
        comm.all_gather = lambda *given: (enqueued.append(time.monotonic()), gather(*given))
    for _ in range(2):
        enqueued.clear()
        if comm.rank == 0:
            time.sleep(0.1)
            began = time.monotonic()
            send_weights(comm, layers())
            group.send_obj(began, 1)
        else:
            assert len(dict(recv_weights(comm))) == 12
            assert enqueued[0] > group.recv_obj(0)
    assert not backend.in_flight.unfinished()


@pytest.mark.ranks(2)
def test_with_no_lifeline_to_show_a_death_the_idle_wait_keeps_its_timeout(group):
    comm = connect(group, "stand-in")
    if comm.rank == 1:
        comm._backend.monitor = PeerMonitor(comm.rank, comm.world_size, "no group")
        comm._backend.seconds = 0.2
        assert type(caught(recv_weights, comm).error) is GroupTimeoutError
    group.barrier()
