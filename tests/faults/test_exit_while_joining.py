"""A daemon thread that is joining as its process exits holds up neither that exit nor its peers."""

import threading
import time

import pytest

from stateless_pg import PeerLostError
from stateless_pg._group.client.member import Member
from stateless_pg._os import lifetime
from tests.support import await_parent, caught, eventually
from tests.support.groups import await_waiters, create, expect


@pytest.fixture(autouse=True)
def linger_for_longer_than_the_test_waits(monkeypatch):
    monkeypatch.setenv("STATELESS_PG_LINGER", "600")


def test_an_exit_withdraws_a_thread_that_still_waits_for_the_group(crowd, port, capfd):
    def host():
        threading.Thread(target=create, args=(port, 0, 3), daemon=True).start()
        await_parent()

    leaver, waiter = crowd.start(host), crowd.start(caught, create, port, 1, 3)
    await_waiters(port, 2)
    leaver.resume()
    expect(waiter.result(), PeerLostError, [0], "exited")
    leaver.result()
    assert "Traceback" not in capfd.readouterr().err


def test_a_group_that_forms_just_after_the_exit_began_is_left_at_once(crowd, port):
    def delayed(*arguments):
        formed.set()
        eventually(lambda: lifetime._exiting)
        time.sleep(0.05)
        take_place(*arguments)

    def stay():
        with create(port, 0, 2):
            threading.Event().wait()

    def host():
        Member.__init__ = delayed
        threading.Thread(target=stay, daemon=True).start()
        formed.wait()

    take_place, formed = Member.__init__, threading.Event()
    leaver = crowd.start(host)
    expect(caught(create(port, 1, 2).barrier, 10), PeerLostError, [0], "exited")
    leaver.result()
