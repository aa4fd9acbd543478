"""Starts SGLang's server, with empty modules in place of those that need a GPU.

Its spawned processes import this file too, and so get the same modules.
"""

import importlib.abc
import importlib.machinery
import runpy
import sys
import types
from unittest import mock

ABSENT = (
    "sgl_kernel",
    "torchvision",
    "torchaudio",
    "torchcodec",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",
)


class Empty(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.Mock(side_effect=NotImplementedError(f"{self.__name__}.{name} is not here"))


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{absent}.") for absent in ABSENT):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Empty(spec.name)

    def exec_module(self, module):
        """There is nothing to run."""


import transformers.utils  # noqa: E402  # first, so that it finds them absent

transformers.utils.is_torchvision_available()
transformers.utils.is_torchaudio_available()
transformers.utils.is_torchcodec_available()
sys.meta_path.insert(0, Finder())

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
