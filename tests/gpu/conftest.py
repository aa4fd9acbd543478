from pathlib import Path

import pytest
import torch

from tests.gpu.support import SECONDS


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(SECONDS + 30))
            if not torch.cuda.device_count():
                item.add_marker(pytest.mark.skip(reason="needs a GPU, and none is visible"))
