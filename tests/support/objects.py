"""Objects of every kind that the codec knows, and how to tell that one has survived it."""

import argparse
import array
import collections
import ctypes
import dataclasses
import datetime as dt
import decimal
import enum
import ipaddress
import pathlib
import struct
import time
import types
import uuid
import warnings
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import torch
from torch.distributed import ReduceOp

from stateless_pg._codec import decode, encode


def pack(obj, **options):
    return b"".join(encode(obj, **options))


def round_trip(obj, **options):
    return decode(pack(obj, **options), **options)


def fingerprint(obj):
    """A value that is equal only for the same types and the same bits."""
    return type(obj), _content(obj)


def _content(obj):
    if isinstance(obj, enum.Enum):
        return id(obj)
    if isinstance(obj, torch.Tensor):
        return obj.dtype, obj.layout, obj.requires_grad, _tensor_content(obj.detach())
    if isinstance(obj, np.dtype):
        return obj, obj.type, repr(obj), obj.metadata and dict(obj.metadata)
    if isinstance(obj, np.ndarray | np.generic) and not isinstance(obj, str | bytes):
        if obj.dtype.names:
            data = [_content(np.asarray(obj)[name]) for name in obj.dtype.names]
        elif obj.dtype.hasobject or obj.dtype.char in "gG":  # pointers and padding vary
            data = repr(obj.tolist())
        else:
            data = obj.tobytes()
        return _content(obj.dtype), obj.shape, data
    if isinstance(obj, dict):
        pairs = tuple((fingerprint(key), fingerprint(value)) for key, value in obj.items())
        return pairs, getattr(obj, "__dict__", None) and fingerprint(vars(obj))
    if isinstance(obj, list | tuple):
        return tuple(map(fingerprint, obj))
    if isinstance(obj, set | frozenset):
        return frozenset(collections.Counter(map(fingerprint, obj)).items())
    if isinstance(obj, float | complex):
        return struct.pack("dd", obj.real, obj.imag)
    if isinstance(obj, ctypes.Structure):
        return bytes(obj)
    if dataclasses.is_dataclass(obj):
        return tuple(fingerprint(getattr(obj, f.name, ...)) for f in dataclasses.fields(obj))
    return obj


def _tensor_content(t):
    if t.is_nested:
        parts = list(t.unbind())
    elif t.is_quantized:
        parts = [t.shape, str(t.qscheme()), t.int_repr(), t.dequantize()]
    elif t.is_mkldnn:
        parts = [t.to_dense()]
    elif t.is_sparse:
        parts = [t.shape, t.is_coalesced(), t._indices(), t._values()]
    elif t.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [t.shape, t.crow_indices(), t.col_indices(), t.values()]
    elif t.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [t.shape, t.ccol_indices(), t.row_indices(), t.values()]
    else:
        words = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: t.dtype}
        bits = t.resolve_conj().resolve_neg().view(words[t.element_size()])
        return t.shape, bits.clone().numpy().tobytes()
    return fingerprint(parts)


def assert_survives(obj, **options):
    result = round_trip(obj, **options)
    assert fingerprint(result) == fingerprint(obj)
    return result


def python_samples():
    ints = [sign * 2**bits + d for bits in (0, 63, 64, 71) for sign in (1, -1) for d in (-1, 0)]
    return [
        *(None, True, False, *ints, -(7**20_000), 0.0, -0.0, float("nan"), float("-inf")),
        *(complex(-0.0, float("nan")), "", "é\0😀", "\ud800", "\ud83d\ude00", "\udfffé" * 5000),
        *(b"", b"\0", b"x" * 4095, b"x" * 4096, bytearray(), bytearray(b"ab"), bytearray(5000)),
        *([], (), set(), frozenset(), {}, [(), [()], ([],)], {1, 2.5, "a", (1, frozenset({2}))}),
        {1: 1, None: 2, 2.5: 3, "a": 4, 2**80: 5, False: 6},
        {(1, (2,)): [], frozenset({1}): (), b"k": 1, 1j: 2, torch.float16: 3, "k" * 5000: 4},
        collections.OrderedDict([("b", 1), ((1, 2), collections.OrderedDict())]),
        [b"a" * 5000, {"k": ("b" * 5000, bytearray(b"c" * 5000))}, 2**40_000] * 2,
    ]


def numpy_samples():
    grid = np.arange(24.0).reshape(2, 3, 4)
    record = np.dtype([("a", "u1"), (("title", "b"), ">f8", (2,)), ("c", [("d", "U2")])], True)
    records = np.array([(1, (2, 3), ("é",)), (4, (5, 6), ("xy",))], record)
    arrays = [np.arange(3).astype(code) for code in "?bBhHiIlLqQefdgFDGSU"]
    arrays += [np.arange(3).astype(code) for code in (">i4", ">c8", ">U3", "M8[D]", ">m8[25us]")]
    arrays += [np.array(["NaT"], "M8"), np.frombuffer(b"abcdef", "V3"), records]
    samples = [*arrays, *(array[-1] for array in arrays), *(array.dtype for array in arrays)]
    samples += [grid, grid.T, grid[::-1, 1:, ::2], np.broadcast_to(grid, (2, 2, 3, 4))]
    samples += [np.array(1.5), np.empty((0, 3)), np.ndarray((2,), "S0"), np.zeros(2, [])]
    samples += [records[["c", "a"]], records[::-1], records.view((np.record, record))]
    samples += [records.view(np.recarray)[0]]
    samples += [np.str_("a\0"), np.str_(""), np.bytes_(b"a\0"), np.bytes_(b""), np.void(b"")]
    samples += [np.dtype(("i4", (2, 3))), np.dtype("U"), np.dtype("f4", metadata={"unit": "m"})]
    if hasattr(getattr(np, "dtypes", None), "StringDType"):
        nullable = np.dtypes.StringDType(na_object=None)
        samples += [nullable, np.array([["a", None], ["é" * 40, ""]], nullable).T]
        samples += [np.array("a", "T"), np.empty((0, 2), "T")]
    return samples


def tensor_samples():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [*_dense_samples(), *_quantized_samples(), *_sparse_samples(), *_nested_samples()]


def _dense_samples():
    grid = torch.arange(120.0).reshape(2, 3, 4, 5)
    waves = torch.complex(grid[0, 0], grid[1, 1])
    yield from (torch.bfloat16, torch.Size([]), torch.Size([2, -1]), torch.device("cuda", 3))
    yield from (torch.device("cpu"), torch.tensor(1.5), torch.empty(0, 3), torch.ones([1] * 32))
    yield from (grid, grid.mT, grid[1:, ::2, 1], grid[0, 0, 0].expand(3, 5), grid.unfold(3, 2, 1))
    yield from (waves.conj(), waves.conj().imag, waves.t().conj(), waves.to(torch.complex32).conj())
    yield from (torch.nn.Parameter(waves), torch.nn.Parameter(grid.long(), requires_grad=False))
    yield from (grid.clone().requires_grad_() * 2, torch.arange(2000).reshape(40, 50).t())
    if torch.backends.mkldnn.is_available():
        yield grid.to_mkldnn()


def _quantized_samples():
    grid = torch.arange(30.0).reshape(1, 2, 3, 5) / 10
    scales, zero_points = torch.tensor([0.1, 0.2]), torch.tensor([0, 1])
    for dtype in (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4):
        yield torch.quantize_per_tensor(grid, 0.25, 1, dtype)
    whole = torch.quantize_per_tensor(grid, 0.25, 1, torch.qint8)
    yield from (whole[:, 1:, ::2], whole.contiguous(memory_format=torch.channels_last), whole[:0])
    for source in (grid, grid.contiguous(memory_format=torch.channels_last)):
        yield torch.quantize_per_channel(source, scales, zero_points, 1, torch.qint8)
    yield torch.quantize_per_channel(grid, scales, zero_points.float(), 1, torch.quint8)
    yield torch.quantize_per_channel(grid[0, :, 0, :4], scales, scales, 0, torch.quint4x2)


def _sparse_samples():
    matrix = torch.arange(24.0).reshape(4, 6) % 3
    batch = torch.stack([matrix, matrix * 2])
    yield from (matrix.to_sparse(), batch.to_sparse(2), torch.zeros(3, 0).to_sparse())
    yield torch.sparse_coo_tensor([[2, 0, 2]], [1, 2, 3], (2**40,))
    yield from (torch.tensor(2.0).to_sparse(), torch.nn.Parameter(matrix.to_sparse()))
    for source in (matrix, batch, torch.zeros(4, 6)):
        yield from (source.to_sparse_csr(), source.to_sparse_csc())
        yield from (source.to_sparse_bsr((2, 3)), source.to_sparse_bsc((2, 3)))
    yield from (batch.to_sparse_csr(dense_dim=1), matrix.to_sparse_bsr((2, 3)).t())
    yield matrix.to_sparse_csr().requires_grad_()
    starts, unsorted = torch.tensor([[0, 2], [3, 1]], dtype=torch.int32)
    yield torch.sparse_csr_tensor(starts, unsorted, [1.0, 2.0], (1, 4))


def _nested_samples():
    parts = [torch.arange(6.0).reshape(2, 3), torch.ones(1, 3)]
    yield from (torch.nested.nested_tensor(parts), torch.nested.nested_tensor([]))
    yield torch.nested.nested_tensor(parts, requires_grad=True)
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged)
    yield from (jagged, jagged.transpose(1, 2), jagged.detach().requires_grad_())
    yield torch.nn.Parameter(jagged)
    offsets, lengths = torch.tensor([0, 3, 5]), torch.tensor([2, 1])
    yield torch.nested.nested_tensor_from_jagged(torch.arange(5.0), offsets, lengths)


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
