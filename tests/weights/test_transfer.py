"""What arrives, on every kind of communicator."""

import contextlib
import io
import re
import threading
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stateless_pg import weights as module
from stateless_pg._weights import copying
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.support.weights import KINDS, assert_same, bits, connect, layers, lazily, noise, zoo


def test_the_public_names():
    public = [
        "Slice",
        "Summary",
        "WeightStream",
        "recv_weights",
        "recv_weights_into",
        "send_weights",
    ]
    assert module.__all__ == public == sorted(n for n in vars(module) if not n.startswith("_"))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tensor_arrives_exactly_at_both_kinds_of_receiver(group, kind):
    comm = connect(group, kind)
    cases = [(dict, 100000, 7), (lazily, 100000, "seven")]
    if kind == "shm":
        cases += [(dict, None, None), (lazily, None, -1), (dict, 5000, 0), (lazily, 5000, "")]
    for turn, (form, bucket_bytes, version) in enumerate(cases):
        src, wanted = turn % 3, zoo(seed=turn)
        if comm.rank == src:
            summary = send_weights(comm, form(wanted), bucket_bytes=bucket_bytes, version=version)
            got = zoo(seed=turn)
        elif comm.rank == (src + 1) % 3:
            stream = recv_weights(comm, src)
            assert (stream.version, stream.summary) == (version, None)
            got, summary = dict(stream), stream.summary
            assert (got["head"] is got["embedding"]) == (form is dict)
            assert list(stream) == []
        else:
            got = zoo(seed=99)
            summary = recv_weights_into(comm, got, src)
        assert_same(got, wanted)
        sent_once = wanted["head"].nbytes * (form is dict)
        nbytes = sum(tensor.nbytes for tensor in wanted.values()) - sent_once
        assert (summary.version, summary.tensors, summary.bytes) == (version, len(wanted), nbytes)
        assert 0 < summary.seconds < 20


@pytest.mark.ranks(1)
def test_a_world_of_one_sends_to_nobody(group):
    for kind, form in (("shm", dict), ("gloo", lazily), ("stand-in", dict)):
        comm = connect(group, kind)
        assert send_weights(comm, form(zoo()), bucket_bytes=20000).tensors == len(zoo())
    with pytest.raises(ValueError, match="cannot receive from itself"):
        recv_weights(comm)


@pytest.mark.ranks(2)
def test_very_many_tensors_are_a_transfer_too(group):
    comm = connect(group, "shm")
    many = {str(index): torch.empty(0) for index in range(17000)} | {"last": torch.ones(1)}
    if comm.rank == 0:
        assert send_weights(comm, lazily(many)).tensors == len(many)
    else:
        assert [name for name, _ in recv_weights(comm)] == list(many)


def model(seed):
    torch.manual_seed(seed)
    net = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8, bias=False)
    )
    net[2].weight = net[0].weight
    for _ in range(seed + 1):
        net(torch.randn(4, 8))
    return net.eval()


@pytest.mark.ranks(2)
def test_a_module_is_filled_in_place_buffers_and_all(group):
    comm, net, ones = connect(group, "shm"), model(group.rank), torch.ones(1, 8)
    if comm.rank == 0:
        send_weights(comm, net)
        return
    addresses = [tensor.data_ptr() for tensor in net.state_dict().values()]
    stale = net(ones).sum()
    recv_weights_into(comm, net)
    assert_same(net.state_dict(), model(0).state_dict())
    assert torch.equal(net(ones), model(0)(ones))
    assert addresses == [tensor.data_ptr() for tensor in net.state_dict().values()]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.ranks(2)
def test_a_copy_of_a_weight_that_only_the_sender_has_tied_counts_as_a_write_too(group):
    comm = connect(group, "shm")
    if comm.rank == 0:
        send_weights(comm, dict.fromkeys("ab", torch.ones(3)))
        return
    target = {name: torch.nn.Parameter(torch.zeros(3)) for name in "ab"}
    stale = target["b"].square().sum()
    recv_weights_into(comm, target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.ranks(3)
def test_tensors_made_in_inference_mode_work_in_and_out_of_it(group):
    comm = connect(group, "shm")
    with torch.inference_mode():
        own = zoo(seed=comm.rank)
    for inside in (False, True):
        with torch.inference_mode(inside):
            if comm.rank == 0:
                send_weights(comm, own, bucket_bytes=20000)
            elif comm.rank == 1:
                recv_weights_into(comm, own)
            else:
                own = dict(recv_weights(comm))
        assert_same(own, zoo())


@pytest.mark.ranks(2)
def test_a_lazy_source_may_reuse_or_free_each_tensor_once_it_is_resumed(group):
    comm = connect(group, "shm")
    wanted = {str(n): noise((n,), torch.float32, n) for n in (3, 50000, 7, 900, 40000, 901, 2)}

    def through_scratch():
        scratch = torch.empty(50000)
        for name, tensor in wanted.items():
            yield name, scratch[: len(tensor)].copy_(tensor)
            scratch.zero_()

    def freeing():
        for name, tensor in wanted.items():
            gathered = tensor.clone()
            yield name, gathered
            gathered.untyped_storage().resize_(0)
            alive = weakref.ref(gathered)
            del gathered
            assert alive() is None

    for source in (through_scratch, freeing):
        if comm.rank == 0:
            send_weights(comm, source(), bucket_bytes=4096)
        else:
            assert_same(dict(recv_weights(comm)), wanted)


@pytest.mark.ranks(2)
def test_a_tensor_that_is_kept_owns_its_memory_and_no_more(group):
    def weights(value):
        return layers(value=value) | {str(n): torch.full((n,), value) for n in (70001, 1100001)}

    comm = connect(group, "shm")
    if comm.rank == 0:
        for value in (1.0, 50.0):
            send_weights(comm, weights(value))
        return
    kept, _ = dict(recv_weights(comm)), dict(recv_weights(comm))
    assert_same(kept, weights(1.0))
    for tensor in kept.values():
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.untyped_storage().resize_(0)  # as offloading does


def peak_growth(call):
    def kilobytes(field):
        with open("/proc/self/status") as status:
            return int(re.search(rf"{field}:\s+(\d+)", status.read())[1])

    with open("/proc/self/clear_refs", "w") as reset:
        reset.write("5")
    before = kilobytes("VmRSS")
    call()
    return (kilobytes("VmHWM") - before) << 10


@pytest.mark.ranks(2)
def test_extra_memory_is_about_two_buckets_however_large_or_odd_the_tensors(group):
    comm, bucket = connect(group, "shm"), 1 << 20

    def push(rows):
        own = {"odd": torch.ones(rows, 4096)[:, ::2], "plain": torch.ones(rows, 2048)}
        own |= {str(index): torch.ones(8192) for index in range(rows // 4)}
        if comm.rank == 0:
            return peak_growth(lambda: send_weights(comm, own, bucket_bytes=bucket))
        return peak_growth(lambda: recv_weights_into(comm, own))

    push(256)  # which brings in the code and the shared memory
    assert push(2048) < 3 * bucket  # of 48 MiB


@pytest.mark.ranks(2)
def test_both_sides_can_show_progress_and_are_otherwise_silent(group):
    comm, threads = connect(group, "shm"), threading.active_count()
    for progress in (False, True):
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            if comm.rank == 0:
                send_weights(comm, layers(), progress=progress)
            else:
                recv_weights_into(comm, layers(), progress=progress)
        text = shown.getvalue()
        assert ("100%" in text and "3.07k/3.07k" in text) if progress else text == ""
    assert threading.active_count() == threads


@given(st.data())
def test_any_range_of_any_view_is_read_and_written_in_row_major_order(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    step = data.draw(st.integers(1, 2))
    view = noise(shape, torch.float32).permute(order)[..., ::step]
    start = data.draw(st.integers(0, view.numel() - 1))
    stop = data.draw(st.integers(start + 1, view.numel()))
    before, flat = bits(view)[2], torch.empty(4 * (stop - start), dtype=torch.uint8)
    copying.read(flat, view, 4 * start)
    assert flat.numpy().tobytes() == before[4 * start : 4 * stop]
    assert copying.holds(flat, view, 4 * start) and not copying.holds(~flat, view, 4 * start)
    copying.write(~flat, view, 4 * start)
    assert bits(view)[2] == before[: 4 * start] + (~flat).numpy().tobytes() + before[4 * stop :]
