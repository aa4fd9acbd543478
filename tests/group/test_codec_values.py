"""The standard library's and torch's plain values travel with no registering."""

import argparse
import array
import collections
import datetime as dt
import decimal
import ipaddress
import pathlib
import pickle
import time
import types
import uuid
from fractions import Fraction
from zoneinfo import ZoneInfo

import torch
from torch.distributed import ReduceOp

from stateless_pg.testing import run_ranks

from .test_codec import fingerprint, round_trip


def value_samples():
    paris, named = (
        ZoneInfo("Europe/Paris"),
        dt.timezone(dt.timedelta(hours=-3, microseconds=1), "X"),
    )
    counts = collections.Counter({"b": 0, (1,): -2, "a": 1.5})
    counts.unit = "tokens"
    tree = collections.defaultdict(list, {(1,): [collections.defaultdict(int, a=1)]})
    return [
        *(pathlib.Path("/a/\udcff b"), pathlib.Path(), pathlib.PurePosixPath("//a/../b")),
        *(pathlib.PureWindowsPath("C:/A/b"), pathlib.PureWindowsPath("//host/share/x")),
        *(dt.date.min, dt.time(1, 2, 3, 4, named, fold=1), dt.datetime.max, dt.timedelta.min),
        *(dt.datetime(2023, 10, 29, 2, 30, tzinfo=paris, fold=fold) for fold in (0, 1)),
        *(dt.timedelta(-1, 2, 3), dt.timezone.utc, dt.timezone(dt.timedelta(0), "UTC"), paris),
        *(uuid.UUID(int=2**128 - 1), uuid.UUID(int=1, is_safe=uuid.SafeUUID.safe), time.gmtime(0)),
        *map(decimal.Decimal, ("1.10", "-0", "-sNaN12", "Inf", "1e999999999", "0." + "3" * 99)),
        *(Fraction(-2, 6), Fraction(3**99, 2**99), range(5, 5), range(2**80, -1, -3), ...),
        *(slice(None), slice("a", (1,), ...), tree, collections.defaultdict(None, a=1), counts),
        *(collections.defaultdict(f) for f in (set, dict, float, collections.Counter)),
        *(collections.deque(), collections.deque([1, (2,)], 2), collections.deque(maxlen=0)),
        *(collections.ChainMap({"a": 1}, {"a": 2}), collections.UserDict(a=1)),
        *(collections.UserList([1]), types.SimpleNamespace(), types.SimpleNamespace(b=1, a=(2,))),
        argparse.Namespace(**{"out": pathlib.Path("x"), "not a name": None}),
        *(array.array(code, [1, 2]) for code in "bBhHiIlLqQfd"),
        *(array.array("d"), array.array("i", range(2000))),
        *map(ipaddress.ip_address, ("10.0.0.1", "fe80::1%eth0", "::ffff:1.2.3.4")),
        *map(ipaddress.ip_network, ("10.0.0.0/8", "fe80::/64")),
        *map(ipaddress.ip_interface, ("10.0.0.1/8", "fe80::1%eth0/64")),
        *(torch.sparse_csr, torch.jagged, torch.channels_last, torch.per_channel_affine),
        *(torch.__version__, ReduceOp.SUM, ReduceOp.PREMUL_SUM, ReduceOp(ReduceOp.MAX)),
        torch.distributed._make_nccl_premul_sum(0.5),
        *(torch.arange(3.0).topk(2), torch.ones(2, 2).max(0), torch.eye(2).slogdet()),
        {pathlib.Path("k"): 1, dt.date(2020, 2, 29): {Fraction(1, 3), range(2), uuid.UUID(int=0)}},
    ]


def state(value):
    """All that Python itself would keep of it."""
    if type(value).__module__ == "torch.return_types":
        return fingerprint(value)
    if isinstance(value, torch.layout | torch.memory_format | torch.qscheme):
        return id(value)
    if isinstance(value, ReduceOp):
        return type(value), value.__getstate__()
    if isinstance(value, dict):
        return type(value), value, repr(list(value)), repr(getattr(value, "default_factory", 0))
    return type(value), repr(value), pickle.dumps(value)


def test_plain_values_arrive_unchanged():
    for value in value_samples():
        assert state(round_trip(value)) == state(value)


def test_what_equality_overlooks_is_kept():
    counts, tree = (
        collections.Counter(),
        collections.defaultdict(list, a=collections.deque(maxlen=3)),
    )
    counts.unit = "tokens"
    counts, tree, utc = round_trip([counts, tree, dt.timezone.utc])
    assert (counts.unit, tree["new"], tree["a"].maxlen) == ("tokens", [], 3)
    assert utc is dt.timezone.utc
    with decimal.localcontext(decimal.Context(prec=2, capitals=0, traps=[])):
        assert str(round_trip(decimal.Decimal("1.2345E+9"))) == "1.2345e+9"


def test_plain_values_cross_a_group():
    def member(group):
        got = group.broadcast_obj(value_samples() if group.rank == 0 else None, 0)
        assert list(map(state, got)) == list(map(state, value_samples()))

    run_ranks(member, 2)
