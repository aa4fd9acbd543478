"""Prints what an installed engine requires, less what needs a GPU or serves only other media.

python tests/engines/requirements.py DISTRIBUTION
"""

import importlib.metadata
import re
import sys

LEFT_OUT = re.compile(
    r"torch.*|timm|cuda-.*|nvidia-(cutlass-dsl|mathdx)|nvshmem.*|sgl-.*|sglang-kernel|flashinfer.*"
    r"|(humming-|quack-)?kernels|tilelang|tml-renderers|modelscope|py-spy|outlines"
)

if __name__ == "__main__":
    for requirement in importlib.metadata.requires(sys.argv[1]):
        name = re.match(r"[\w.-]+", requirement)[0]
        if "extra ==" not in requirement and not LEFT_OUT.fullmatch(name):
            print(requirement)
