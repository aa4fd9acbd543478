"""A server in a container must refuse objects before the kernel kills it for holding them."""

import os

import pytest

from stateless_pg import RendezvousError, RendezvousServer
from stateless_pg._os import memory
from tests.support import caught
from tests.support.groups import expect, join

MACHINE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
V1 = "5:cpu,cpuacct:/other\n4:memory:/docker/a:b\n0::/\n"


@pytest.mark.parametrize(
    "groups, files, expected",
    [
        (None, {}, MACHINE),
        ("0::/\n", {"memory.max": "max"}, MACHINE),
        ("0::/\n", {"memory.max": 4096}, 4096),
        ("0::/pod/one\n", {"pod/memory.max": 4096, "pod/one/memory.max": 8192}, 4096),
        ("0::/pod/one\n", {"pod/one/memory.max": "max", "pod/two/memory.max": 4096}, MACHINE),
        (V1, {"memory/docker/a:b/memory.limit_in_bytes": 4096}, 4096),
        (V1, {"memory/memory.limit_in_bytes": 8192}, 8192),
        (V1, {"memory/memory.limit_in_bytes": 9223372036854771712}, MACHINE),
    ],
)
def test_the_lowest_limit_above_the_process_counts(tmp_path, groups, files, expected):
    texts = {f"sys/fs/cgroup/{name}": f"{value}\n" for name, value in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.limit(tmp_path) == expected


def test_a_server_holds_half_of_it(monkeypatch):
    monkeypatch.setattr(memory, "limit", lambda: 2 << 20)
    with RendezvousServer() as server, join(server.address, 0, 1) as group:
        expect(caught(group.send_obj, bytes(1 << 20), 0), RendezvousError, None, "1,048,576")
