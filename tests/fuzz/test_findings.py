"""Inputs to the lifeline that it once mishandled. The codec's are among the codec's own tests."""

import struct
import tracemalloc

import pytest

from stateless_pg._group import wire


@pytest.mark.parametrize("size", [wire.MAX_HANDSHAKE_FRAME_BYTES, wire.MAX_FRAME_BYTES])
def test_false_lengths_in_a_frame_claim_no_memory(size):
    claims = (b"\xdd" + struct.pack("!I", min(size, 1 << 17))) * 800
    frame = struct.pack("!I", size) + claims.ljust(size, b"\xc1")
    parser = wire.Parser()
    assert list(parser.feed(wire.PREAMBLE)) == []
    tracemalloc.start()
    try:
        assert parser.single(frame) is None
        with pytest.raises(wire.ProtocolError, match="not valid msgpack"):
            list(parser.feed(frame))
        assert tracemalloc.get_traced_memory()[1] < 4 * size + (1 << 17)
    finally:
        tracemalloc.stop()
