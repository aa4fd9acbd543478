"""`torch.compile` of code that calls a communicator. Dynamo is imported only in the ranks."""

import inspect
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from stateless_pg import MismatchError, PeerLostError, PyNcclCommunicator
from stateless_pg._comm.compiled import ops
from stateless_pg._comm.compiled.twins import Twins
from stateless_pg.testing import run_ranks
from tests.support.compiled import check_all, values, whole


def _check_that_an_output_is_written_after_an_earlier_send_has_read_it(group, compiler):
    size = 1 << 21
    gather = whole(lambda comm, out, x: comm.all_gather(out, x), compiler)
    with PyNcclCommunicator(group, "cpu") as comm:
        out, taken, share = torch.zeros(2 * size), torch.ones(2 * size), torch.ones(size)
        if group.rank:
            comm.all_gather(out, share)
            comm.all_gather(out, share, async_op=True)
            time.sleep(0.3)
            comm.recv(taken, 0)
            assert not taken.any()
        else:
            gather(comm, taken, share)
            comm.send(out, 1, async_op=True)
            gather(comm, out, share)
        comm.synchronize()
        assert out.all()


def _check_all_and_then_failures(group, compiler):
    check_all(group, "cpu", compiler)
    _check_that_an_output_is_written_after_an_earlier_send_has_read_it(group, compiler)
    reduce = whole(lambda comm, x: comm.all_reduce(x * 2) + 1, compiler)
    with group.split(0) as part, PyNcclCommunicator(part, "cpu") as comm:
        reduce(comm, values(comm, 4))
        with pytest.raises(MismatchError, match="called broadcast"):
            comm.broadcast(values(comm, 4), 0) if group.rank else reduce(comm, values(comm, 4))
    comm = PyNcclCommunicator(group, "cpu")
    if group.rank:
        group.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    group.barrier()
    with pytest.raises(PeerLostError) as lost:
        reduce(comm, values(comm, 4))
    return lost.value.ranks


@pytest.mark.timeout(330)
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)]
)
def test_compiled_calls_do_what_plain_ones_do_and_raise_our_errors(compiler, tmp_path):
    """A cache would not notice a change to our ops, so each run has its own."""
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    job = _check_all_and_then_failures
    assert run_ranks(job, 2, compiler, timeout=300, env=env, may_die=[1]) == [[1], None]


def test_a_twin_has_its_methods_parameters():
    def shape(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    twins = inspect.getmembers(Twins, inspect.isfunction)
    assert {name: shape(twin) for name, twin in twins} == {
        name: shape(getattr(PyNcclCommunicator, name)) for name in ops.methods
    }


@pytest.mark.ranks(1)
def test_an_op_refuses_a_key_that_has_no_communicator_and_a_call_that_would_be_held(group):
    x, op = torch.ones(2), torch.ops.stateless_pg.all_reduce
    with PyNcclCommunicator(group, "cpu") as comm:
        with pytest.raises(ValueError, match="a communicator that is gone"):
            op(x, x, "sum", None, comm._compile_key + 1, torch.zeros(1))
        with pytest.raises(ValueError, match="between group_start"), comm.grouped():
            op(x, x, "sum", None, comm._compile_key, torch.zeros(1))


def test_a_program_that_compiles_nothing_does_not_import_the_compiler():
    program = """
import sys, torch, stateless_pg
def job(group):
    with stateless_pg.PyNcclCommunicator(group, "cpu") as comm:
        comm.all_reduce(torch.ones(1))
    return [name for name in ("torch._dynamo", "torch._inductor") if name in sys.modules]
from stateless_pg.testing import run_ranks
print(run_ranks(job, 1))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[[]]\n"
