"""What the sender refuses, and what the receiver does with bad bytes."""

import collections
import contextlib
import datetime
import decimal
import enum
import functools
import importlib
import importlib.resources
import io
import pickle
import struct
import time
import tracemalloc
import types
import zoneinfo

import msgpack
import numpy as np
import pytest
import torch

from stateless_pg._codec import MAX_DEPTH, decode, decode_all, encode
from stateless_pg._codec.format import Tag
from tests.support.classes import Frozen, Point, registered_samples
from tests.support.objects import (
    assert_survives,
    numpy_samples,
    pack,
    python_samples,
    tensor_samples,
    value_samples,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # from making the samples

BASES = (int, float, str, bytes, bytearray, list, tuple, set, dict, np.float64, torch.Tensor)
VALUE_BASES = (collections.deque, collections.Counter, datetime.timedelta, decimal.Decimal)


@pytest.mark.parametrize(
    "obj",
    [
        *(type(f"My_{base.__name__}", (base,), {})() for base in BASES),
        *(collections.defaultdict(object), collections.namedtuple("Pair", "a")(1), len),
        *(type(f"My_{base.__name__}", (base,), {})() for base in VALUE_BASES),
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
    with pytest.raises(TypeError, match=r"type object at obj\['jobs'\]\[1\]\.label\[\(1, 2\)\]:"):
        encode({"jobs": [0, Frozen(1, label={(1, 2): object()})]})


def test_arrays_and_tensors_that_are_not_plain_memory_are_refused():
    with pytest.raises(TypeError, match="dtype object"):
        encode(np.array([None]))
    with pytest.raises(TypeError, match="on meta"):
        encode(torch.empty(1, device="meta"))
    with pytest.raises(TypeError, match="cannot read"):
        torch.vmap(encode)(torch.ones(2, 2))


def _with_parts_to_shrink():
    def ones(dtype=torch.float32):
        return torch.ones(300, 300, dtype=dtype)

    conjugate, negative = ones(torch.complex64).conj(), ones(torch.complex64).conj().imag
    quantized = [torch.quantize_per_tensor(ones(), 1, 0, q) for q in (torch.qint8, torch.quint4x2)]
    for tensor in (ones(), conjugate, negative, torch.nn.Parameter(ones()), *quantized):
        yield tensor, tensor
    for part in ("_indices", "_values", "crow_indices", "col_indices", "values"):
        tensor = ones().to_sparse() if part[0] == "_" else ones().to_sparse_csr()
        yield tensor, getattr(tensor, part)()
    for layout in (torch.strided, torch.jagged):
        tensor = torch.nested.nested_tensor([ones(), ones()], layout=layout)
        yield tensor, tensor.values()


def test_a_tensor_whose_storage_was_shrunk_is_refused_unread(crowd):
    def attempt():
        for size, allow_pickle in [(8, False), (0, False), (8, True)]:
            for tensor, part in _with_parts_to_shrink():
                part.untyped_storage().resize_(size)
                with pytest.raises(ValueError, match="freed or shrunk"):
                    encode(tensor, allow_pickle=allow_pickle)

    crowd.start(attempt).result()  # in a child, as reading it may crash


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
    obj = [len, collections.defaultdict(object, a=1), np.array([None])]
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
        lambda x: collections.deque([x]),
        lambda x: collections.Counter({b"k": x}),
        lambda x: collections.defaultdict(list, a=x),
        lambda x: types.SimpleNamespace(a=x),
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
    "range as contents": forge(
        node(Tag.VALUE, "deque", None, node(Tag.VALUE, "range", 0, 2**40, 1))
    ),
    "overfull deque": forge(node(Tag.VALUE, "deque", 1, [1, 2])),
    "named factory": forge(node(Tag.VALUE, "defaultdict", "exit", {})),
    "fraction as text": forge(node(Tag.VALUE, "Fraction", "1e999999999")),
    "slow fraction": forge(node(Tag.VALUE, "Fraction", *[node(Tag.INT, b"ab" * 50_000)] * 2)),
    "slow range": forge(node(Tag.VALUE, "range", 0, *[node(Tag.INT, b"ab" * 50_000)] * 2)),
    "not a decimal": forge(node(Tag.VALUE, "Decimal", "one")),
    "no such day": forge(node(Tag.VALUE, "date", 2023, 2, 29)),
    "attributes of an address": forge(
        node(Tag.ATTRIBUTES, node(Tag.VALUE, "IPv4Network", "10.0.0.0/8"), {"netmask": 1})
    ),
    "jagged parts replaced": forge(
        node(
            Tag.ATTRIBUTES,
            node(Tag.JAGGED, 1, longs([1]), longs([0, 1]), None),
            {"_offsets": longs([0, 9])},
        )
    ),
    "jagged range": forge(node(Tag.JAGGED, 1, longs([1]), longs([0, 2]), None)),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_malformed_bytes_are_refused_without_a_large_allocation(name):
    is_unknown = name == "raw strings" and np.__version__ < "2"
    kind, text = (TypeError, "needs NumPy 2") if is_unknown else (ValueError, "malformed")
    if "jagged" in name:
        importlib.import_module("torch._dynamo")  # as torch does, once, for the first jagged tensor
    tracemalloc.start()
    try:
        with pytest.raises(kind, match=text):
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


@pytest.mark.parametrize(
    "tree",
    [
        node(Tag.VALUE, "ZoneInfo", "Atlantis/Capital"),
        node(Tag.VALUE, "ZoneInfo", "../../../etc/passwd"),
        node(Tag.VALUE, "os.system", "true"),
        node(Tag.VALUE, "layout", "torch.load"),
        node(Tag.TORCH_DTYPE, "float3"),
    ],
)
def test_a_name_that_this_process_lacks_is_a_type_error_and_imports_nothing(tree, monkeypatch):
    decode(pack(zoneinfo.ZoneInfo("UTC")))
    monkeypatch.setattr(zoneinfo, "ZoneInfo", lambda key: pytest.fail("it looked for the key"))
    with pytest.raises(TypeError, match="has no"):
        decode(forge(tree))


def test_the_sender_hears_of_a_value_that_would_not_arrive_whole():
    data = (importlib.resources.files("tzdata.zoneinfo") / "Japan").read_bytes()
    with pytest.raises(TypeError, match=r"ZoneInfo .* at obj\[0\]:"):
        encode([datetime.time(tzinfo=zoneinfo.ZoneInfo.from_file(io.BytesIO(data), "UTC"))])
    for factory in (lambda: 0, functools.partial(list), type("list", (), {})):
        with pytest.raises(TypeError, match="defaultdict whose factory"):
            encode(collections.defaultdict(factory))
    with pytest.raises(ValueError, match="over 65,536 bits"):
        encode(range(1 << 70_000))
    weight = torch.nn.Parameter(torch.ones(1))
    weight.loader = object()
    with pytest.raises(TypeError, match=r"at obj\['w'\]\[0\]\.loader: .*detach"):
        encode({"w": collections.deque([weight])})


def test_an_aligned_dtype_with_no_fields_does_not_crash_numpy():
    empty = ["struct", [], 8, True, False]
    nested = ["struct", [["a", empty, 0]], 8, True, False]
    assert decode(forge(node(Tag.NUMPY_DTYPE, nested))).itemsize == 8


@pytest.fixture(scope="module")
def messages():
    samples = [*python_samples(), *numpy_samples(), *tensor_samples(), *registered_samples()]
    samples += value_samples()
    return [pack(sample) for sample in samples]


def test_a_message_cut_short_is_refused(messages):
    for message in messages:
        for length in {0, 1, 5, len(message) // 2, len(message) - 1}:
            if length < len(message):
                with pytest.raises(ValueError, match="malformed"):
                    decode(message[:length])
