"""Our client speaks the installed torch's store protocol."""

import contextlib
import random
import re
from pathlib import Path

import pytest
import torch
from torch.distributed import TCPStore

from stateless_pg._core.deadline import Deadline
from stateless_pg._os import sockets
from stateless_pg._os.address import resolve
from stateless_pg._os.listening import listen_at
from stateless_pg._store import client
from stateless_pg._store.torch_store import StoreHost
from tests.support import HOST


def test_request_numbers_are_those_in_torchs_header():
    folder = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d"
    if not (folder / "TCPStoreBackend.hpp").exists():
        pytest.skip("this torch ships no such header; the next test still talks to its server")
    header = (folder / "TCPStoreBackend.hpp").read_text()
    body = re.search(r"enum class QueryType : uint8_t \{(.*?)\}", header, re.DOTALL)[1]
    assert "=" not in body, "the names are no longer numbered by their order"
    names = re.findall(r"\w+", re.sub(r"//.*", "", body))
    used = ["VALIDATE", "GET", "ADD", "CHECK", "DELETE_KEY", "APPEND", "PING"]
    for name in used:
        assert getattr(client, name) == names.index(name)
    magic = re.search(r"validationMagicNumber = (\w+);", header)[1]
    assert int(magic, 16) == client.VALIDATION_MAGIC


@pytest.fixture
def host():
    with contextlib.closing(StoreHost(listen_at(resolve(HOST, 0, Deadline(5)), "port"))) as made:
        made.start()
        yield made


def test_a_guest_reads_what_torchs_client_wrote(host):
    host.set("theirs", b"xy" * 100_000)
    with sockets.connect(host.endpoint, lambda: None) as connected:
        guest = client.GuestClient(connected, lambda: None)
        assert guest.has("theirs") and not guest.has("absent")
        assert guest.get("theirs", 200_000) == b"xy" * 100_000


def test_the_server_stays_in_step_with_its_store_whatever_the_size(host):
    theirs = TCPStore(HOST, host.endpoint.port, wait_for_workers=False)
    noise, before = random.Random(0).randbytes(9 << 20), theirs.num_keys()
    sizes = [0, 1, 9, 65_000, 1 << 16, 300_000, 4 << 20, len(noise)]
    with contextlib.closing(client.LocalClient(host.endpoint)) as ours:
        for key, size in enumerate(sizes):
            ours.append(key, noise[:size])
            assert bytes(ours.get(key, size)) == noise[:size]
            ours.append(key, b"more")
        assert theirs.num_keys() == before + len(sizes)
        for key, size in enumerate(sizes):
            ours.expect(len(sizes) - 1, len(noise) + 4)  # mostly a wrong guess
            assert bytes(ours.get(key, size + 4)) == noise[:size] + b"more"
            ours.delete(key, size)
        ours.flush()
        assert theirs.num_keys() == before
