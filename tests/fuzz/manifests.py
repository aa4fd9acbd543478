"""A weight stream's description, and vLLM's pickled id. An input's first byte says which."""

import contextlib

import torch

from stateless_pg._weights.manifest import (
    Header,
    Malformed,
    Manifest,
    decode_header,
    decode_manifest,
    encode_header,
    encode_manifest,
    lay_out,
    meta_of,
)
from stateless_pg.integrations.vllm import _pickled_id

from .oracle import Target

_HEADER, _MANIFEST, _ID = b"\0", b"\1", b"\2"


def run(data):
    kind, raw = data[:1], data[1:]
    if kind == _ID:
        found = _pickled_id.read(raw)
        assert found is None or (len(found) == 128 and found in raw)
        return
    with contextlib.suppress(Malformed):
        if kind == _MANIFEST:
            header = Header(None, 1 << 20, 1 << 10, decode_manifest(raw))
        else:
            header = decode_header(raw)
        if manifest := header.manifest:
            batch = lay_out(header, manifest, range(len(manifest.names)))
            assert batch.nbytes == manifest.nbytes()
            for form in set(manifest.metas):  # the receiver will make one of each
                torch.empty(form.shape, dtype=form.dtype, device="meta")


def seeds():
    matrix, empty = meta_of(torch.bfloat16, (4, 3)), meta_of(torch.int64, (2, 0, 3))
    metas = [matrix, meta_of(torch.float32, ()), matrix, empty, meta_of(torch.uint8, (5000,))]
    manifest = Manifest(list("abcde"), metas, {2: 0})
    return [
        _HEADER + encode_header(Header("v1", 4096, 1024, manifest)),
        _HEADER + encode_header(Header(7, 64, 64, None)),
        _MANIFEST + encode_manifest(manifest),
        _MANIFEST + encode_manifest(Manifest(["a"], [matrix], {}, ["module.a"])),
        _ID + _pickled_id.write(bytes(range(128))),
    ]


def mutate(data, mutator):
    return data[:1] + mutator.packed(data[1:], mutator.seed()[1:])


TARGET = Target(run, seeds, mutate, base_bytes=1 << 20)
