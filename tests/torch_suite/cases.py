"""torch's `distributed_test`, on our backend. It reads its settings as it is imported."""

import functools
import logging
import multiprocessing
import os
import re
import sys
import unittest
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

from stateless_pg.integrations.torch_distributed import BackendOptions

NAME = "stateless"
_BY_NAME = re.compile(r"gloo|nccl|mpi|backend", re.IGNORECASE)


def _unless_by_name(condition, reason):
    return unittest.skipIf(condition and not _BY_NAME.search(reason), reason)


def load(world_size, cpu_backend, folder):
    """The test class, whose ranks are forks of this process."""
    os.environ |= {"BACKEND": NAME, "WORLD_SIZE": str(world_size), "TEMP_DIR": folder}
    os.environ |= {"INIT_METHOD": f"file://{folder}/store", "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    common_distributed.logger.setLevel(logging.CRITICAL)
    for feature in ("plugin", "ddp", "subgroup", "gpu", "cuda"):
        common_distributed.DistTestCases.backend_feature[feature].add(NAME)
    with (
        mock.patch.multiple(
            common_utils,
            skip_but_pass_in_sandcastle_if=_unless_by_name,
            skip_but_pass_in_sandcastle=functools.partial(_unless_by_name, True),
        ),
        # It asks for 8 ranks, where the tests use ranks 1 and 2.
        mock.patch.object(common_distributed, "skip_if_small_worldsize", lambda test: test),
    ):
        from torch.testing._internal.distributed import distributed_test as theirs

    class Stateless(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            theirs.INIT_METHOD = os.environ["INIT_METHOD"]
            sys.stdout.flush()
            self._start_processes(multiprocessing.get_context("fork").Process)

        def _test_accumulate_gradients_no_sync(self, *arguments, **keywords):
            with mock.patch.object(theirs, "BACKEND", "gloo"):  # by which it chooses a CPU model
                super()._test_accumulate_gradients_no_sync(*arguments, **keywords)

        @classmethod
        def _run(cls, *arguments, **keywords):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # a failure has the rank's traceback
            options = BackendOptions(cpu_backend=cpu_backend, bind_host="127.0.0.1")
            dist.init_process_group = functools.partial(dist.init_process_group, pg_options=options)
            super()._run(*arguments, **keywords)

    return Stateless
