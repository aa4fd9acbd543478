"""What comes back equals what was sent, type for type."""

import collections
import ctypes
import dataclasses
import enum
import struct
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from stateless_pg._group.codec import decode, decode_all, encode

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # from making the samples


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


@pytest.mark.parametrize("samples", [python_samples, numpy_samples, tensor_samples])
def test_values_arrive_unchanged_alone_and_together(samples):
    values = samples()
    for value in values:
        assert_survives(value)
    assert_survives({"all": (values, values)})


def test_tensors_of_every_dtype_arrive_bit_for_bit():
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        assert round_trip(dtype) is dtype
        if "qint" not in str(dtype) and "quint" not in str(dtype):
            data = torch.arange(12 * dtype.itemsize, dtype=torch.uint8)
            tensor = (data % 2 if dtype is torch.bool else data).view(dtype).reshape(3, 4)
            assert_survives([tensor, tensor.t(), tensor[1:, ::2], tensor[0, 0]])


def test_a_state_dict_keeps_its_metadata_and_loads():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3))
    state = assert_survives(model.state_dict())
    assert state._metadata == model.state_dict()._metadata
    model.load_state_dict(state)


def test_a_reordered_ordered_dict_keeps_its_new_order():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    assert list(round_trip(ordered)) == ["b", "a"]


def test_memory_order_is_kept():
    for shape in [(2, 3, 4, 5), (1, 3, 4, 5), (2, 3, 1, 5)]:
        image = torch.zeros(shape).contiguous(memory_format=torch.channels_last)
        assert round_trip(image).stride() == image.stride()
    assert round_trip(np.zeros((2, 3), order="F")).flags.f_contiguous


def test_a_small_view_sends_only_its_elements():
    assert len(pack(torch.zeros(1000, 1000)[5:7, ::500])) < 100
    assert len(pack(np.zeros((1000, 1000))[5:7, ::500])) < 100


def test_large_buffers_are_not_copied_by_the_sender():
    tensor, array, data = torch.zeros(100, 100).t(), np.zeros(5000), bytearray(5000)
    buffers = encode([tensor, array, data])
    tensor[0, 0] = array[0] = data[0] = 7
    assert all(len(buffer) == memoryview(buffer).nbytes for buffer in buffers)
    assert fingerprint(decode(b"".join(buffers))) == fingerprint([tensor, array, data])


@pytest.mark.parametrize("size", [3, 5000, 1 << 20])
def test_results_own_their_memory(size):
    sent = [b"x", torch.ones(size).double(), np.ones(size), bytearray(size), b"y" * size]
    message = bytearray(pack(sent))
    received = decode(memoryview(message))
    message[:] = bytes(len(message))
    message.clear()  # raises if a view of it is still held
    assert fingerprint(received) == fingerprint(sent)
    _, tensor, array, *_ = received
    assert array.flags.owndata and array.flags.writeable and array.flags.aligned
    assert tensor.data_ptr() % 16 == 0 and tensor._base is None


def test_tensors_can_still_be_resized_on_both_sides():
    tensor = torch.ones(5000)
    round_trip(tensor).resize_(10_000)
    tensor.resize_(10_000)


def test_tensors_travel_on_the_cpu_whatever_the_default_device():
    samples = tensor_samples()
    with torch.device("meta"):
        received = round_trip(samples)
    assert fingerprint(received) == fingerprint(samples)


def test_a_tensor_keeps_its_python_attributes():
    for tensor in tensor_samples():
        if isinstance(tensor, torch.Tensor):
            tensor.shard, tensor.weight_loader = {"dim": (0,)}, print
            assert assert_survives(tensor).shard == {"dim": (0,)}
    buffer = round_trip(torch.nn.Buffer(torch.ones(1), persistent=False))
    assert isinstance(buffer, torch.nn.Buffer) and buffer.persistent is False


def test_threads_do_not_disturb_each_other():
    def work(seed):
        for step in range(50):
            assert_survives({seed: (step, np.full(1000, seed), {2**70 + step})})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_a_fresh_process_prints_and_warns_nothing():
    script = (
        "import sys, torch, warnings\n"
        "from stateless_pg._group.codec import decode, encode\n"
        "torch.set_default_device('meta')\n"
        "warnings.simplefilter('always')\n"
        "encode(decode(sys.stdin.buffer.read()))\n"
        "assert not {'msgspec', 'pydantic'} & set(sys.modules)\n"
    )
    message = pack([tensor_samples(), numpy_samples()])
    result = subprocess.run([sys.executable, "-c", script], input=message, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr.decode()) == (0, b"", "")


_keys = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.binary()
    | st.lists(st.integers(0, 0x10FFFF).map(chr), max_size=5).map("".join),
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.frozensets(inner, max_size=3),
    max_leaves=4,
)
_arrays = np_st.arrays(
    np_st.boolean_dtypes()
    | np_st.integer_dtypes()
    | np_st.floating_dtypes()
    | np_st.datetime64_dtypes()
    | np_st.byte_string_dtypes(),
    np_st.array_shapes(min_dims=0, min_side=0, max_side=3),
)
_objects = st.recursive(
    _keys | st.binary().map(bytearray) | st.sets(_keys, max_size=3) | _arrays,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(_keys, inner, max_size=4)
        | st.dictionaries(_keys, inner, max_size=4).map(collections.OrderedDict)
    ),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(_objects)
def test_generated_objects_arrive_unchanged(obj):
    assert_survives(obj)


@pytest.mark.parametrize(
    "odd", [1, {"plain": [1.5]}, ("tagged",), "\ud800", "x" * 600, list(range(300)), {1: b"2"}]
)
@pytest.mark.parametrize("count", [0, 1, 255, 256])
def test_many_messages_decode_together_as_they_do_alone(odd, count):
    objects = [*({"rank": rank} for rank in range(count)), odd]
    messages = [b"".join(encode(obj)) for obj in objects]
    assert decode_all(messages, allow_pickle=False) == objects
    for spoilt in (messages[-1][:-1], messages[-1] + b"\x01", b""):
        with pytest.raises(ValueError, match="malformed"):
            decode_all([spoilt, *messages], allow_pickle=False)
