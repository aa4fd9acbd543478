"""`stateless-pg serve`."""

import os
import re
import resource
import select
import signal
import socket
import subprocess

import pytest

from stateless_pg import PeerLostError, RendezvousError
from stateless_pg.cli import main
from stateless_pg.testing import get_open_port
from tests.support import DEADLINE, HOST, caught, eventually, results
from tests.support.groups import COMMAND, await_call, expect, fails, idle, is_listening, join
from tests.support.namespaces import Network


def test_it_serves_on_a_port_it_prints_logs_what_happens_and_ends_on_sigterm(crowd, tmp_path):
    def job(rank):
        group = join(address, rank, 2, "roll\x1b[2Jout")
        if rank:
            return idle(group)
        fails(PeerLostError, group.barrier)
        return caught(group.shrink().recv_obj, 0)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "serve", "--port", "0"], cwd=tmp_path, **pipes) as server:
        try:
            assert select.select([server.stdout], [], [], 60)[0]
            address = re.fullmatch(r"listening on (127\.0\.0\.1:\d+)\n", server.stdout.readline())[
                1
            ]
            survivor, victim = crowd.ranks(job, 2)
            victim.hear()
            victim.kill()
            await_call(address, "recv_obj(src=0)")
            server.terminate()
            printed, log = server.communicate(timeout=DEADLINE)
        finally:
            server.kill()
    assert (server.returncode, printed, os.listdir(tmp_path)) == (0, "", [])
    expect(survivor.result(), PeerLostError, [], "the server has closed")
    who = f"pid {victim.pid} on {socket.gethostname()}"
    for event in (f"{who} is joining", "formed with 2", f"({who}) died", "broke", "on SIGTERM"):
        assert event in log
    assert "\x1b" not in log and "Traceback" not in log


def test_it_takes_an_http_port_and_a_token_and_ends_on_ctrl_c(crowd, port, monkeypatch):
    http_port = get_open_port()
    monkeypatch.setenv("STATELESS_PG_TOKEN", "secret")
    options = ["--host", HOST, "--port", str(port), "--http-port", str(http_port)]
    server = crowd.start(main, ["serve", *options])
    with join(f"{HOST}:{port}", 0, 1) as group:
        assert group.all_gather_obj("in") == ["in"] and is_listening(http_port)
    fails(RendezvousError, join, f"{HOST}:{port}", 0, 1, token="guess")
    server.signal(signal.SIGINT)
    assert server.result() == 0
    assert not is_listening(port) and not is_listening(http_port)


@pytest.mark.parametrize("saved", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", " {} \n\n"], ids=ascii)
def test_a_token_file_works_as_people_save_it(crowd, port, tmp_path, monkeypatch, saved):
    token, address, path = "sésame ouvre", f"{HOST}:{port}", tmp_path / "token"
    path.write_bytes(saved.format(token).encode())
    monkeypatch.setenv("STATELESS_PG_TOKEN", "the file comes first")
    crowd.start(main, ["serve", "--port", str(port), "--token-file", str(path)])
    for given in (token, path.read_text("utf-8")):
        join(address, 0, 1, token=given).close()
    expect(caught(join, address, 0, 1), RendezvousError, None, "token is wrong")


@pytest.mark.parametrize(
    ("saved", "phrase"),
    [
        (None, "No such file"),
        (b"", "holds no token"),
        (b"\xef\xbb\xbf \r\n", "holds no token"),
        ("secret".encode("utf-16"), "must be UTF-8"),
    ],
    ids=["missing", "empty", "blank", "UTF-16"],
)
def test_a_file_with_no_token_is_refused_and_opens_no_server(crowd, tmp_path, capfd, saved, phrase):
    path = tmp_path / "token"
    if saved is not None:
        path.write_bytes(saved)
    outcome = crowd.start(caught, main, ["serve", "--token-file", str(path)]).result()
    printed = capfd.readouterr()
    assert outcome.error.code == 2 and not printed.out and "Traceback" not in printed.err
    assert phrase in printed.err and str(path) in printed.err


def test_it_raises_its_own_limit_on_descriptors(crowd, port):
    def limited():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1000))
        return main(["serve", "--port", str(port)])

    server = crowd.start(limited)
    eventually(lambda: is_listening(port))
    assert resource.prlimit(server.pid, resource.RLIMIT_NOFILE) == (1000, 1000)


@pytest.mark.parametrize("token", ["", "secret"])
def test_it_warns_if_other_hosts_can_reach_it_with_no_token(crowd, monkeypatch, caplog, token):
    def logged():
        main(["serve", "--host", "0.0.0.0", "--port", "29500"])
        return caplog.text

    monkeypatch.setenv("STATELESS_PG_TOKEN", token)
    with Network(2) as (near, far):
        server = crowd.start(near.run, logged)
        results([crowd.start(far.run, lambda: join(f"{near.ip}:29500", 0, 1).barrier())])
        server.signal(signal.SIGTERM)
        assert ("STATELESS_PG_TOKEN" in server.result()) == (not token)


def test_a_port_that_is_taken_is_one_line_and_a_failure(crowd, capfd):
    with socket.create_server((HOST, 0)) as holder:
        taken = holder.getsockname()[1]
        assert crowd.start(main, ["serve", "--port", str(taken)]).result() == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert f"cannot listen on {HOST}:{taken}" in line
