"""Guards against MessagePack that claims more than it holds."""

from __future__ import annotations

import msgpack

#: Up to this size, msgpack's false lengths cannot claim enough memory to be worth looking for.
UNCHECKED_BYTES = 512


def require_items(packed: bytes | bytearray | memoryview) -> None:
    """Raise one of msgpack's errors unless every item that `packed` announces is there.

    msgpack allocates a list as soon as it reads the length, so nested false lengths could claim
    thousands of times the input's size. Skipping allocates nothing.
    """
    scanner = msgpack.Unpacker(max_buffer_size=len(packed) or 1)  # 0 would mean no limit
    scanner.feed(packed)
    scanner.skip()
