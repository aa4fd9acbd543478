"""Our client speaks the installed torch's store protocol."""

import re
from pathlib import Path

import pytest
import torch
from torch.distributed import TCPStore

from stateless_pg import RendezvousServer
from stateless_pg._store import client
from tests.support.groups import store_of


def test_request_numbers_are_those_in_torchs_header():
    folder = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d"
    if not (folder / "TCPStoreBackend.hpp").exists():
        pytest.skip("this torch ships no such header; the next test still talks to its server")
    header = (folder / "TCPStoreBackend.hpp").read_text()
    body = re.search(r"enum class QueryType : uint8_t \{(.*?)\}", header, re.DOTALL)[1]
    assert "=" not in body, "the names are no longer numbered by their order"
    names = re.findall(r"\w+", re.sub(r"//.*", "", body))
    used = ["VALIDATE", "GET", "ADD", "CHECK", "DELETE_KEY", "APPEND", "PING"]
    used += ["QUEUE_POP", "QUEUE_LEN"] + ["LIST_KEYS"] * hasattr(TCPStore, "list_keys")
    for name in used:
        assert getattr(client, name) == names.index(name)
    magic = re.search(r"validationMagicNumber = (\w+);", header)[1]
    assert int(magic, 16) == client.VALIDATION_MAGIC


def test_it_and_torchs_client_read_each_others_values():
    def check():
        pass

    with RendezvousServer() as server:
        theirs = store_of(server)
        ours = client.StoreClient(server._server.store.endpoint, check)
        ours.append("ours", [b"a", bytes(100_000), b"z"], check)
        ours.flush(check)
        assert theirs.get("ours") == b"a" + bytes(100_000) + b"z"
        theirs.set("theirs", b"xy" * 100_000)
        assert theirs.check(["theirs"])
        assert ours.get("theirs", 200_000, check) == b"xy" * 100_000
        assert ours.get("absent", 10, check) == b""
        ours.close()


def test_the_server_stays_in_step_with_its_store_whatever_size_it_finds():
    with RendezvousServer() as server:
        theirs = store_of(server)
        ours = client.LocalClient(server._server.store.endpoint)
        for size in (0, 1, 9, 10, 11, 300_000):
            theirs.set("key", b"x" * size)
            assert theirs.check(["key"])
            assert ours.fetch("key", 10) == (b"x" * 10 if size == 10 else None)
            assert ours.fetch("absent", 10) is None
        assert ours.fetch("key", 300_000) == b"x" * 300_000
        ours.close()
