"""A store that is full refuses, says what to do, and loses nothing that it had taken."""

import random

import pytest

from stateless_pg import RendezvousError, RendezvousServer
from stateless_pg._group.server.coordinator import user_store
from tests.support import await_parent, caught, eventually, resident_bytes, tell
from tests.support.groups import expect, fails, in_threads, join, store_of

MIB = 1 << 20
NOISE = random.Random(0).randbytes(9 * MIB)


@pytest.fixture
def server(monkeypatch):
    """It holds 8 MiB, and once its groups have gone, nothing."""
    monkeypatch.setenv("STATELESS_PG_STORE_MIB", " 8\n")
    with RendezvousServer() as started:
        yield started
        storage = started._server._loop.coordinator.shared.storage
        eventually(lambda: storage.used == 0 and store_of(started).num_keys() == 0)


def test_a_send_that_does_not_fit_is_refused_whole_and_can_be_made_again(server):
    with join(server.address, 0, 1) as group:
        group.send_obj(NOISE[: 3 * MIB], 0)
        outcome = caught(group.send_obj, NOISE[: 7 * MIB], 0)
        expect(outcome, RendezvousError, None, "is full", "STATELESS_PG_STORE_MIB")
        group.send_obj(NOISE[MIB : 5 * MIB], 0)
        assert [group.recv_obj(0) for _ in "12"] == [NOISE[: 3 * MIB], NOISE[MIB : 5 * MIB]]
        group.barrier()  # by which the server has heard that they were taken
        group.send_obj(NOISE[2 * MIB :], 0)
        assert group.recv_obj(0) == NOISE[2 * MIB :]


def test_an_object_that_waits_for_its_reader_moves_to_torchs_store_by_itself(server):
    with join(server.address, 0, 1) as group:
        group.send_obj(NOISE[: 3 * MIB], 0)
        eventually(lambda: store_of(server).num_keys(write_back=False) == 3)  # a record, two chunks
        assert group.recv_obj(0) == NOISE[: 3 * MIB]


def test_a_collective_that_does_not_fit_fails_on_every_rank_and_in_no_other_group(server):
    def job(rank):
        with join(server.address, rank, 2) as group:
            return caught(group.broadcast_obj, NOISE, 0)

    with join(server.address, 0, 1, "bystander") as bystander:
        bystander.send_obj(NOISE[:MIB], 0)
        for outcome in in_threads(job, 2):
            expect(outcome, RendezvousError, None, "is full")
        assert bystander.recv_obj(0) == NOISE[:MIB]


WRITES = {
    "set": lambda store, value: store.set("held", value * 3),
    "multi_set": lambda store, value: store.multi_set(["held", "new"], [value * 2, value]),
    "append": lambda store, value: store.append("held", value),
    "compare_set": lambda store, value: store.compare_set("new", "", value),
    "queue_push": lambda store, value: store.queue_push("new", value),
}


@pytest.mark.parametrize("call", WRITES)
@pytest.mark.parametrize("limit", ["the server's", "the group's"])
def test_a_write_that_does_not_fit_changes_nothing(server, monkeypatch, limit, call):
    if limit == "the group's":
        monkeypatch.setattr(user_store, "MOST_BYTES", 7 * MIB)
    held, value = NOISE[: 6 * MIB], NOISE[: 3 * MIB]
    with join(server.address, 0, 1) as group:
        store = group.store
        store.set("held", held)
        phrase = "7 MiB at most" if limit == "the group's" else "is full"
        expect(caught(WRITES[call], store, value), RendezvousError, None, phrase)
        assert store.get("held") == held and not store.check(["new"])
        store.set("held", NOISE[MIB : 7 * MIB])  # in place of the old, it fits
        assert store.delete_key("held") and group.all_gather_obj("usable") == ["usable"]
        store.set("new", value)


def test_empty_values_count_too(server):
    with join(server.address, 0, 1) as group:
        keys = [str(number) for number in range(20_000)]
        fails(RendezvousError, group.store.multi_set, keys, [b""] * len(keys))
        assert group.store.num_keys() == 0


def test_a_small_request_cannot_make_a_huge_answer(server):
    with join(server.address, 0, 1) as group:
        group.store.set("key", NOISE[:MIB])
        expect(caught(group.store.multi_get, ["key"] * 3000), RendezvousError, None, "256 MiB")


@pytest.mark.long
def test_the_servers_memory_stays_near_its_limit_however_much_is_offered(crowd, monkeypatch):
    def measured():
        with RendezvousServer() as running:
            before = resident_bytes()
            tell(running.address)
            await_parent()
            return resident_bytes() - before

    monkeypatch.setenv("STATELESS_PG_STORE_MIB", "8")
    child, refused = crowd.start(measured), 0
    with join(child.hear(), 0, 1) as group:
        for number in range(100):
            for write, *arguments in (
                (group.store.set, str(number), NOISE[:MIB]),
                (group.send_obj, NOISE[:MIB], 0),
            ):
                try:
                    write(*arguments)
                except RendezvousError:
                    refused += 1
        child.resume()
        assert refused == 193 and child.result() < 48 * MIB


@pytest.mark.parametrize("text", ["0", "-1", "1.5", "8Mi", "lots"])
def test_a_limit_that_is_no_whole_number_is_refused(monkeypatch, text):
    monkeypatch.setenv("STATELESS_PG_STORE_MIB", text)
    assert "STATELESS_PG_STORE_MIB" in str(fails(ValueError, RendezvousServer))
