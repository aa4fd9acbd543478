"""What comes back equals what was sent, type for type."""

import collections
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st

from stateless_pg._codec import decode, decode_all, encode
from tests.support.objects import (
    assert_survives,
    fingerprint,
    numpy_samples,
    pack,
    python_samples,
    round_trip,
    tensor_samples,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # from making the samples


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
        "from stateless_pg._codec import decode, encode\n"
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
