"""The short cut for small plain objects gives the bytes that the encoder itself does."""

import enum

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateless_pg._codec import _plain, encode, encoder

Text = type("Text", (str,), {})
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.sampled_from([2**63 - 1, 2**63, 2**64, -(2**63), -(2**63) - 1, "\ud800", (1,), 1j]),
    st.floats(),
    st.text(),
    st.binary(),
    st.builds(lambda unit, n: unit * n, st.sampled_from(["x", "é", b"x"]), st.integers(4094, 4097)),
)
OBJECTS = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(LEAVES, inner))


@pytest.mark.parametrize(
    "objects",
    [st.dictionaries(LEAVES, LEAVES, max_size=2), pytest.param(OBJECTS, marks=pytest.mark.long)],
    ids=["flat", "nested"],
)
@given(data=st.data())
def test_both_ways_give_the_same_bytes(objects, data):
    obj = data.draw(objects)
    assert b"".join(encode(obj)) == b"".join(encoder._Encoder(False).encode(obj))


def test_it_takes_the_usual_object():
    assert _plain.is_small_and_plain({"rank": 1, "shape": [2, 3.0], "note": None, 4: b"x"})


@pytest.mark.parametrize(
    "obj", [Text("a"), {Text("a"): 1}, [enum.IntEnum("E", "A").A], bytearray(1), [0] * 10_000]
)
def test_it_leaves_subclasses_and_large_objects_to_the_encoder(obj):
    assert not _plain.is_small_and_plain(obj)


def test_it_ends_on_a_cycle_and_on_a_list_that_describes_a_terabyte():
    cycle, huge = [], [0]
    cycle.append(cycle)
    for _ in range(15):
        huge = [huge] * 8
    assert not _plain.is_small_and_plain(cycle) and not _plain.is_small_and_plain(huge)
