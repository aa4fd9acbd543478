import os
import subprocess
import sys

import numpy as np
import pytest

from tests.integrations.ray.harness import ROOT, on_ray

pytestmark = pytest.mark.long


@on_ray
def test_the_replicas_answer_with_the_trainers_latest_weights(cluster):
    command = [sys.executable, ROOT / "examples" / "ray_weight_sync.py"]
    variables = os.environ | {"RAY_ADDRESS": cluster.address}
    printed = subprocess.check_output(command, env=variables, text=True, timeout=90)
    weights = [np.array([[8, 16], [24, 32]]) * (1 - 0.5 ** (step + 1)) for step in range(2)]
    assert [line for line in printed.splitlines() if line.startswith(("first", "replica"))] == [
        "first ranks: [0, 2, 4]",
        *(
            f"replica {number}: version {step} answers {(weights[step] @ [1, number + 1]).tolist()}"
            for step in range(2)
            for number in range(2)
        ),
    ]
