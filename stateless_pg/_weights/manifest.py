"""What a stream says of itself: names, shapes, dtypes, ties, and how its bytes are laid out."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack
import torch

from stateless_pg._core.text import dtype_name
from stateless_pg._core.unpack import require_items
from stateless_pg._weights.extra_state import Encoded
from stateless_pg._weights.summary import Version

#: Each packed tensor starts at a multiple of this, and a bucket's size is one too.
ALIGNMENT = 64
MAX_BUCKET_BYTES = 1 << 32
MAX_TENSOR_BYTES = 1 << 40
MAX_DESCRIPTION_BYTES = 64 << 20
#: Of a lazy source's tensors, so that no batch's description grows without limit.
MOST_IN_A_BATCH = 1 << 14
#: For each backend, a bucket's default size, and the size from which a tensor goes by itself
#: because packing it would cost more than one more call does.
SIZES = {"shm": (32 << 20, 128 << 10), "gloo": (32 << 20, 4 << 20), "nccl": (128 << 20, 16 << 20)}

_MAX_DIMENSIONS = 64
_OBJECT = "object"
_DTYPES = {
    dtype_name(dtype): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not str(dtype).startswith(("torch.qint", "torch.quint"))
}


class Malformed(Exception):
    """Completes "the stream is malformed: "."""


class TensorMeta(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    nbytes: int
    #: Whether its bytes are those of an object.
    encoded: bool = False

    @property
    def kind(self) -> str:
        return _OBJECT if self.encoded else dtype_name(self.dtype)

    def __str__(self) -> str:
        return "an object" if self.encoded else f"{self.kind} {list(self.shape)}"


@functools.lru_cache(maxsize=4096)
def meta_of(dtype: torch.dtype, shape: tuple[int, ...]) -> TensorMeta:
    return TensorMeta(dtype, tuple(shape), math.prod(shape) * dtype.itemsize)


def meta_as_sent(tensor: torch.Tensor) -> TensorMeta:
    meta = meta_of(tensor.dtype, tensor.shape)
    return meta._replace(encoded=True) if type(tensor) is Encoded else meta


def padded(nbytes: int) -> int:
    return (nbytes + ALIGNMENT - 1) & -ALIGNMENT


@dataclass
class Manifest:
    """Tensors in the order sent. In columns, as a model has many names but few shapes."""

    names: list[str] = field(default_factory=list)
    metas: list[TensorMeta] = field(default_factory=list)
    #: For a tensor that is an earlier one under another name, the index of the first.
    ties: dict[int, int] = field(default_factory=dict)
    #: The names as the sender's `state_dict()` has them, if its wrappers change any.
    wrapped: list[str] = field(default_factory=list)

    def nbytes(self) -> int:
        return sum(meta.nbytes for meta in self.metas) - sum(
            self.metas[index].nbytes for index in self.ties
        )


class Header(NamedTuple):
    version: Version
    bucket_bytes: int
    #: A tensor of at least this size is not packed.
    direct_bytes: int
    #: None for a lazy source, whose batches each bring their own.
    manifest: Manifest | None


class Batch(NamedTuple):
    """Where the data of some consecutive tensors goes. Tied and empty ones have none."""

    #: The index of each tensor in the bucket, and its offset there.
    packed: list[tuple[int, int]]
    packed_bytes: int
    #: Those that follow the bucket, each in pieces of `bucket_bytes`.
    direct: list[int]
    nbytes: int


def lay_out(header: Header, manifest: Manifest, indices: Iterable[int]) -> Batch:
    packed, direct, offset, total = [], [], 0, 0
    metas, ties, direct_bytes = manifest.metas, manifest.ties, header.direct_bytes
    for index in indices:
        nbytes = metas[index].nbytes
        if not nbytes or index in ties:
            continue
        total += nbytes
        if nbytes >= direct_bytes:
            direct.append(index)
        else:
            packed.append((index, offset))
            offset += padded(nbytes)
    largest = max((metas[index].nbytes for index in direct), default=0)
    if max(offset, total - largest) > header.bucket_bytes:
        raise Malformed("a batch overflows its bucket")
    return Batch(packed, offset, direct, total)


def encode_header(header: Header) -> bytes:
    return pack([*header[:3], header.manifest and _columns(header.manifest)])


def encode_manifest(manifest: Manifest) -> bytes:
    return pack(_columns(manifest))


def decode_header(raw: bytes) -> Header:
    match unpack(raw):
        case [int() | str() | None as version, int(bucket), int(direct), columns] if (
            0 < direct <= bucket <= MAX_BUCKET_BYTES and not bucket % ALIGNMENT
        ):
            return Header(version, bucket, direct, None if columns is None else _manifest(columns))
    raise Malformed("its opening is not a version, two sizes and a listing")


def decode_manifest(raw: bytes) -> Manifest:
    return _manifest(unpack(raw))


def _columns(manifest: Manifest) -> list[Any]:
    numbers = {meta: number for number, meta in enumerate(dict.fromkeys(manifest.metas))}
    table = [[meta.kind, meta.shape] for meta in numbers]
    columns = [
        manifest.names,
        [numbers[f] for f in manifest.metas],
        table,
        [*manifest.ties.items()],
    ]
    return [*columns, manifest.wrapped] if manifest.wrapped else columns


def _manifest(columns: Any) -> Manifest:
    match columns:
        case [list(names), list(numbers), list(rows), list(pairs), *rest] if len(rest) < 2 and all(
            isinstance(column, list) and len(column) == len(names) for column in (numbers, *rest)
        ):
            table = [decode_meta(row) for row in rows]
        case _:
            raise Malformed("a listing does not have its columns")
    for spelt in (names, *rest):
        if set(map(type, spelt)) - {str} or len(set(spelt)) != len(spelt):
            raise Malformed("a name is repeated, or is not a string")
    if set(map(type, numbers)) - {int} or set(numbers).difference(range(len(table))):
        raise Malformed("a tensor has no shape and dtype")
    manifest = Manifest(names, [table[number] for number in numbers], {}, *rest)
    for pair in pairs:
        match pair:
            case [int(index), int(first)] if (
                0 <= first < index < len(names) and numbers[index] == numbers[first]
            ):
                manifest.ties[index] = first
            case _:
                raise Malformed("a tensor is tied to one that is not before it, or not like it")
    if not manifest.ties.keys().isdisjoint(manifest.ties.values()):
        raise Malformed("a tensor is tied to one that has no data")
    return manifest


def decode_meta(row: object) -> TensorMeta:
    match row:
        case [kind, [size]] if kind == _OBJECT:
            return decode_meta(["uint8", [size]])._replace(encoded=True)
        case [str(name), list(shape)] if len(shape) <= _MAX_DIMENSIONS and all(
            type(size) is int and 0 <= size < 1 << 63 for size in shape
        ):
            if name not in _DTYPES:
                raise Malformed(f"torch {torch.__version__} has no dtype {name[:40]!r}")
            meta = meta_of(_DTYPES[name], tuple(shape))
            if meta.nbytes > MAX_TENSOR_BYTES:
                raise Malformed(f"a tensor of {meta} would take more than 1 TiB")
            if math.prod(filter(None, shape)) >= 1 << 63:
                raise Malformed("an empty tensor has sizes whose strides would overflow")
            return meta
    raise Malformed("a shape or a dtype is not understood")


def pack(fields: list[Any]) -> bytes:
    raw: bytes = msgpack.packb(fields, unicode_errors="surrogatepass")
    if len(raw) > MAX_DESCRIPTION_BYTES:
        raise ValueError("the names and shapes take more than 64 MiB; send the weights in parts")
    return raw


def unpack(raw: bytes) -> object:
    try:
        require_items(raw)
        return msgpack.unpackb(raw, unicode_errors="surrogatepass")
    except (ValueError, TypeError, msgpack.UnpackException):
        raise Malformed("its description is not MessagePack") from None
