"""The files of NVIDIA's wheel, which the test environment always has."""

import importlib.util
from pathlib import Path

_ROOT = Path(next(iter(importlib.util.find_spec("nvidia.nccl").submodule_search_locations)))
HEADER = _ROOT / "include" / "nccl.h"
LIBRARY = _ROOT / "lib" / "libnccl.so.2"
