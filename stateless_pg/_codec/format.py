"""What the encoder and the decoder agree on.

A type that msgpack lacks travels as a node: a tag followed by fields. Its `split_*` function
gives the node, and its `build_*` function takes the fields. Builders trust nothing, and may raise
any exception on bad fields: the decoder reports them all as ValueError.
"""

import enum
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

MAX_MESSAGE_BYTES = 4 << 30
# A level costs up to four Python frames and two of the 511 levels that msgpack 1.0 will pack.
MAX_DEPTH = 128
OUT_OF_BAND_BYTES = 4096
# Items of no size cost their sender nothing, but whoever uses them pays for each in time or memory.
MAX_EMPTY_ITEMS = 1024

PLAIN = 1
TAGGED = 2
TAGGED_HEADER = struct.Struct("<BQ")  # TAGGED, then the length of the msgpack body
UNICODE_ERRORS = "surrogatepass"


class Tag(enum.IntEnum):
    """The msgpack extension codes. They are part of the format, so never renumber them."""

    TUPLE = 0
    SET = 1
    FROZENSET = 2
    DICT = 3
    ORDERED_DICT = 4
    INT = 5
    COMPLEX = 6
    STR = 7
    BYTES = 8
    BYTEARRAY = 9
    REGISTERED = 10
    PICKLE = 11
    VALUE = 12
    ATTRIBUTES = 13
    NUMPY_DTYPE = 20
    NUMPY_ARRAY = 21
    NUMPY_STRING_ARRAY = 22
    NUMPY_SCALAR = 23
    NUMPY_STR = 24
    NUMPY_BYTES = 25
    TORCH_DTYPE = 30
    TORCH_SIZE = 31
    TORCH_DEVICE = 32
    DENSE = 33
    QUANTIZED = 34
    COO = 35
    COMPRESSED = 36
    MKLDNN = 37
    NESTED = 38
    JAGGED = 39
    REQUIRES_GRAD = 40
    PARAMETER = 41


Buffer = bytes | memoryview
Node = tuple[Any, ...]


class Payload(NamedTuple):
    """Raw bytes, which are not read until the whole object is known to fit in a message.

    A payload is the last field of its node. That makes the order in which payloads are written
    the order in which nodes are completed, so they need no offsets and none can be used twice.
    """

    nbytes: int
    read: Callable[[], Buffer]

    @classmethod
    def of(cls, data: Buffer) -> "Payload":
        return cls(len(data), lambda: data)


class Unsendable(Exception):
    """Only pickle could carry this part of an object."""

    def __init__(self, what: str, advice: str) -> None:
        super().__init__(what, advice)
        self.what = what
        self.advice = advice
        self.path: list[str] = []  # innermost step first


class Unreceivable(Exception):
    """The message may be sound, but this process is not set up to accept it."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def require_shape(shape: Any) -> None:
    require(
        type(shape) is list
        and len(shape) <= 64
        and all(type(size) is int and 0 <= size < 2**63 for size in shape),
        "a shape must be at most 64 sizes, none of them negative",
    )


def require_fit(nbytes: int) -> None:
    if nbytes > MAX_MESSAGE_BYTES:
        raise ValueError(
            f"the object is too large to send: it takes {nbytes:,} bytes or more and a message "
            f"holds {MAX_MESSAGE_BYTES:,}; send it in pieces, or its tensors by a communicator"
        )


def type_name(cls: type) -> str:
    # multiprocessing's spawn runs the main script under this other name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"
