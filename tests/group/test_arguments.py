"""A bad argument fails on its own rank, at once, and spoils nothing."""

import copy
import math
import pickle
import socket

import numpy as np
import pytest

import stateless_pg
from stateless_pg import ClosedError, RendezvousServer, StatelessProcessGroup
from tests.support import HOST, results
from tests.support.groups import WAITS, create, fails


@pytest.mark.ranks(2)
def test_a_bad_call_sends_nothing_and_leaves_the_group_usable(group):
    own, other = group.rank, 1 - group.rank
    on_all = [
        (ValueError, group.broadcast_obj, 1, 2),
        (ValueError, group.gather_obj, 1, -1),
        (TypeError, group.broadcast_obj, [object()], own),
        (TypeError, group.all_gather_obj, object()),
        (TypeError, group.gather_obj, object(), other),
        (TypeError, group.scatter_obj, [object(), object()], own),
        (TypeError, group.scatter_obj, "ab", own),
        (ValueError, group.scatter_obj, [1], own),
        (ValueError, group.barrier, -1),
        (ValueError, group.barrier, math.nan),
        (TypeError, group.barrier, "5"),
        (TypeError, group.split, 1.5),
        (TypeError, group.split, 0, "key"),
    ]
    on_one = [
        (TypeError, group.recv_obj, "1"),
        (TypeError, group.send_obj, 1, True),
        (TypeError, group.send_obj, object(), 1),
        (ValueError, group.subgroup, [1]),
        (ValueError, group.subgroup, [0, 0]),
        (ValueError, group.subgroup, [0, 2]),
        (TypeError, pickle.dumps, group),
        (TypeError, copy.copy, group),
    ]
    for kind, call, *arguments in on_all + on_one * (own == 0):
        fails(kind, call, *arguments)
    group.send_obj("first", 1 - group.rank)
    assert group.recv_obj(np.int64(1 - group.rank)) == "first"
    assert group.all_gather_obj(group.rank) == [0, 1]


@pytest.mark.parametrize(
    ("kind", "change", "phrase"),
    [
        (ValueError, {"rank": 2}, "rank must be from 0 to 1"),
        (ValueError, {"world_size": 0}, "world_size"),
        (TypeError, {"rank": 0.0}, "rank must be an int"),
        (ValueError, {"port": 0}, "listen_socket"),
        (ValueError, {"port": 65536}, "port"),
        (ValueError, {"port": "http"}, "port"),
        (TypeError, {"port": 80.0}, "port"),
        (ValueError, {"host": "127.0.0.1:80"}, "port separately"),
        (TypeError, {"host": None}, "host"),
        (ValueError, {"token": ""}, "token"),
        (TypeError, {"token": 5}, "token"),
        (ValueError, {"timeout": -1}, "math.inf"),
        (TypeError, {"listen_socket": 3}, "socket.socket"),
    ],
)
def test_create_names_the_bad_argument(port, kind, change, phrase):
    good = {"host": HOST, "port": port, "rank": 0, "world_size": 2, "timeout": 0}
    with pytest.raises(kind, match=phrase):
        StatelessProcessGroup.create(**good | change)


def test_a_listen_socket_must_be_bound(port):
    with socket.socket() as unbound, pytest.raises(ValueError, match="bound to a port"):
        create(port, 0, 2, listen_socket=unbound)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:", "127.0.0.1:0", "::1:80", "a b:1"])
def test_join_refuses_what_is_not_an_address(address):
    with pytest.raises(ValueError, match="host:port"):
        StatelessProcessGroup.join(address, "job", 1, timeout=0)


@pytest.mark.parametrize("name", ["", "n" * 256, "\ud800"])
def test_join_refuses_a_name_that_the_server_would(port, name):
    with pytest.raises(ValueError):
        StatelessProcessGroup.join(f"{HOST}:{port}", name, 1, timeout=0)


@pytest.mark.parametrize("name", ["STATELESS_PG_KEEPALIVE", "STATELESS_PG_LINGER"])
def test_a_bad_setting_is_named_and_leaves_the_port_free(port, monkeypatch, name):
    monkeypatch.setenv(name, "soon")
    with pytest.raises(ValueError, match=name):
        create(port, 0, 1)
    monkeypatch.delenv(name)
    RendezvousServer(HOST, port).close()


def test_every_call_after_close_raises_closed_error(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        group.close()
        group.close()
        group.abort("too late to matter")
        for call in [*WAITS.values(), lambda g: g.shrink(), lambda g: g.store]:
            assert str(port) in str(fails(ClosedError, call, group))
        fails(ClosedError, group.send_obj, 1, 0)

    results(crowd.ranks(job, 2))


@pytest.mark.parametrize("name", stateless_pg.errors.__all__)
def test_errors_survive_pickling(name):
    kind = getattr(stateless_pg, name)
    error = kind("what happened", [2, 3], *["why"] * (name == "AbortedError"))
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again), again.ranks) == (kind, "what happened", [2, 3])
    assert vars(again) == vars(error)
    assert isinstance(again, stateless_pg.StatelessError) and isinstance(again, RuntimeError)
    assert isinstance(again, TimeoutError) == (name == "GroupTimeoutError")
