"""How a server reads the tensors of one request.

vLLM has had two packed layouts. One puts tensors end to end, which fails on a misaligned one, and
cuts after the tensor that passes its limit. The other, from 0.35, pads them to 16 bytes and cuts at
the limit itself. We set a limit that is never reached, so that a request is a single broadcast.

No route tells a server's layout, and NCCL does not notice ranks that disagree on a size, so a wrong
guess could load wrong weights in silence. Unpacked, there is nothing to guess.
"""

from __future__ import annotations

import enum
import re

ALIGNMENT = 16
#: For the server's `packed_buffer_size_bytes`. It allocates what a batch needs, not this.
NO_LIMIT = 1 << 50

# Releases only: a fork, or a build from between two releases, may have any layout.
_PADS = re.compile(r"0\.35\.0(\+cu\d+)?")
_HAS_ONE_OF_THE_TWO = re.compile(r"0\.3[345]\.\d+(\.post\d+)?(\+cu\d+)?")


class Layout(enum.Enum):
    UNPACKED = enum.auto()
    PADDED = enum.auto()
    #: A batch ends where padding would be needed, so both packed layouts read it alike.
    EITHER = enum.auto()
    #: Packed, but a batch is one tensor, which leaves a layout no offset to choose.
    SINGLY = enum.auto()


def layout_for(server_version: str, must_pack: bool) -> Layout:
    if _PADS.fullmatch(server_version):
        return Layout.PADDED
    if _HAS_ONE_OF_THE_TWO.fullmatch(server_version):
        return Layout.EITHER
    return Layout.SINGLY if must_pack else Layout.UNPACKED
