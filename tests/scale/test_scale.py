"""Small versions of `python -m tests.scale`, with nothing timed."""

from unittest.mock import Mock

import pytest

from stateless_pg._group.protocol import framing
from stateless_pg._group.server.coordinator import Coordinator, Peer, Storage
from tests.group.simulation.network import DictStore
from tests.scale import endurance, limits, sizes

pytestmark = pytest.mark.long


@pytest.mark.parametrize("measure, size", [(sizes.of_threads, 48), (sizes.of_processes, 6)])
def test_a_crowd_joins_meets_shrinks_and_resumes(measure, size):
    assert tuple(measure(size)) == sizes.PHASES


def test_ranks_that_are_threads_of_the_server_get_few_messages_each_as_they_join():
    coordinator, size = Coordinator(10**6, Storage(DictStore(), 1 << 20)), 500
    for rank in range(size):
        coordinator.receive(Peer("here", 1, "here", hosting=True), ["join", "", size, rank], 0.0)
    assert size <= len(coordinator.out.messages) < 3 * size


def test_a_change_by_every_rank_costs_the_store_few_reads_each():
    store, size = DictStore(), 100
    store.get = Mock(wraps=store.get)
    coordinator = Coordinator(10**6, Storage(store, 1 << 20), resume_within=1.0)
    peers = [Peer("here", 1, "here", hosting=False) for _ in range(size)]
    for rank, peer in enumerate(peers):
        coordinator.receive(peer, ["join", "", size, rank], 0.0)
    for peer in peers:
        coordinator.transfer(peer, ["store", 1, 0], framing.pack(["add", b"count", 1]), 0.0)
    assert store.get.call_count < 3 * size


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_rebuilding_leaves_nothing(backend):
    assert [endurance.misses(*readings) for readings in endurance.rebuilds(9, backend)] == [[], []]


def test_a_leak_would_be_seen(monkeypatch):
    kept = []
    monkeypatch.setattr(endurance, "_on_tensors", lambda *_: kept.append([]))
    # The warm-up, a tenth of these, must reach the collective that maps the group's board.
    assert endurance.misses(*endurance.operations(1200)[0]) == ["Python objects"]


@pytest.mark.parametrize("case", limits.CASES)
def test_too_few_descriptors_get_an_error_that_names_a_limit_which_is_enough(case):
    assert "ulimit -n" in case(48)
