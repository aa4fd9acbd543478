"""What the sender refuses, and what the receiver does with bad bytes."""

import collections
import contextlib
import enum
import fractions
import pickle
import struct
import time
import tracemalloc

import msgpack
import numpy as np
import pytest
import torch

from stateless_pg._group.codec import MAX_DEPTH, decode, decode_all, encode
from stateless_pg._group.codec.wire import Tag

from .test_codec import assert_survives, numpy_samples, pack, python_samples, tensor_samples
from .test_codec_registry import Frozen, Point, registered_samples

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # from making the samples

BASES = (int, float, str, bytes, bytearray, list, tuple, set, dict, np.float64, torch.Tensor)


@pytest.mark.parametrize(
    "obj",
    [
        *(type(f"My_{base.__name__}", (base,), {})() for base in BASES),
        *(collections.defaultdict(int), collections.namedtuple("Pair", "a")(1), range(3), len),
        *(enum.IntEnum("Number", "ONE").ONE, memoryview(b"a"), np.ma.array([1]), Tag.SET),
        *(msgpack.ExtType(0, b""), msgpack.Timestamp(1), np.rec.array([(1, 2)])),
    ],
    ids=lambda obj: type(obj).__name__,
)
def test_no_type_passes_for_another(obj):
    holders = [obj, [1, obj], (obj,), {"a": obj}]
    with contextlib.suppress(TypeError):
        holders += [{obj: 1}, {obj}]
    for holder in holders:
        with pytest.raises(TypeError, match=f"{type(obj).__name__}.*allow_pickle=True"):
            encode(holder)


def test_a_refusal_says_where_the_object_is():
    with pytest.raises(TypeError, match=r"type range at obj\['jobs'\]\[1\]\.label\[\(1, 2\)\]:"):
        encode({"jobs": [0, Frozen(1, label={(1, 2): range(3)})]})


def test_arrays_and_tensors_that_are_not_plain_memory_are_refused():
    with pytest.raises(TypeError, match="dtype object"):
        encode(np.array([None]))
    with pytest.raises(TypeError, match="on meta"):
        encode(torch.empty(1, device="meta"))
    with pytest.raises(TypeError, match="cannot read"):
        torch.vmap(encode)(torch.ones(2, 2))
    freed = torch.ones(5000)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        encode(freed)


def test_the_sender_hears_of_its_own_broken_sparse_tensor():
    with pytest.raises(ValueError, match="out of range"):
        encode(torch.sparse_coo_tensor([[9]], [1.0], (3,), check_invariants=False))


def test_the_sender_hears_of_too_many_items_of_no_size():
    def entries(count):
        indices, values = torch.empty(0, count), torch.empty(count, 0)
        return torch.sparse_coo_tensor(indices, values, [0], check_invariants=False)

    for make in (lambda count: np.ndarray(count, "S0"), entries):
        assert_survives(make(1024))
        with pytest.raises(ValueError, match="of no size"):
            encode(make(1025))
    with pytest.raises(TypeError, match="NumPy data of dtype"):
        encode(np.zeros(1, [("a", [], (2,))]))


def test_pickle_needs_both_sides(monkeypatch):
    obj = [fractions.Fraction(1, 3), collections.defaultdict(int, a=1), np.array([None])]
    assert_survives(obj, allow_pickle=True)
    monkeypatch.setattr(pickle, "loads", lambda data: pytest.fail("unpickled"))
    with pytest.raises(TypeError, match="allow_pickle=True"):
        decode(pack(obj, allow_pickle=True))


def test_pickle_is_used_only_where_it_is_needed():
    obj = {"a": (torch.ones(2), Point(1), np.ones(2))}
    assert pack(obj, allow_pickle=True) == pack(obj)
    with pytest.raises(TypeError, match=r"at obj\[0\]: pickle refuses"):
        encode([lambda: None], allow_pickle=True)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: [x],
        lambda x: (x,),
        lambda x: {1: x},
        lambda x: {b"k": x},
        lambda x: collections.OrderedDict(a=x),
        lambda x: Frozen(1, label=x),
    ],
)
def test_nesting_works_up_to_the_limit(wrap):
    obj = torch.nn.Parameter(torch.ones(2).to_sparse())
    for _ in range(MAX_DEPTH - 1):
        obj = wrap(obj)
    assert pack(decode(pack([obj]))) == pack([obj])
    with pytest.raises(ValueError, match="nested too deeply"):
        encode([[obj]])


def test_cycles_are_refused():
    cycle = [1]
    cycle.append({"back": (cycle,)})
    with pytest.raises(ValueError, match="cyclic"):
        encode(cycle)


def test_huge_objects_are_refused_before_they_are_built():
    doubled = [1]
    for _ in range(60):
        doubled = [doubled, doubled]
    started = time.process_time()
    for obj in [
        torch.ones(1).expand(2**50),
        torch.ones(1, dtype=torch.complex64).expand(2**50).conj(),
        [torch.ones(1).expand(2**28) for _ in range(5)],
        np.broadcast_to(1.0, (2**50,)),
        [bytes(2**20)] * 5000,
        [1 << 2**23] * 5000,
        doubled,
    ]:
        with pytest.raises(ValueError, match="too large"):
            encode(obj)
    assert time.process_time() - started < 2


def node(tag, *fields):
    return [msgpack.ExtType(int(tag), b""), *fields]


def forge(tree, payloads=b""):
    body = msgpack.packb(tree, unicode_errors="surrogatepass")
    return struct.pack("<BQ", 2, len(body)) + body + payloads


def longs(values):
    array = np.array(values, np.int64)
    return node(Tag.DENSE, "int64", array.shape, list(range(array.ndim)), array.tobytes())


MALFORMED = {
    "empty": b"",
    "unknown format": b"\x07\x01",
    "trailing bytes": pack(1) + b"\0",
    "trailing payload": forge(1, b"\0"),
    "timestamp": b"\x01" + msgpack.packb(msgpack.Timestamp(1)),
    "loose tag": forge([1, *node(Tag.SET)]),
    "unknown tag": forge(node(99)),
    "unhashable key": b"\x01\x81\x90\x01",
    "unhashable member": forge(node(Tag.SET, [])),
    "endless nesting": b"\x01" + b"\x91" * 100_000 + b"\x01",
    "false lengths": b"\x01" + (b"\xdd" + struct.pack(">I", 100_000)) * 900 + bytes(100_000),
    "payload used twice": forge([node(Tag.BYTES, 4), node(Tag.BYTES, 4)], b"abcd"),
    "object array": forge(node(Tag.NUMPY_ARRAY, "|O", [1], False, b"A" * 8)),
    "object field": forge(node(Tag.NUMPY_DTYPE, ["struct", [["a", "O", 0]], 8, False, False])),
    "raw strings": forge(node(Tag.NUMPY_ARRAY, ["string", True], [1], False, b"A" * 16)),
    "huge array": forge(node(Tag.NUMPY_ARRAY, "<d", [2**30], False, b"")),
    "huge tensor": forge(node(Tag.DENSE, "int8", [2**32, 2**32], [0, 1], b"")),
    "strings of no size": forge(node(Tag.NUMPY_ARRAY, "<U0", [2**28], False, b"")),
    "records of no size": forge(node(Tag.NUMPY_ARRAY, "|V0", [2**40], False, b"")),
    "fields of no size": forge(
        node(Tag.NUMPY_DTYPE, ["subarray", ["struct", [], 0, False, False], [2**30]])
    ),
    "entries of no size": forge(
        node(Tag.COO, [0], False, longs(np.empty((0, 2**28))), longs(np.empty((2**28, 0))))
    ),
    "bare qint": forge(node(Tag.DENSE, "qint8", [1], [0], b"a")),
    "coo range": forge(node(Tag.COO, [3], False, longs([[3]]), longs([1]))),
    "coo order": forge(node(Tag.COO, [3], True, longs([[1, 0]]), longs([1, 1]))),
    "csr start": forge(
        node(Tag.COMPRESSED, "csr", [2, 2], longs([0, 9, 1]), longs([0]), longs([1]))
    ),
    "csr index": forge(node(Tag.COMPRESSED, "csr", [1, 2], longs([0, 1]), longs([2]), longs([1]))),
    "jagged range": forge(node(Tag.JAGGED, 1, longs([1]), longs([0, 2]), None)),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_bytes_are_refused_without_a_large_allocation(name):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="malformed"):
            decode(MALFORMED[name])
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "messages",
    [
        [b"\x01", b"\x01\x01\xa1a"],  # one lacks what the other has too much of
        [b"\x01\xc4\x02", pack([1, 5])],  # the first takes the head of a sound one for its own
        [b"\xc3\x05", pack(6)],  # true is equal to the first byte of a plain message
        [b"", pack(5) + pack(6)],
        [b"\x01" + b"\xdc\x02\x00" * 170] * 6,  # false lengths that nest across messages
    ],
)
def test_messages_that_are_malformed_alone_are_malformed_together(messages):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="malformed"):
            decode_all(messages, allow_pickle=False)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_an_aligned_dtype_with_no_fields_does_not_crash_numpy():
    empty = ["struct", [], 8, True, False]
    nested = ["struct", [["a", empty, 0]], 8, True, False]
    assert decode(forge(node(Tag.NUMPY_DTYPE, nested))).itemsize == 8


@pytest.fixture(scope="module")
def messages():
    samples = [*python_samples(), *numpy_samples(), *tensor_samples(), *registered_samples()]
    return [pack(sample) for sample in samples]


def test_a_message_cut_short_is_refused(messages):
    for message in messages:
        for length in {0, 1, 5, len(message) // 2, len(message) - 1}:
            if length < len(message):
                with pytest.raises(ValueError, match="malformed"):
                    decode(message[:length])
