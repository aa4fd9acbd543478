"""A weight stream's description, and vLLM's pickled id. An input's first byte says which."""

import contextlib

import torch

from stateless_pg._weights import manifest
from stateless_pg._weights.manifest import Listing, Malformed, Opening, form_of
from stateless_pg.integrations.vllm import _pickled_id

from .oracle import Target

_OPENING, _LISTING, _ID = b"\0", b"\1", b"\2"


def run(data):
    kind, raw = data[:1], data[1:]
    if kind == _ID:
        found = _pickled_id.read(raw)
        assert found is None or (len(found) == 128 and found in raw)
        return
    with contextlib.suppress(Malformed):
        if kind == _LISTING:
            opening = Opening(None, 1 << 20, 1 << 10, manifest.decode_listing(raw))
        else:
            opening = manifest.decode_opening(raw)
        if listing := opening.listing:
            batch = manifest.lay_out(opening, listing, range(len(listing.names)))
            assert batch.nbytes == listing.nbytes()
            for form in set(listing.forms):  # the receiver will make one of each
                torch.empty(form.shape, dtype=form.dtype, device="meta")


def seeds():
    matrix, empty = form_of(torch.bfloat16, (4, 3)), form_of(torch.int64, (2, 0, 3))
    forms = [matrix, form_of(torch.float32, ()), matrix, empty, form_of(torch.uint8, (5000,))]
    listing = Listing(list("abcde"), forms, {2: 0})
    return [
        _OPENING + manifest.encode_opening(Opening("v1", 4096, 1024, listing)),
        _OPENING + manifest.encode_opening(Opening(7, 64, 64, None)),
        _LISTING + manifest.encode_listing(listing),
        _LISTING + manifest.encode_listing(Listing(["a"], [matrix], {}, ["module.a"])),
        _ID + _pickled_id.write(bytes(range(128))),
    ]


def mutate(data, mutator):
    return data[:1] + mutator.packed(data[1:], mutator.seed()[1:])


TARGET = Target(run, seeds, mutate, base_bytes=1 << 20)
