"""torch's store heeds neither a timeout nor Ctrl-C as it connects. The calls that open it do."""

import math
import os
import signal
import socket
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from stateless_pg import (
    AbortedError,
    GroupTimeoutError,
    PeerLostError,
    RendezvousServer,
    StatelessProcessGroup,
)
from stateless_pg._store import torch_store
from stateless_pg.integrations.torch_distributed import to_process_group
from tests.support import DEADLINE, HOST, await_parent, caught, eventually, holdings, tell
from tests.support.groups import await_sleep, create, expect, freeze, idle, join, serve
from tests.support.namespaces import Network, silent_name_server

TIMEOUT = 1
ADVICE = "check that the name server answers"


def expect_timeout(outcome, ranks, *phrases):
    expect(outcome, GroupTimeoutError, ranks, ADVICE, *phrases)
    assert TIMEOUT <= outcome.seconds < TIMEOUT + 1


def _with_a_silent_name_server(folder):
    hosts = folder / "hosts"
    hosts.write_text(f"{HOST} localhost\n::ffff:{HOST} mapped\n")
    name_server = silent_name_server(hosts, folder)
    name_server.settimeout(DEADLINE)

    def stalled(function, *args, **kwargs):
        outcome = caught(function, *args, **kwargs)
        name_server.recv(512)
        return outcome

    server = RendezvousServer()
    first, second = (join(server.address, 0, 1, name, timeout=TIMEOUT) for name in "ab")
    hosts.write_text(f"{HOST} localhost\n")  # torch's client asks for the IPv6 form
    tell((stalled(lambda: first.store), first.all_gather_obj("still usable")))
    tell((stalled(to_process_group, second, "gloo"), caught(second.barrier)))
    tell(stalled(create, 29500, 0, 1, timeout=TIMEOUT))
    await_parent()


def test_a_silent_name_server_is_a_timeout_that_names_it(crowd, tmp_path):
    with Network(0):  # skips where namespaces cannot be made
        # Spawned, as torch asks no more in a process where one look-up has failed.
        child = crowd.start(_with_a_silent_name_server, tmp_path, start_method="spawn")
    opening, gathered = child.hear()
    expect_timeout(opening, [0], "store on group")
    assert gathered == ["still usable"]
    converting, later = child.hear()
    expect_timeout(converting, [0], "to_process_group on group")
    expect(later, GroupTimeoutError, [0], ADVICE)
    expect_timeout(child.hear(), [0], "the store did not start")


@pytest.fixture
def opening(crowd):
    """Starts a member that opens `group.store` on a frozen server. Returns the two."""

    def job(address, timeout):
        group = join(address, 0, 1, timeout=timeout)
        idle(group)
        tell()
        tell(caught(lambda: group.store))
        return caught(group.barrier, 0)

    def start(timeout):
        server = crowd.start(serve)
        member = crowd.start(job, server.hear(), timeout)
        member.hear()
        freeze(server)
        member.resume()
        member.hear()
        return server, member

    return start


def test_opening_a_frozen_servers_store_times_out(opening):
    _, member = opening(TIMEOUT)
    expect_timeout(member.hear(), [0], "frozen")
    member.result()


def test_ctrl_c_ends_the_opening_and_breaks_the_group(opening):
    _, member = opening(math.inf)
    await_sleep(member)
    sent = member.signal(signal.SIGINT)
    outcome = member.hear()
    expect(outcome, KeyboardInterrupt)
    assert outcome.ended - sent < 0.2
    expect(member.result(), AbortedError, [0], "KeyboardInterrupt")


def test_the_servers_death_ends_the_opening(opening):
    server, member = opening(math.inf)
    await_sleep(member)
    killed = server.kill()
    outcome = member.hear()
    expect(outcome, PeerLostError, [], "the server died")
    assert outcome.ended - killed < 1


def test_from_env_times_out_on_a_silent_store_of_torchruns(crowd):
    def job():
        with socket.create_server((HOST, 0)) as silent:
            os.environ.clear()
            os.environ.update(RANK="1", WORLD_SIZE="2", TORCHELASTIC_USE_AGENT_STORE="True")
            os.environ.update(MASTER_ADDR=HOST, MASTER_PORT=str(silent.getsockname()[1]))
            tell(caught(StatelessProcessGroup.from_env, timeout=TIMEOUT))
            await_parent()

    expect_timeout(crowd.start(job).hear(), [], "torchrun's store")


def test_attempts_go_on_until_the_store_is_up_and_its_calls_get_the_full_timeout(crowd, port):
    def job():
        torch_store._ATTEMPT_SECONDS = 0.1
        attempts, hosts = [], []

        def counted(*args, **kwargs):
            attempts.append(args)
            if len(attempts) == 2:
                listener = socket.create_server((HOST, port))
                hosts.append(TCPStore(HOST, port, None, True, master_listen_fd=listener.detach()))
            return TCPStore(*args, **kwargs)

        torch_store.TCPStore = counted
        client = torch_store.open_client(HOST, port, 77, lambda: None)
        return len(attempts), client.timeout, torch_store.PrefixStore("", client).timeout

    attempts, *timeouts = crowd.start(job).result()
    assert attempts >= 2
    assert timeouts == [timedelta(seconds=77)] * 2


def test_an_attempt_that_was_given_up_comes_to_an_end(crowd, port):
    def job():
        def give_up():
            raise LookupError

        torch_store._ATTEMPT_SECONDS, before = 0.2, holdings()
        outcome = caught(torch_store.open_client, HOST, port, math.inf, give_up)
        eventually(lambda: holdings() == before)
        return outcome

    expect(crowd.start(job).result(), LookupError)
