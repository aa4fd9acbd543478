import pytest
import torch

from stateless_pg import PyNcclCommunicator
from tests.gpu.support import on_gpus
from tests.support.compiled import check_all, whole


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_calls_do_what_plain_ones_do(compiler, tmp_path):
    on_gpus(check_all, 2, compiler, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})


def _replays(group, device, mode):
    def function(comm, x):
        return comm.all_reduce(x * 2) + 1

    compiled, side, seen = whole(function, "inductor", mode=mode), torch.cuda.Stream(), []
    with PyNcclCommunicator(group, device) as comm, comm.split(group.rank) as alone:
        for step, among in enumerate([comm] * 4 + [alone, comm]):
            with torch.cuda.stream(side):
                seen.append(compiled(among, torch.full((8,), step + 0.0, device=device))[0].item())
        comm.synchronize()
    return seen


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_every_run_uses_its_own_input_and_communicator_on_a_side_stream(mode):
    assert on_gpus(_replays, 2, mode) == [[1, 5, 9, 13, 9, 21]] * 2
