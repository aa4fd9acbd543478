"""`group.store` does what torch's TCPStore does, for its own group alone."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed import DistStoreError, PrefixStore, QueueEmptyError, TCPStore

from stateless_pg import ClosedError, RendezvousServer
from tests.support import DEADLINE, HOST
from tests.support.groups import await_waiters, create, fails, join

PATIENCE = timedelta(seconds=DEADLINE)
KEYS = ["a", "b", "a/b", "", "ka", "qa", "é", "x" * 300]
VALUES = [b"", b"0", b"12", b"-5", "text", "é", b"\xff\0", bytes(70_000)]
#: torch's C++ code has no way to call these on a store that is written in Python.
PYTHON_ONLY = {"list_keys", "queue_push", "queue_pop", "queue_len"}


@pytest.fixture
def ours():
    with create(0, 0, 1) as group:
        yield group.store


@pytest.fixture
def theirs():
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    return TCPStore(HOST, port, None, True, PATIENCE, master_listen_fd=listener.detach())


def random_call(rng, reference, names):
    """One that `reference` answers without waiting, or None."""
    name, key, value = rng.choice(names), rng.choice(KEYS), rng.choice(VALUES)
    keys = rng.choices(KEYS, k=rng.randrange(4))
    queue = rng.choice(["jobs", "more"])
    held = reference.get(key) if reference.check([key]) else None
    match name:
        case "set" | "append":
            return name, key, value
        case "get" if held is not None:
            return name, key
        case "delete_key":
            return name, key
        case "add" if held is None or (len(held) < 18 and held.removeprefix(b"-").isdigit()):
            return name, key, rng.choice([0, 1, -7, 1 << 40])
        case "compare_set":
            return name, key, rng.choice([held or b"", rng.choice(VALUES)]), value
        case "check":
            return name, keys + [queue] * rng.randrange(2)
        case "wait" | "multi_get" if keys and reference.check(keys):
            return name, keys
        case "multi_set":
            return name, keys, rng.choices(VALUES, k=len(keys))
        case "queue_push":
            return name, queue, value
        case "queue_pop":
            return name, queue, bool(reference.queue_len(queue) and rng.randrange(2))
        case "queue_len":
            return name, queue
        case "barrier":
            return name, f"barrier {rng.random()}", 1
        case "num_keys" | "list_keys" | "has_extended_api":
            return (name,)
    return None


def outcome(store, name, *arguments):
    if name == "compare_set":  # torch's takes two of one type
        arguments = arguments[0], *(a.encode() if type(a) is str else a for a in arguments[1:])
    try:
        result = getattr(store, name)(*arguments)
    except QueueEmptyError:
        return "empty"
    return sorted(result) if name == "list_keys" else result


@pytest.mark.long
@pytest.mark.parametrize("prefixed", [False, True], ids=["itself", "through PrefixStore"])
def test_every_method_agrees_with_torchs_store(ours, theirs, prefixed):
    names = {name for name in dir(dist.Store) if name[0] != "_"}
    names -= {"clone", "set_timeout", "timeout"}
    if prefixed:
        ours, theirs, names = PrefixStore("p", ours), PrefixStore("p", theirs), names - PYTHON_ONLY
    rng, made = random.Random(prefixed), set()
    for _ in range(1000):
        if call := random_call(rng, theirs, sorted(names)):
            assert outcome(ours.clone(), *call) == outcome(theirs, *call), call
            made.add(call[0])
            if call[0] == "barrier":  # torch's general one names its keys otherwise than TCPStore's
                for store, suffix in product((ours, theirs), ("", "/num_members", "/last_member")):
                    store.delete_key(call[1] + suffix)
    assert made == names


def test_what_a_prefix_store_cannot_pass_on_raises(ours):
    prefixed = PrefixStore("p", ours)
    for name in PYTHON_ONLY & set(dir(dist.Store)):
        arguments = {"list_keys": (), "queue_push": ("jobs", "value")}.get(name, ("jobs",))
        with pytest.raises(NotImplementedError):
            getattr(prefixed, name)(*arguments)


@pytest.mark.parametrize("prefixed", [False, True], ids=["itself", "through PrefixStore"])
def test_a_timeout_is_the_error_that_torchs_store_raises(ours, prefixed):
    store = PrefixStore("p", ours) if prefixed else ours
    assert store.timeout == PATIENCE
    with pytest.raises(DistStoreError):
        store.wait(["absent"], timedelta(seconds=0.01))
    store.set_timeout(timedelta(seconds=0.01))
    with pytest.raises(DistStoreError):
        store.get("absent")


@pytest.mark.parametrize("value", ["text", "", "1_000", "1.5", "12 monkeys", str(2**63 - 1)])
def test_adding_to_what_is_no_number_raises_and_changes_nothing(ours, value):
    ours.set("key", value)
    fails(ValueError, ours.add, "key", 1)
    assert ours.get("key") == value.encode()


def test_bad_arguments_are_refused_and_break_nothing():
    with create(0, 0, 1) as group:
        store = group.store
        fails(TypeError, store.set, "key", 1)
        fails(TypeError, store.wait, "one key")
        fails(ValueError, store.multi_set, ["a", "b"], ["only one"])
        fails(ValueError, store.add, "key", 2**63)
        fails(ValueError, store.set, "k" * 8192, "")
        fails(ValueError, store.set, "key", bytes(15 << 20))
        assert store.num_keys() == 0 and group.all_gather_obj(1) == [1]
    fails(ClosedError, store.check, ["key"])


def test_waits_end_when_their_keys_come_and_hold_up_no_other_thread(port):
    with create(port, 0, 1) as group, ThreadPoolExecutor(4) as pool:
        store = group.store
        calls = [
            pool.submit(store.get, "value"),
            pool.submit(store.multi_get, ["value", "sum"]),
            pool.submit(store.wait, ["sum", "jobs"]),
            pool.submit(store.queue_pop, "value"),
        ]
        await_waiters(port, 4)
        store.append("value", "v")
        store.add("sum", 2)
        store.queue_push("jobs", "j")
        assert [call.result(DEADLINE) for call in calls[:3]] == [b"v", [b"v", b"2"], None]
        assert not calls[3].done()
        store.queue_push("value", "q")
        assert calls[3].result(DEADLINE) == b"q"


@pytest.mark.long
@pytest.mark.ranks(3)
def test_ranks_that_race_count_once_each_and_pop_each_item_once(group):
    store, counts, items = group.store, [], []
    for number in range(50):
        counts.append(store.add("count", 1))
        store.queue_push("jobs", f"{group.rank} {number}")
        items.append(store.queue_pop("jobs"))
    winner = store.compare_set("leader", "", str(group.rank))
    counts, items, winners = zip(*group.all_gather_obj((counts, items, winner)), strict=True)
    assert sorted(n for each in counts for n in each) == list(range(1, 151))
    assert len({item for each in items for item in each}) == 150 and len(set(winners)) == 1


def test_a_group_sees_only_its_own_keys_and_no_object():
    with RendezvousServer() as server, join(server.address, 0, 1) as first:
        first.store.set("key", "first")
        first.store.queue_push("jobs", "first")
        first.send_obj("unread", 0)
        for other in (join(server.address, 0, 1), first.subgroup([0])):
            with other:
                store = other.store
                assert (store.list_keys(), store.num_keys(), store.queue_len("jobs")) == ([], 0, 0)
                assert not store.check(["key"]) and not store.delete_key("key")
                store.set("key", "other")
        assert first.store.list_keys() == ["key"] and first.store.get("key") == b"first"
        assert first.store.queue_pop("jobs") == b"first" and first.recv_obj(0) == "unread"


@pytest.mark.ranks(3)
@pytest.mark.parametrize("prefixed", [False, True], ids=["itself", "through PrefixStore"])
def test_gloo_can_be_built_on_it(group, prefixed):
    store = PrefixStore("gloo", group.store) if prefixed else group.store
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=HOST)]
    gloo = dist.ProcessGroupGloo(store, group.rank, group.world_size, options)
    gloo.allreduce([total := torch.tensor([group.rank + 1])]).wait(PATIENCE)
    assert total.item() == 6
    group.barrier()
