"""torch's store heeds neither a timeout nor Ctrl-C as it connects. The calls that open it do."""

import math
import os
import socket
from datetime import timedelta

import pytest
from torch.distributed import TCPStore

from stateless_pg import (
    GroupTimeoutError,
    RendezvousServer,
    StatelessProcessGroup,
)
from stateless_pg._store import torch_store
from tests.support import DEADLINE, HOST, await_parent, caught, eventually, holdings, tell
from tests.support.groups import create, expect, join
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
    group = join(server.address, 0, 1, timeout=TIMEOUT)
    hosts.write_text(f"{HOST} localhost\n")  # torch's client asks for the IPv6 form
    group.store.set("key", "needs no name")
    tell(group.store.get("key"))
    tell(stalled(create, 29500, 0, 1, timeout=TIMEOUT))
    await_parent()


@pytest.mark.long
def test_a_silent_name_server_is_a_timeout_that_names_it(crowd, tmp_path):
    with Network(0):  # skips where namespaces cannot be made
        # Spawned, as torch asks no more in a process where one look-up has failed.
        child = crowd.start(_with_a_silent_name_server, tmp_path, start_method="spawn")
    assert child.hear() == b"needs no name"
    expect_timeout(child.hear(), [0], "the store did not start")


@pytest.mark.long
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
