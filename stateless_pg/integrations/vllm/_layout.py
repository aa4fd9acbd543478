"""Which layout a stock server has.

vLLM has had two packed layouts. One puts tensors end to end, which fails on a misaligned one, and
cuts after the tensor that passes its limit. The other, in 0.35 and 0.36, pads them to 16 bytes and
cuts at the limit itself. We set a limit that is never reached, so a request is a single broadcast.

No route tells a server's layout, and NCCL does not notice ranks that disagree on a size, so a wrong
guess could load wrong weights in silence. Unpacked, there is nothing to guess.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from stateless_pg.integrations._engines.batches import Layout

#: For the server's `packed_buffer_size_bytes`. It allocates what a batch needs, not this.
NO_LIMIT = 1 << 50

# Releases only: a fork, or a build from between two releases, may have any layout.
_PADS = re.compile(r"0\.3[56]\.0(\+cu\d+)?")
_HAS_ONE_OF_THE_TWO = re.compile(r"0\.3[3-6]\.\d+(\.post\d+)?(\+cu\d+)?")


def layout_for(versions: Collection[str], must_pack: bool) -> Layout:
    """One that servers of all these versions read alike."""
    if all(map(_PADS.fullmatch, versions)):
        return Layout.PADDED
    if all(map(_HAS_ONE_OF_THE_TWO.fullmatch, versions)):
        return Layout.EITHER
    return Layout.SINGLY if must_pack else Layout.UNPACKED
