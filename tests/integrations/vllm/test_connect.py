"""`connect`, among ranks that do on the wire what vLLM's do."""

import contextlib
import ctypes
import gc
import pickle
import signal
import socket
import sys
import types
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch.distributed import TCPStore

from stateless_pg import GroupTimeoutError, PeerLostError, RendezvousError, get_unique_id
from stateless_pg.integrations.vllm import connect
from tests.support import DEADLINE, HOST, await_parent, caught, eventually, holdings, results, tell
from tests.support.vllm_stand_in import assert_holds_no_more_than, stock_rank

KEY = "broadcast_from/0/0"
WRAPPER = "vllm.distributed.device_communicators.pynccl_wrapper"


def _its_id_class():
    """In a child, as it leaves a stand-in for vLLM among the imported modules."""
    fields = {"_fields_": [("internal", ctypes.c_byte * 128)], "__module__": WRAPPER}
    made = type("ncclUniqueId", (ctypes.Structure,), fields)
    sys.modules["vllm"] = sys.modules[WRAPPER] = types.SimpleNamespace(ncclUniqueId=made)
    return made


def _its_store(port, rank, size, **options):
    if not rank:
        options["master_listen_fd"] = socket.create_server((HOST, port)).detach()
    seconds = timedelta(seconds=DEADLINE)
    return TCPStore(HOST, port, size, not rank, seconds, use_libuv=False, **options)


def _rank(rank, ours, port):
    if rank in ours:
        comm = connect("localhost", str(port), rank, 3, "cpu", timeout=DEADLINE, bind_host=HOST)
    else:
        kind, store = _its_id_class(), _its_store(port, rank, 3)
        if not rank:
            store.set(KEY, pickle.dumps(kind.from_buffer_copy(get_unique_id("cpu"))))
        comm = stock_rank(bytes(pickle.loads(store.get(KEY))), rank, 3)
    return comm.all_reduce(torch.tensor([10**rank])).item()


@pytest.mark.parametrize("ours", [{0}, {2}, {0, 1}], ids=str)
def test_any_rank_can_be_ours(crowd, port, ours):
    assert results(crowd.ranks(_rank, 3, ours, port)) == [111] * 3


def _by_id(rank, unique_id):
    if rank:
        comm = connect(unique_id=unique_id, rank=1, world_size=2, device="cpu", timeout=DEADLINE)
    else:
        comm = stock_rank(bytes(unique_id), 0, 2)
    return comm.all_reduce(torch.tensor([10**rank])).item()


def test_by_unique_id_it_makes_the_warm_up_call(crowd):
    assert results(crowd.ranks(_by_id, 2, get_unique_id("cpu"))) == [11] * 2


def _guest(listener):
    port = listener.getsockname()[1]
    listener.close()
    return connect(HOST, port, 1, 2, "cpu", timeout=DEADLINE).all_reduce(torch.ones(1)).item()


def test_a_bound_socket_leaves_no_window_and_is_closed_once_all_have_joined(crowd):
    listener = socket.create_server((HOST, 0))
    address, guest = listener.getsockname(), crowd.start(_guest, listener)
    with connect(HOST, 0, 0, 2, "cpu", timeout=DEADLINE, listen_socket=listener) as comm:
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        assert comm.all_reduce(torch.ones(1)).item() == guest.result() == 2


def test_a_world_of_one_is_an_identity():
    with connect(HOST, 0, 0, 1, "cpu") as comm:
        assert comm.all_reduce(torch.ones(1)).item() == 1


def _accepts(address):
    with contextlib.suppress(ConnectionError), socket.create_connection(address):
        return True
    return False


def _wait_alone(port, rank):
    connect(HOST, 0, 0, 1, "cpu").destroy()  # torch keeps a few descriptors from first use
    before = holdings()
    error = caught(connect, HOST, port, rank, 2, "cpu", timeout=0.1).error
    tell((type(error), error.ranks))
    outcome = caught(lambda: tell() or connect(HOST, port, rank, 2, "cpu", timeout=DEADLINE))
    kind = type(outcome.error)
    del outcome  # its traceback holds any socket that Python was just then making
    gc.collect()
    assert_holds_no_more_than(before)
    return kind


@pytest.mark.parametrize("rank", [0, 1])
def test_a_lone_rank_times_out_or_is_interrupted_and_leaves_nothing(crowd, port, rank):
    child = crowd.start(_wait_alone, port, rank)
    assert child.hear() == (GroupTimeoutError, [1 - rank])
    child.hear()
    if not rank:
        eventually(lambda: _accepts((HOST, port)))
        _its_store(port, 1, 2).wait([KEY])
        assert not _accepts(("127.0.0.2", port))
    child.signal(signal.SIGINT)
    assert child.result(DEADLINE / 6) is KeyboardInterrupt


def test_a_port_that_another_program_holds(port):
    with socket.create_server((HOST, port)):
        with pytest.raises(RendezvousError, match=r"cannot listen.*another port"):
            connect(HOST, port, 0, 2, "cpu")
        with pytest.raises(GroupTimeoutError, match="does not answer as a TCPStore"):
            connect(HOST, port, 1, 2, "cpu", timeout=0.1)


def _host_a_store(port, value):
    store = _its_store(port, 0, 2)
    if value is None:
        return
    store.set(KEY, value)
    await_parent()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_what_rank_zero_posts_is_never_unpickled(crowd, port, tmp_path):
    crowd.start(_host_a_store, port, pickle.dumps([Trap(tmp_path / "ran"), bytes(128)]))
    with pytest.raises(RendezvousError, match="not a unique id"):
        connect(HOST, port, 1, 2, "cpu", timeout=DEADLINE)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(RendezvousError, match="earlier group"):
        connect(HOST, port, 1, 2, "cpu", timeout=DEADLINE)


def test_a_rank_zero_that_exits_first_is_named(crowd, port):
    crowd.start(_host_a_store, port, None)
    with pytest.raises(PeerLostError) as raised:
        connect(HOST, port, 1, 2, "cpu", timeout=DEADLINE)
    assert raised.value.ranks == [0]


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({}, TypeError, "give host and port, or unique_id"),
        ({"host": HOST, "unique_id": bytes(128)}, TypeError, "not both"),
        ({"unique_id": "AAAA"}, TypeError, "decode base64"),
        ({"unique_id": bytes(12)}, ValueError, "128 bytes"),
        ({"host": HOST, "port": 0}, ValueError, "listen_socket"),
        ({"host": HOST, "port": 0, "rank": 2}, ValueError, "rank must be"),
    ],
)
def test_bad_arguments_are_refused(options, kind, text):
    with pytest.raises(kind, match=text):
        connect(**{"rank": 0, "world_size": 2, "device": "cpu", "timeout": 0} | options)
