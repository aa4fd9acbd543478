"""The standard library's and torch's plain values travel with no registering."""

import collections
import datetime as dt
import decimal
import pathlib
import pickle

import torch
from torch.distributed import ReduceOp

from stateless_pg.testing import run_ranks
from tests.support.objects import fingerprint, round_trip, value_samples


def state(value):
    """All that Python itself would keep of it."""
    if type(value).__module__ == "torch.return_types":
        return fingerprint(value)
    if isinstance(value, torch.layout | torch.memory_format | torch.qscheme):
        return id(value)
    if isinstance(value, ReduceOp):
        return type(value), value.__getstate__()
    if isinstance(value, pathlib.PurePath):  # Python 3.13 pickles how it was first spelt
        return type(value), str(value), value.parts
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
