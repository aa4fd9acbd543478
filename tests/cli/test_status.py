"""`stateless-pg status` says why a job is stuck."""

import json
import re
import socket
import threading
import time

import pytest
import torch

from stateless_pg import RendezvousServer
from stateless_pg.cli import main
from stateless_pg.weights import recv_weights_into, send_weights
from tests.support import HOST, eventually
from tests.support.groups import (
    await_call,
    await_waiters,
    create,
    freeze,
    idle,
    join,
    serve,
    status,
)
from tests.support.raw import RawClient
from tests.support.weights import connect


@pytest.fixture
def run(capsys):
    def printed(*arguments, code=0):
        assert main(["status", *arguments]) == code
        out, err = capsys.readouterr()
        return err if code else out

    return printed


@pytest.mark.parametrize("backend", ["shm", "gloo", "stand-in"])
def test_it_shows_the_call_that_the_user_made(crowd, port, backend):
    def job(rank):
        group = create(port, rank, 2)
        pushing, pulling = connect(group, backend), connect(group, backend)
        alone = group.subgroup([0, 1])
        calls = [
            (send_weights, pushing, {"w": torch.ones(1)}),
            (recv_weights_into, pulling, {"w": torch.ones(1)}, 1),
            (group.recv, torch.ones(1), 1),
            (alone.broadcast, torch.ones(1), 1),
        ]
        for function, *arguments in calls if rank == 0 else ():
            threading.Thread(target=function, args=arguments, daemon=True).start()
        idle(group)

    crowd.ranks(job, 2)
    await_call(port, "send_weights", "recv_weights_into", "recv(src=1)", "broadcast(src=1)")


def test_it_shows_who_waits_in_what_for_how_long_and_who_is_missing(crowd, port, run):
    def job(rank):
        group = create(port, rank, 3)
        return [group.barrier, lambda: group.recv_obj(2), lambda: idle(group)][rank]()

    began = time.monotonic()
    ranks = crowd.ranks(job, 3)
    await_call(port, "barrier", "recv_obj(src=2)")
    time.sleep(0.2)
    report, host = json.loads(run(f"{HOST}:{port}", "--json")), socket.gethostname()
    for member in report["groups"][0]["members"][:2]:
        assert 0.2 <= member["waiting"][0].pop("seconds") <= time.monotonic() - began
    waits = [[{"call": "barrier"}], [{"call": "recv_obj(src=2)"}], []]
    members = [
        {"rank": rank, "host": host, "pid": child.pid, "left": None, "waiting": waits[rank]}
        for rank, child in enumerate(ranks)
    ]
    group = {"name": "", "state": "live", "cause": None, "world_size": 3, "missing": [1, 2]}
    assert report == {"version": 1, "groups": [group | {"members": members}]}

    text = re.sub(r"for \d+\.\d s", "for T", run(f"{HOST}:{port}"))
    assert [" ".join(line.split()) for line in text.splitlines()] == [
        "group (unnamed): live, world size 3",
        "missing: ranks 1 and 2",
        "rank host pid state",
        f"0 {host} {ranks[0].pid} in barrier for T",
        f"1 {host} {ranks[1].pid} in recv_obj(src=2) for T",
        f"2 {host} {ranks[2].pid} not waiting",
    ]


def test_it_shows_groups_that_are_forming_or_broken(crowd, run):
    def job(rank):
        group = join(server.address, rank, 3, "trainer")
        idle(group)
        group.shrink()

    with RendezvousServer() as server:
        assert run(server.address) == "no groups\n"
        ranks = crowd.ranks(job, 3)
        [rank.hear() for rank in ranks]
        ranks[2].kill()
        eventually(lambda: status(server.address)[0]["members"][2]["left"])
        ranks[0].resume()
        await_call(server.address, "shrink")
        crowd.start(join, server.address, None, 3, "rollout")
        await_waiters(server.address, 2)
        broken, shrinking, forming = run(server.address).split("\n\n")
    assert '"trainer": broken' in broken and f"cause: rank 2 (pid {ranks[2].pid}" in broken
    assert broken.endswith("died")
    assert "missing: rank 1" in shrinking and "in shrink for" in shrinking
    assert '"rollout": forming' in forming and "missing: ranks 1 and 2" in forming
    assert re.search(r"any .* in join for", forming)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_text_from_clients_never_reaches_the_terminal_as_codes(run, options):
    codes = "\x1b[2J\x9b\x7f\r\u202e"
    with RendezvousServer() as server, RawClient(server.address) as client:
        client.hello(host=f"host{codes}")
        client.send("join", f"name{codes}", 1, 0)
        client.send("fail", ["aborted", f"cause{codes}", [0], ""])
        client.send("waiting", f"call{codes}", 1.0, [])
        await_call(server.address, f"call{codes}")
        text = run(server.address, *options)
    assert text.replace("\n", "").isprintable()
    assert len(set(re.findall(r"(host|name|cause|call)\\+(?:x|u00)1b", text))) == 4


def test_a_server_that_is_absent_or_frozen_is_reported_on_time(crowd, port, run):
    assert "nothing listens there" in run(f"{HOST}:{port}", code=1)
    server = crowd.start(serve)
    address = server.hear()
    freeze(server)
    began = time.monotonic()
    assert "frozen" in run(address, "--timeout", "0.1", code=1)
    assert time.monotonic() - began < 1.1


def test_it_reads_the_token_from_the_environment(run, monkeypatch):
    with RendezvousServer(token="secret") as server:
        assert "STATELESS_PG_TOKEN" in run(server.address, code=1)
        monkeypatch.setenv("STATELESS_PG_TOKEN", "secret")
        assert run(server.address) == "no groups\n"
