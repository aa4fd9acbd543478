import pytest
import torch

from stateless_pg import PyNcclCommunicator
from tests.docs.pages import block, run

CODE = block("compile.md", "fullgraph=True")


@pytest.mark.long
@pytest.mark.ranks(2)
def test_the_compiled_layer_equals_the_whole_one(group):
    x, up, down = torch.arange(3 * 16.0).view(3, 4, 4).sin()
    mine = slice(2 * group.rank, 2 * group.rank + 2)
    # tests/comm/test_compile.py pays for Inductor's C++.
    code = CODE.replace("fullgraph=True", "fullgraph=True, backend='aot_eager'")
    with PyNcclCommunicator(group, "cpu") as comm:
        found = run(code, comm=comm, x=x, up=up[:, mine], down=down[mine])["y"]
    torch.testing.assert_close(found, x + (x @ up).relu() @ down)
