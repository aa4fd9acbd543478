"""What `torch.compile` must do with a communicator's calls, on any device and compiler.

In most checks rank 0 alone compiles. The communicator compares its calls with the other ranks'
plain ones, so one that is dropped, repeated or moved raises.
"""

import pytest
import torch
from torch.distributed import ReduceOp
from torch.utils.checkpoint import checkpoint

from stateless_pg import PyNcclCommunicator


def values(comm, *shape, dtype=torch.float32):
    count = torch.Size(shape).numel()
    return ((torch.arange(count, device=comm.device) + 3 * comm.rank) % 7).view(shape).to(dtype)


def whole(function, compiler, **options):
    return torch.compile(function, backend=compiler, fullgraph=True, **options)


def hides_writes(compiler):
    """aot_eager writes a graph's inputs with torch's own `copy_`, which autograd always sees."""
    return compiler != "aot_eager"


def assert_as_plain(comm, function, compiled, run):
    """`run(function)` gives all that a caller could see."""
    wanted = run(function)
    for _ in range(2):
        torch.testing.assert_close(run(function if comm.rank else compiled), wanted)


def every_collective_gives_the_right_values(comm, compiler):
    size, rank = comm.world_size, comm.rank

    def function(x):
        gathered, part, swapped = x.new_empty(size, *x.shape), torch.empty_like(x[0]), x * 0
        comm.all_gather(gathered, x)
        comm.reduce_scatter(part, x, ReduceOp.MAX)
        comm.all_to_all(swapped, x)
        first, last = x + 1, x + 2
        comm.broadcast(first, 0)
        comm.broadcast(last, src=size - 1)
        return gathered, part, swapped, first, last, comm.all_reduce(x * 2) + 1

    inputs = torch.arange(size * size * 3.0, device=comm.device).view(size, size, 3) * 5 % 11
    wanted = inputs, inputs.amax(0)[rank], inputs[:, rank], inputs[0] + 1, inputs[-1] + 2
    given = inputs[rank].clone()
    found = whole(function, compiler)(given)
    torch.testing.assert_close((*found, given), (*wanted, inputs.sum(0) * 2 + 1, inputs[rank]))


def calls_keep_their_order_though_their_results_are_unused_or_needed_sooner(comm, compiler):
    size = comm.world_size

    def function(x):
        slow = (x[:16].view(4, 4) @ x[:16].view(4, 4)).sin()
        comm.all_reduce(slow)
        other.all_reduce(x[:1] + 1)
        comm.broadcast(x[:2] + 1, 0)
        comm.all_gather(x.new_empty(3 * size), x[:3])
        twins = comm.outplace_all_reduce(x), comm.outplace_all_reduce(x)
        comm.reduce_scatter(x.new_empty(1), x[:size])
        comm.all_to_all(x.new_empty(size), x[:size])
        return other.outplace_all_reduce(x[:5]), twins[1], twins[0], slow

    with PyNcclCommunicator(comm.group, comm.device, check=True) as other:
        assert_as_plain(comm, function, whole(function, compiler), lambda f: f(values(comm, 32)))


def the_callers_tensors_are_written_in_place(comm, compiler):
    def function(x, out, counts):
        before = x + 0
        same = comm.all_reduce(x[:, 1], ReduceOp.PRODUCT)
        comm.all_reduce(in_tensor=x[0], out_tensor=out[1], op="avg")
        comm.all_gather(counts, counts[comm.rank : comm.rank + 1])
        comm.broadcast(x[2, 0].expand(3) if comm.rank == 0 else out[0], 0)
        return before, same

    def run(f):
        counts = values(comm, comm.world_size, dtype=torch.int64)
        given = values(comm, 3, 3), values(comm, 2, 3), counts
        return *f(*given), *given

    assert_as_plain(comm, function, whole(function, compiler), run)


def one_graph_serves_every_size_and_uneven_shares(comm, compiler):
    size, rank = comm.world_size, comm.rank

    def function(x, taken, given):
        there, back = x.new_empty(sum(taken), 2), torch.empty_like(x)
        comm.all_to_all(there, x, output_sizes=taken, input_sizes=given)
        comm.all_to_all_single(back, there, given, taken)
        return there, back

    compiled = whole(function, compiler, dynamic=True)
    for least, stance in ((3, "default"), (20, "fail_on_recompile")):
        taken = [least + 2 * peer + rank for peer in range(size)]
        given = [least + 2 * rank + peer for peer in range(size)]
        inputs = values(comm, sum(given), 2), taken, given
        with torch.compiler.set_stance(stance):
            assert_as_plain(comm, function, compiled, lambda f, inputs=inputs: f(*inputs))


def shares_may_come_from_a_tensor_and_may_be_empty(comm, compiler):
    def function(x, counts, op):
        comm.all_reduce(x[:0], op)
        theirs = torch.empty_like(counts)
        comm.all_to_all(theirs, counts)
        rows = x.new_empty(theirs.sum().item(), 2)
        comm.all_to_all_single(rows, x, theirs.tolist(), counts.tolist())
        return rows

    def run(f):
        counts = 3 * torch.eye(comm.world_size, dtype=torch.int64, device=comm.device)
        return [f(values(comm, 3, 2), counts[peer], ReduceOp.MIN) for peer in (0, -1)]

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_as_plain(comm, function, whole(function, compiler), run)


def gradients_are_those_of_plain_calls_and_backward_calls_stay_there(comm, compiler):
    class Column(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            everyones = x.new_empty(comm.world_size, *x.shape)
            comm.all_gather(everyones, x)  # it needs no gradient, so could be made any time
            return comm.all_reduce(grad) * everyones[-1]

    def layer(x):
        saved = x.sigmoid()
        comm.all_reduce(saved)
        return saved.sin()

    def function(x):
        return checkpoint(layer, layer(Column.apply(x)), use_reentrant=False)

    def run(f):
        passes = 2 if hides_writes(compiler) else 1
        inputs = [values(comm, 4).div(3 + n).requires_grad_() for n in range(passes)]
        outputs = [f(x) for x in inputs]
        comm.broadcast(values(comm, 1), 0)
        for output in outputs:
            output.sum().backward()
        return outputs, [x.grad for x in inputs]

    assert_as_plain(comm, function, whole(function, compiler), run)


def autograd_sees_no_write_to_a_parameter_or_to_what_it_saved(comm, compiler):
    def function(weight, saved):
        comm.broadcast(weight, comm.world_size - 1)
        comm.all_reduce(saved)
        return weight * saved

    def run(f):
        weight, x = torch.nn.Parameter(values(comm, 4)), values(comm, 4).requires_grad_()
        saved = x.sigmoid() if hides_writes(compiler) else x + 1
        f(weight, saved).sum().backward()
        return weight, saved, weight.grad, x.grad

    assert_as_plain(comm, function, whole(function, compiler), run)


def an_override_runs_once_and_a_method_may_be_passed_around(comm, compiler):
    class Doubling(PyNcclCommunicator):
        def all_reduce(self, tensor):
            return super().all_reduce(tensor * 2)

    def function(x, call):
        return call(doubling.all_reduce(x))

    with Doubling(comm.group, comm.device) as doubling:
        compiled = whole(function, compiler)
        assert_as_plain(comm, function, compiled, lambda f: f(values(comm, 4), comm.all_reduce))


def one_graph_serves_any_communicators(comm, compiler):
    def function(first, second, x):
        return first.outplace_all_reduce(x) * 10 + second.outplace_all_reduce(x)

    compiled, one = whole(function, compiler), torch.ones(1, device=comm.device)
    with torch.inference_mode(), comm.split(comm.rank) as alone:
        assert compiled(comm, comm, one).item() == 11 * comm.world_size
        assert compiled(comm, alone, one).item() == 10 * comm.world_size + 1
        with torch.compiler.set_stance("fail_on_recompile"):
            assert compiled(alone, comm, one).item() == 10 + comm.world_size


def other_calls_end_the_graph_and_run_as_ever(comm, compiler):
    after, before = (comm.rank + 1) % comm.world_size, (comm.rank - 1) % comm.world_size

    def unseen(x):
        torch._dynamo.graph_break()
        return x

    def function(x):
        taken = torch.empty_like(x)
        comm.all_reduce(unseen(x))
        comm.all_reduce(x, async_op=True).wait()
        comm.barrier()
        comm.group.barrier()
        with comm.grouped():
            comm.send(x, after)
            comm.recv(taken, before)
        comm.group_start()
        comm.all_reduce(x)
        comm.group_end()
        return x, taken

    compiled = torch.compile(function, backend=compiler)
    assert_as_plain(comm, function, compiled, lambda f: f(values(comm, 4)))


def a_whole_graph_refuses_other_calls_and_says_which_it_holds(comm, compiler):
    for call in (lambda x: comm.send(x, 0), lambda x: comm.all_reduce(x, async_op=True)):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="a graph can hold only all_reduce"):
            whole(call, compiler)(values(comm, 4))


def a_bad_call_raises_what_a_plain_one_would(comm, compiler):
    with pytest.raises(ValueError, match="op must be sum, prod, max, min or avg"):
        whole(lambda x: comm.all_reduce(x, op="mean"), compiler)(values(comm, 4))
    with pytest.raises(ValueError, match="the output has 1 elements, but an input of 4"):
        whole(lambda x: comm.all_gather(x[:1], x), compiler)(values(comm, 4))


def a_graph_that_was_compiled_outside_a_group_is_not_used_inside_one(comm, compiler):
    compiled = torch.compile(lambda x: comm.all_reduce(x), backend=compiler)
    first, second = torch.ones(2, 1, device=comm.device)
    compiled(first)
    with comm.grouped():
        compiled(second)
        assert second.item() == 1
    assert first.item() == second.item() == comm.world_size


CHECKS = [
    every_collective_gives_the_right_values,
    calls_keep_their_order_though_their_results_are_unused_or_needed_sooner,
    the_callers_tensors_are_written_in_place,
    one_graph_serves_every_size_and_uneven_shares,
    shares_may_come_from_a_tensor_and_may_be_empty,
    gradients_are_those_of_plain_calls_and_backward_calls_stay_there,
    autograd_sees_no_write_to_a_parameter_or_to_what_it_saved,
    an_override_runs_once_and_a_method_may_be_passed_around,
    one_graph_serves_any_communicators,
    other_calls_end_the_graph_and_run_as_ever,
    a_whole_graph_refuses_other_calls_and_says_which_it_holds,
    a_bad_call_raises_what_a_plain_one_would,
    a_graph_that_was_compiled_outside_a_group_is_not_used_inside_one,
]


def check_all(group, device, compiler):
    """In one set of processes, as a process's first compilation takes the longest."""
    with PyNcclCommunicator(group, device, check=True) as comm:
        for check in CHECKS:
            check(comm, compiler)
        comm.synchronize()
