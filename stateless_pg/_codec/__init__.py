"""Turns objects into bytes and back, type for type. docs/objects.md describes the format."""

from .decoder import decode, decode_all
from .encoder import encode
from .format import MAX_DEPTH, MAX_MESSAGE_BYTES
from .registry import register_type

__all__ = [
    "MAX_DEPTH",
    "MAX_MESSAGE_BYTES",
    "decode",
    "decode_all",
    "encode",
    "register_type",
]
