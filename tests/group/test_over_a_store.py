"""The constructor, for ranks that already share a torch Store."""

import socket
from datetime import timedelta

import pytest
from torch.distributed import FileStore, HashStore, PrefixStore, Store, TCPStore

from stateless_pg import GroupTimeoutError, PeerLostError, StatelessProcessGroup
from tests.support import DEADLINE, HOST, await_parent, caught, results, tell
from tests.support.groups import expect, fails, idle, in_threads, listeners
from tests.support.namespaces import Network

PATIENCE = timedelta(seconds=DEADLINE)


def over(store, rank, size, **options):
    return StatelessProcessGroup(rank, size, store, **{"timeout": DEADLINE} | options)


def hold_store(host, port):
    store = TCPStore(host, port, is_master=True, wait_for_workers=False)
    tell()
    await_parent()
    return store.num_keys()


@pytest.mark.parametrize("kind", ["tcp", "prefix", "file"])
def test_groups_form_one_after_another_over_one_store(crowd, tmp_path, kind):
    def job(rank):
        if kind == "file":
            store = FileStore(str(tmp_path / "store"), -1)
        else:
            store = TCPStore(HOST, 29500, timeout=PATIENCE)
            store = PrefixStore("a", PrefixStore("b", store)) if kind == "prefix" else store
        groups = [over(store, rank, 3) for _ in range(5)]
        assert all(group.store is store for group in groups)
        return [group.all_gather_obj((n, rank)) for n, group in enumerate(groups)]

    with Network(1) as (machine,):
        crowd.start(machine.run, hold_store, HOST, 29500).hear()
        gathered = results([crowd.start(machine.run, job, rank) for rank in range(3)])
    assert gathered == [[[(n, rank) for rank in range(3)] for n in range(5)]] * 3


class OneWayStore(Store):
    """A client whose writes land only with its next request, as a TCPStore's may."""

    def __init__(self, values):
        super().__init__()
        self._values, self._in_flight = values, {}

    def set(self, key, value):
        if value:
            self._values[key] = value.encode()
        else:
            self._in_flight[key] = b""

    def check(self, keys):
        self._values.update(self._in_flight)
        self._in_flight.clear()
        return all(key in self._values for key in keys)

    def get(self, key):
        return self._values[key]


def test_the_address_is_gone_from_the_store_before_any_rank_returns():
    values = {}

    def rank_main(rank):
        with over(OneWayStore(values), rank, 2, bind_host=HOST):
            return list(values.values())

    assert in_threads(rank_main, 2) == [[b""]] * 2


def test_prefixes_keep_groups_that_form_at_once_apart():
    store = HashStore()

    def rank_main(number):
        with over(PrefixStore(str(number // 2), store), number % 2, 2, bind_host=HOST) as group:
            return group.all_gather_obj(number)

    assert in_threads(rank_main, 4) == [[0, 1], [0, 1], [2, 3], [2, 3]]


def test_the_failure_contract_holds_without_the_store(crowd, port):
    def job(rank):
        group = over(TCPStore(HOST, port, timeout=PATIENCE), rank, 2)
        assert {ip for ip, _ in listeners()} == ({HOST} if rank == 0 else set())
        idle(group)
        tell(group.all_gather_obj(rank))
        return await_parent() if rank else fails(PeerLostError, group.barrier).ranks

    holder = crowd.start(hold_store, HOST, port)
    holder.hear()
    ranks = crowd.ranks(job, 2)
    [rank.hear() for rank in ranks]
    holder.kill()
    [rank.resume() for rank in ranks]
    assert [rank.hear() for rank in ranks] == [[0, 1]] * 2
    ranks[1].kill()
    assert ranks[0].result() == [1]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_comes_is_named(rank):
    before = listeners()
    outcome = caught(over, HashStore(), rank, 2, timeout=0.1, bind_host=HOST)
    expect(outcome, GroupTimeoutError, [1 - rank])
    assert listeners() == before


@pytest.mark.parametrize(
    ("store_at", "bind_host"), [("0.0.0.0", None), (HOST, "0.0.0.0"), ("10.77.0.1", "0.0.0.0")]
)
def test_a_server_on_every_interface_is_found_though_its_name_is_not(crowd, store_at, bind_host):
    def job(rank):
        socket.sethostname(f"unlisted{rank}")
        store = TCPStore(hosts[0].ip if rank else store_at, 29500, timeout=PATIENCE)
        group = over(store, rank, 2, bind_host=bind_host, timeout=10)
        return group.all_gather_obj(group.local_rank)

    with Network(2) as hosts:
        crowd.start(hosts[0].run, hold_store, HOST, 29500).hear()
        assert results([crowd.start(h.run, job, r) for r, h in enumerate(hosts)]) == [[0, 0]] * 2
