"""`decode` and `decode_all`. An input is one message, or several with a separator between."""

import collections
import dataclasses
import functools
import math
import warnings

import numpy as np
import torch

from stateless_pg._codec import decode, decode_all, encode
from stateless_pg._codec.format import PLAIN, TAGGED, TAGGED_HEADER
from tests.support.classes import model_samples, registered_samples
from tests.support.objects import numpy_samples, pack, python_samples, tensor_samples, value_samples

from .oracle import Target, require_no_failed_allocation

_SEPARATOR = b"\xc1\xc1"  # msgpack never uses this code
_TYPE_ERRORS = ("is not registered", "differ", "holds a pickle", "longdouble", "has no", "decode=")
_SMALL_ELEMENTS = 1 << 16


def run(data):
    messages = data.split(_SEPARATOR)
    alone = [_outcome(decode, message) for message in messages]
    if len(messages) == 1:
        _require_same(alone[0], _outcome(decode, memoryview(data)), messages)
    else:
        refusals = [each for each in alone if isinstance(each, Exception)]
        together = _outcome(decode_all, messages)
        _require_same(refusals[0] if refusals else alone, together, messages)
    for obj in alone:
        if not isinstance(obj, Exception):
            _read(obj, len(data))


def _outcome(function, argument):
    try:
        return function(argument, allow_pickle=False)
    except (ValueError, TypeError) as error:
        require_no_failed_allocation(error)
        hints = ("malformed message",) if isinstance(error, ValueError) else _TYPE_ERRORS
        assert any(hint in str(error) for hint in hints), error
        return type(error)()


def _require_same(expected, found, messages):
    """The fast paths may accept nothing that the careful one would refuse or read otherwise."""
    assert type(found) is type(expected), (expected, found)
    plain = all(0 < len(message) <= 512 and message[0] == PLAIN for message in messages)
    assert not plain or repr(found) == repr(expected)


def _read(obj, nbytes):
    """Use what arrived, as its receiver would: a lazy allocation or a wild index shows only now."""
    found = [obj]
    for each in found:
        if isinstance(each, dict):
            found += [*each, *each.values()]
        elif isinstance(each, list | tuple | set | frozenset | collections.deque):
            found += each
        elif dataclasses.is_dataclass(each):
            found += [getattr(each, field.name, None) for field in dataclasses.fields(each)]
        elif isinstance(each, np.ndarray):
            assert each.nbytes <= 16 * nbytes  # a variable-width string is 16 bytes
            each.copy()
        elif isinstance(each, torch.Tensor):
            _read_tensor(each, nbytes)
    try:
        encode(obj)
    except ValueError as error:
        assert "nested too deeply" in str(error), error


def _read_tensor(tensor, nbytes):
    tensor = tensor.detach()
    if tensor.layout is torch.strided:  # tracemalloc does not see torch's memory
        assert tensor.untyped_storage().nbytes() <= 64 * nbytes
    try:
        tensor.clone()
        if tensor.is_sparse:
            tensor.coalesce().values()
        if tensor.is_nested:
            [part.clone() for part in tensor.unbind()]
        elif tensor.is_quantized:
            tensor.int_repr(), tensor.dequantize()
        elif tensor.is_mkldnn or math.prod(max(n, 1) for n in tensor.shape) <= _SMALL_ELEMENTS:
            tensor.to_dense()  # a sparse tensor may rightly stand for a huge one
    except (RuntimeError, IndexError) as error:  # torch has no kernel for many dtypes
        require_no_failed_allocation(error)


@functools.cache
def seeds():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = [*python_samples(), *numpy_samples(), *tensor_samples(), *registered_samples()]
        samples += [*_empty_tensors(), *value_samples(), *model_samples()]
    samples += [value for value in vars(torch).values() if isinstance(value, torch.dtype)][::4]
    messages = [pack(sample) for sample in samples] + [pack(len, allow_pickle=True)]
    plain = [pack(obj) for obj in (1, "a", b"bc", [1, 5], {"rank": 3, "loss": [0.5]}, None)]
    gathers = [plain[:2], plain[2:4], plain, plain * 20, [*plain, pack((1,))]]
    return [m for m in messages if len(m) < 6000] + [_SEPARATOR.join(each) for each in gathers]


def _empty_tensors():
    """With no bytes to match, any of their sizes can be changed."""
    empty, one = torch.empty(1, 0, 2), torch.ones(1)
    return [
        *(empty.to_sparse(), empty.to_sparse(1), empty.to_sparse_csr(), empty.to_sparse_csc()),
        torch.sparse_coo_tensor(torch.empty(0, 5), torch.empty(5, 0), [0]),
        torch.nested.nested_tensor([empty, empty]),
        torch.nested.nested_tensor([empty, empty], layout=torch.jagged),
        torch.quantize_per_channel(empty, one, one.long(), 0, torch.qint8),
        *([empty.to_mkldnn()] if torch.backends.mkldnn.is_available() else []),
    ]


def mutate(data, mutator):
    messages = data.split(_SEPARATOR)
    if len(messages) > 1 and mutator.one_in(4):  # the same bytes, divided otherwise
        whole = b"".join(messages)
        cuts = sorted(mutator.rng.randint(0, len(whole)) for _ in messages[1:])
        pieces = zip([0, *cuts], [*cuts, len(whole)], strict=True)
        return _SEPARATOR.join(whole[start:end] for start, end in pieces)
    at = mutator.rng.randrange(len(messages))
    (body, payloads), (other, _) = _split(messages[at]), _split(mutator.seed())
    if mutator.one_in(10):
        messages[at] = mutator.flip(messages[at])
    elif messages[at][:1] == bytes([PLAIN]):
        messages[at] = bytes([PLAIN]) + mutator.packed(body, other)
    else:
        body = mutator.packed(body, other)
        messages[at] = TAGGED_HEADER.pack(TAGGED, len(body)) + body + payloads
    return _SEPARATOR.join(messages)


def _split(message):
    if len(message) < TAGGED_HEADER.size or message[0] != TAGGED:
        return message[1:], b""
    end = TAGGED_HEADER.size + TAGGED_HEADER.unpack_from(message)[1]
    return message[TAGGED_HEADER.size : end], message[end:]


TARGET = Target(run, seeds, mutate, base_bytes=1 << 20)
