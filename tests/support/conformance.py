"""What every backend must do. Each check runs on every rank, against torch's own arithmetic.

Inputs are made from the rank alone, so each rank can work out the right answer by itself.
"""

import ctypes
import functools
import math
import random
import time
import types
from fractions import Fraction

import pytest
import torch
from torch.distributed import ReduceOp

# Its first call imports some 500 modules, which every forked rank would otherwise do for itself.
torch.testing.assert_close(torch.empty(0), torch.empty(0))

CHECKS = []

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.uint16]
INTEGERS += [torch.int32, torch.uint32, torch.int64, torch.uint64]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, *FP8]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
EVERY_DTYPE = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)} - QUANTIZED, key=str
)
OPS = ["sum", "prod", "max", "min", "avg"]


def check(function):
    CHECKS.append(function)
    return function


def boundary_counts(ranks):
    """Numbers of 4-byte elements on both sides of every size at which an algorithm changes."""
    edges = {48, 192, 4096, (32 << 10) // ranks, 32 << 10, 64 << 10, 128 << 10}
    edges |= {(128 << 10) * ranks // 2, (128 << 10) * ranks, 1 << 20}
    return sorted({0, 1, 2, 3, *(edge // 4 + step for edge in edges for step in (-1, 0, 1))})


def numbers(rank, *shape):
    """int32 values that differ at every rank and place."""
    return (torch.arange(math.prod(shape), dtype=torch.int32) * 7 + rank * 1009).view(shape)


def total(comm, *shape):
    return sum(numbers(rank, *shape) for rank in range(comm.world_size))


def raw_bytes(rank, count, dtype):
    generator = torch.Generator().manual_seed(rank)
    top = 2 if dtype is torch.bool else 256
    return torch.randint(top, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)


def blank(comm, *shape, dtype=torch.int32):
    return torch.full(shape, -1, dtype=dtype, device=comm.device)


def same(comm, got, expected, what=""):
    comm.synchronize()
    got = got.detach().cpu()
    assert got.shape == expected.shape and got.dtype == expected.dtype, what
    assert torch.equal(got, expected), f"{what}: got {got}, expected {expected}"


def operand(rank, count, dtype, op):
    """Wide values whose reduction is exact in `dtype`, in whatever order it is done."""
    place = torch.arange(count)
    if dtype is torch.bool:
        return (place * (rank + 2) // 3) % 2
    signed = dtype.is_signed
    if op == "prod":
        values = 1 + ((place + rank) % 3 == 0) * (place % 2)
        values = values * torch.where(place % 5 == rank, -1, 1) if signed else values
    elif op in ("max", "min"):
        values = (place * 5 + rank * 3) % 8 - 4 * signed
    else:
        values = (place * (rank + 1) // 2) % 2 * (1 - 2 * (place % 3 == 0) * signed)
    if dtype.is_complex:
        return torch.complex(values.double(), ((place + rank) % 7 == 0).double())
    return values.double() if dtype.is_floating_point else values


def reduced(comm, count, dtype, op):
    stack = torch.stack([operand(rank, count, dtype, op) for rank in range(comm.world_size)])
    if op == "avg":
        summed = stack.sum(0)
        exact = dtype.is_floating_point or dtype.is_complex
        return summed / len(stack) if exact else summed.div(len(stack), rounding_mode="trunc")
    return {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}[op](
        stack, 0
    )


def has_meaning(dtype, op):
    return not (dtype.is_complex and op in ("max", "min")) and (dtype, op) != (torch.bool, "avg")


def close_enough(comm, got, wide, dtype, op):
    comm.synchronize()
    rounds = op == "avg" and (dtype.is_floating_point or dtype.is_complex)
    tolerance = 2 * torch.finfo(dtype).eps if rounds else 0
    torch.testing.assert_close(
        got.cpu().to(wide.dtype),
        wide.to(dtype).to(wide.dtype),
        rtol=tolerance,
        atol=0,
        msg=lambda text: f"{op} of {dtype}: {text}",
    )


@check
def every_dtype_reduces_by_every_op_that_has_a_meaning(comm):
    ranks, share = comm.world_size, 37
    for dtype in [torch.bool, *INTEGERS, *FLOATS, *COMPLEX]:
        for op in OPS:
            given = operand(comm.rank, share * ranks, dtype, op).to(dtype).to(comm.device)
            if not has_meaning(dtype, op):
                with pytest.raises(TypeError, match="has no meaning"):
                    comm.all_reduce(given, op=op)
                continue
            expected = reduced(comm, share * ranks, dtype, op)
            mine = expected[comm.rank * share :][:share]
            part, uneven, whole = given[:share].clone(), given[:share].clone(), given.clone()
            comm.reduce_scatter(part, given, op)
            comm.reduce_scatterv(uneven, given, [share] * ranks, op)
            comm.reduce(whole, given, ranks - 1, op)
            comm.all_reduce(given, op=op)
            close_enough(comm, given, expected, dtype, op)
            close_enough(comm, part, mine, dtype, op)
            close_enough(comm, uneven, mine, dtype, op)
            if comm.rank == ranks - 1:
                close_enough(comm, whole, expected, dtype, op)


@check
def integers_wrap_and_unsigned_ones_compare_as_unsigned(comm):
    ranks = comm.world_size
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
        top = torch.iinfo(dtype).max
        tensor = torch.tensor([top], dtype=dtype, device=comm.device)
        wrapped = (top * ranks + top + 1) % (2 * top + 2) - top - 1
        same(comm, comm.all_reduce(tensor), torch.tensor([wrapped], dtype=dtype))
    for dtype in (torch.uint8, torch.uint16, torch.uint32, torch.uint64):
        top = torch.iinfo(dtype).max
        tensor = torch.tensor([top if comm.rank == 0 else 1], dtype=dtype).to(comm.device)
        same(comm, comm.all_reduce(tensor, op="max"), torch.tensor([top], dtype=dtype))


def extremes(rank, dtype):
    """Integers whose sums overflow, among others."""
    low, top = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    edges = [top, top - rank, low, low + rank, (low, top)[rank % 2], top - top // 6, rank]
    return edges + [random.Random(rank * 99 + n).randint(low, top) for n in range(23)]


def true_means(ranks, dtype):
    columns = zip(*(extremes(rank, dtype) for rank in range(ranks)), strict=True)
    return torch.tensor([int(Fraction(sum(each), ranks)) for each in columns], dtype=dtype)


@check
def the_mean_of_integers_is_exact_though_their_sum_overflows(comm):
    ranks = comm.world_size
    for dtype in INTEGERS:
        given = torch.tensor(extremes(comm.rank, dtype), dtype=dtype).to(comm.device)
        expected, share = true_means(ranks, dtype), len(given) // ranks
        part, uneven, whole = given[:share].clone(), given[:share].clone(), given.clone()
        comm.reduce_scatter(part, given[: share * ranks], "avg")
        comm.reduce_scatterv(uneven, given[: share * ranks], [share] * ranks, "avg")
        comm.reduce(whole, given, 0, "avg")
        same(comm, comm.all_reduce(given[0].clone(), op="avg"), expected[0], dtype)
        same(comm, comm.all_reduce(given, op=ReduceOp.AVG), expected, dtype)
        for each in (part, uneven):
            same(comm, each, expected[comm.rank * share :][:share], dtype)
        if comm.rank == 0:
            same(comm, whole, expected, dtype)
    large = torch.tensor([40_000.0], dtype=torch.float16)
    comm.all_reduce(mean := large.to(comm.device, copy=True), op="avg")
    close_enough(comm, mean, large.double(), torch.float16, "avg")


@check
def every_dtype_moves_bit_for_bit(comm):
    rank, ranks, count = comm.rank, comm.world_size, 6
    for dtype in EVERY_DTYPE:
        inputs = [raw_bytes(r, count * ranks, dtype) for r in range(ranks)]
        given = inputs[rank].to(comm.device).view(dtype)
        room = functools.partial(torch.zeros, dtype=torch.uint8, device=comm.device)
        gathered, swapped = room(len(inputs[0]) * ranks), room(len(inputs[0]))
        comm.all_gather(gathered.view(dtype), given)
        same(comm, gathered, torch.cat(inputs), dtype)
        comm.all_to_all(swapped.view(dtype), given)
        same(comm, swapped, torch.cat([each.chunk(ranks)[rank] for each in inputs]), dtype)
        comm.broadcast(given[::2], ranks - 1)
        expected = inputs[rank].view(-1, dtype.itemsize).clone()
        expected[::2] = inputs[-1].view(-1, dtype.itemsize)[::2]
        same(comm, given.view(torch.uint8), expected.view(-1), dtype)


@check
def collectives_are_right_at_every_size(comm):
    rank, ranks, device = comm.rank, comm.world_size, comm.device
    for count in boundary_counts(ranks):
        given, root, summed = numbers(rank, count).to(device), count % ranks, total(comm, count)
        everyone = torch.cat([numbers(r, count) for r in range(ranks)])
        same(comm, comm.all_reduce(given.clone()), summed, count)
        same(comm, comm.all_reduce(given, blank(comm, count)), summed, count)

        out = given.clone()
        comm.broadcast(out, root)
        same(comm, out, numbers(root, count), count)

        out = blank(comm, count)
        comm.reduce(out if rank == root else None, given, root)
        same(comm, out, summed if rank == root else blank(comm, count).cpu(), count)

        out = blank(comm, ranks * count)
        comm.all_gather(out, given)
        same(comm, out, everyone, count)

        out = blank(comm, ranks * count)
        comm.gather(out if rank == root else None, given, root=root)
        if rank == root:
            same(comm, out, everyone, count)

        wide, out = numbers(rank, ranks, count).to(device), blank(comm, count)
        comm.reduce_scatter(out, wide)
        same(comm, out, total(comm, ranks, count)[rank], count)
        comm.scatter(out, wide if rank == root else None, root=root)
        same(comm, out, numbers(root, ranks, count)[rank], count)

        out = blank(comm, ranks, count)
        comm.all_to_all(out, wide)
        same(comm, out, torch.stack([numbers(r, ranks, count)[rank] for r in range(ranks)]), count)
        same(comm, given, numbers(rank, count), "the input must be left alone")


@check
def large_tensors_are_right(comm):
    for count in ((4 << 20) - 1, (4 << 20) + 1):
        given = numbers(comm.rank, count).to(comm.device)
        same(comm, comm.all_reduce(given, blank(comm, count)), total(comm, count))
        same(comm, comm.all_reduce(given), total(comm, count))


@check
def every_rank_gets_the_same_bits(comm):
    for dtype in (torch.float32, torch.bfloat16):
        for count in (5, 3000, 300_000):
            inputs = [
                torch.randn(count, generator=torch.Generator().manual_seed(r)).to(dtype)
                for r in range(comm.world_size)
            ]
            result = comm.all_reduce(inputs[comm.rank].to(comm.device, copy=True))
            everyone = torch.empty(comm.world_size, count, dtype=dtype, device=comm.device)
            comm.all_gather(everyone, result)
            same(comm, everyone, result.cpu().expand_as(everyone))
            bound = 8 * comm.world_size * torch.finfo(dtype).eps
            exact = torch.stack(inputs).double().sum(0)
            torch.testing.assert_close(result.cpu().double(), exact, rtol=0, atol=bound)


@check
def the_in_place_forms_work(comm):
    rank, ranks = comm.rank, comm.world_size
    for count in (3, 70_000):
        everyone = torch.stack([numbers(r, count) for r in range(ranks)])
        for gather in (comm.all_gather, comm.gather):
            whole = blank(comm, ranks, count)
            whole[rank] = numbers(rank, count)
            gather(whole, whole[rank])
            if rank == 0 or gather == comm.all_gather:
                same(comm, whole, everyone)
        whole = numbers(rank, ranks, count).to(comm.device)
        comm.reduce_scatter(whole[rank], whole)
        same(comm, whole[rank], total(comm, ranks, count)[rank])
        whole = numbers(rank, ranks, count).to(comm.device)
        comm.scatter(whole[rank], whole)
        same(comm, whole[rank], numbers(0, ranks, count)[rank])


@check
def uneven_shares_are_rows_of_the_first_dimension(comm):
    rank, ranks, root = comm.rank, comm.world_size, comm.world_size // 2
    for sizes in ([(r * 3 + 2) % 5 for r in range(ranks)], [0] * ranks, [9000] + [1] * (ranks - 1)):
        rows, first = sum(sizes), sum(sizes[:rank])
        mine = slice(first, first + sizes[rank])
        part = numbers(rank, sizes[rank], 4).to(comm.device)
        whole = numbers(rank, rows, 4).to(comm.device)
        joined = torch.cat([numbers(r, sizes[r], 4) for r in range(ranks)])

        out = blank(comm, rows, 4)
        comm.all_gatherv(out, part, sizes)
        same(comm, out, joined)
        out = blank(comm, rows, 4)
        comm.gather(out, part, sizes, root)
        same(comm, out, joined if rank == root else blank(comm, rows, 4).cpu())
        out = blank(comm, sizes[rank], 4)
        comm.reduce_scatterv(out, whole, sizes)
        same(comm, out, total(comm, rows, 4)[mine])
        comm.scatter(out, whole, sizes, root)
        same(comm, out, numbers(root, rows, 4)[mine])


@check
def all_to_all_takes_a_number_of_rows_for_each_pair(comm):
    rank, ranks = comm.rank, range(comm.world_size)
    for rows in (lambda a, b: (a * 2 + b) % 3, lambda a, b: 0, lambda a, b: 9000 * (a < b)):
        sent, taken = [rows(rank, peer) for peer in ranks], [rows(peer, rank) for peer in ranks]
        given = torch.cat([numbers(rank * 9 + peer, sent[peer], 4) for peer in ranks])
        expected = torch.cat([numbers(peer * 9 + rank, taken[peer], 4) for peer in ranks])
        given, out = given.to(comm.device), blank(comm, sum(taken), 4)
        comm.all_to_all(out, given, output_sizes=taken, input_sizes=sent)
        same(comm, out, expected)
        out = blank(comm, 4, sum(taken)).t()
        comm.all_to_all_single(out, given, torch.tensor(taken), tuple(sent))
        same(comm, out, expected)
    out = blank(comm, comm.world_size, 2)
    comm.all_to_all_single(out, numbers(rank, comm.world_size, 2).to(comm.device))
    same(comm, out, torch.stack([numbers(peer, comm.world_size, 2)[rank] for peer in ranks]))


@check
def no_rank_leaves_a_barrier_before_the_last_has_come(comm):
    for wait in (comm.barrier, lambda: comm.barrier(async_op=True).wait()):
        time.sleep(0.02 * comm.rank)
        came = time.monotonic_ns()
        assert wait() is None
        left = time.monotonic_ns()
        last = comm.all_reduce(torch.tensor([came], device=comm.device), op="max")
        comm.synchronize()
        assert left >= last.item()


VIEWS = {
    "every other": lambda base: base[:, ::2],
    "transposed": lambda base: base.t(),
    "a column": lambda base: base[:, 1],
    "offset": lambda base: base.view(-1)[1:],
    "diagonal": lambda base: base.diagonal(),
    "0-d": lambda base: base[2, 3],
    "interleaved": lambda base: base.as_strided((3, 2), (2, 3)),
    "negated": lambda base: torch.view_as_complex(base.view(-1, 2)).conj().imag,
    "conjugated": lambda base: torch.view_as_complex(base.view(-1, 2)).conj(),
}


@check
def any_view_gives_right_values_and_leaves_its_neighbours_alone(comm):
    ranks = range(comm.world_size)
    for name, view in VIEWS.items():
        inputs = [view(numbers(r, 4, 6).float()) for r in ranks]
        for call, value in (
            (comm.all_reduce, sum(inputs)),
            (lambda tensor: comm.broadcast(tensor, ranks[-1]), inputs[-1]),
        ):
            expected = numbers(comm.rank, 4, 6).float()
            base = expected.to(comm.device, copy=True)
            view(expected).copy_(value)
            call(view(base))
            same(comm, base, expected, name)

    out = blank(comm, 3, comm.world_size).t()
    comm.all_gather(out, torch.tensor(comm.rank, device=comm.device).int().expand(3))
    same(comm, out, torch.tensor(ranks, dtype=torch.int32)[:, None].expand(-1, 3))


@check
def autograd_state_does_not_matter(comm):
    expected = total(comm, 3, 4).float()

    def fresh():
        return numbers(comm.rank, 3, 4).float().to(comm.device)

    with torch.inference_mode():
        inferred = [fresh(), fresh()]
    leaves = [fresh().requires_grad_(), torch.nn.Parameter(fresh()), fresh().requires_grad_() * 1]
    for tensor in (*leaves, inferred[0]):
        same(comm, comm.all_reduce(tensor), expected)
    for tensor in (fresh().requires_grad_(), inferred[1]):
        comm.all_reduce(tensor.t())
        same(comm, tensor, expected)


@check
def ops_are_named_in_every_familiar_way(comm):
    def fresh():
        return numbers(comm.rank, 2).to(comm.device)

    largest = numbers(comm.world_size - 1, 2)
    for op in (ReduceOp.MAX, ReduceOp(ReduceOp.MAX), "max", "MAX"):
        same(comm, comm.all_reduce(fresh(), op=op), largest)
        same(comm, comm.all_reduce(fresh(), op), largest)
        same(comm, comm.all_reduce(fresh(), op, None), largest)
    given = fresh()
    assert comm.all_reduce(in_tensor=given) is given
    given = fresh()
    same(comm, comm.outplace_all_reduce(given, op=ReduceOp.MAX), largest)
    same(comm, given, numbers(comm.rank, 2))


@check
def messages_between_two_ranks_keep_their_order(comm):
    for count in boundary_counts(comm.world_size):
        if comm.rank == 0:
            for peer in range(1, comm.world_size):
                comm.send(numbers(peer, count).to(comm.device), peer)
        else:
            out = blank(comm, count, 2)
            comm.recv(out[:, count % 2], 0)
            same(comm, out[:, count % 2], numbers(comm.rank, count))
    same(comm, comm.all_reduce(numbers(comm.rank, 2).to(comm.device)), total(comm, 2))


@check
def grouped_calls_progress_together(comm):
    rank, ranks = comm.rank, comm.world_size
    left, right = (rank - 1) % ranks, (rank + 1) % ranks
    for count in (0, 4, 3_000_000):
        given, out = numbers(rank, count).to(comm.device), blank(comm, count, 2)
        summed = numbers(rank, 5).to(comm.device)
        with comm.grouped():
            comm.send(given, right)
            comm.group_start()
            comm.all_reduce(summed)
            comm.group_end()
            comm.recv(out[:, 0], left)
            assert (out == -1).all(), "nothing runs before the outermost end"
        same(comm, out[:, 0], numbers(left, count))
        same(comm, summed, total(comm, 5))

        out = blank(comm, count)
        comm.batch_isend_irecv([("recv", out, right), (torch.distributed.isend, given, left)])
        same(comm, out, numbers(right, count))


@check
def a_grouped_message_does_not_cross_with_a_collectives_own(comm):
    last, message = comm.world_size - 1, numbers(99, 2).to(comm.device)
    received, gathered = blank(comm, 2), blank(comm, comm.world_size, 2)
    with comm.grouped():
        if comm.rank == last:
            comm.send(message, 0)
        comm.gather(gathered, numbers(comm.rank, 2).to(comm.device))
        if comm.rank == 0:
            comm.recv(received, last)
    if comm.rank == 0:
        same(comm, received, numbers(99, 2))
        same(comm, gathered, torch.stack([numbers(r, 2) for r in range(comm.world_size)]))


@check
def grouped_calls_may_not_touch_what_another_writes(comm):
    left, right = (comm.rank - 1) % comm.world_size, (comm.rank + 1) % comm.world_size
    base = numbers(comm.rank, 1000, 600).to(comm.device)
    for written, other, call in (
        (base, base, lambda tensor: comm.send(tensor, right)),
        (base[:600], base[599:], lambda tensor: comm.send(tensor, right)),
        (base[:, :2], base[:, 1:3], lambda tensor: comm.recv(tensor, right)),
        (base[5], base.t(), comm.all_reduce),
    ):
        with pytest.raises(ValueError, match=r"same memory|itself"), comm.grouped():
            comm.recv(written, left)
            call(other)
    same(comm, base, numbers(comm.rank, 1000, 600))
    with comm.grouped():  # reading twice is fine, and so are views that only interleave
        for column in (1, 2):
            comm.send(base[:, 0], right)
            comm.recv(base[:, column], left)
    same(comm, base[:, 1:3], numbers(left, 1000, 600)[:, :1].expand(-1, 2))


@check
def a_group_that_raises_runs_nothing(comm):
    tensor = numbers(comm.rank, 3).to(comm.device)
    with pytest.raises(ValueError, match="src"), comm.grouped():
        comm.all_reduce(tensor)
        comm.broadcast(tensor, comm.world_size)
    same(comm, tensor, numbers(comm.rank, 3))
    same(comm, comm.all_reduce(tensor), total(comm, 3))


@check
def split_orders_by_key_and_lets_a_rank_opt_out(comm):
    ranks = comm.world_size
    colors = [None if rank == 2 else rank % 2 for rank in range(ranks)]
    child = comm.split(colors[comm.rank], key=-comm.rank)
    if colors[comm.rank] is None:
        assert child is None
    else:
        members = [r for r in reversed(range(ranks)) if colors[r] == colors[comm.rank]]
        assert (child.rank, child.world_size) == (members.index(comm.rank), len(members))
        assert (child.backend, child.device) == (comm.backend, comm.device)
        out = blank(child, len(members))
        child.all_gather(out, torch.tensor([comm.rank], dtype=torch.int32, device=comm.device))
        same(child, out, torch.tensor(members, dtype=torch.int32))
        child.destroy()
    same(comm, comm.all_reduce(numbers(comm.rank, 2).to(comm.device)), total(comm, 2))


@check
def a_suspended_communicator_refuses_calls_until_it_resumes(comm):
    tensor = numbers(comm.rank, 3).to(comm.device)
    if comm.backend == "nccl" and comm.nccl.ncclGetRawVersion() < 22907:
        with pytest.raises(RuntimeError, match=r"ncclCommSuspend needs NCCL 2\.29\.7"):
            comm.suspend()
    else:
        comm.suspend()
        with pytest.raises(ValueError, match="resume"):
            comm.all_reduce(tensor)
        comm.resume()
    same(comm, comm.all_reduce(tensor), total(comm, 3))


def _from_nccl_mem_alloc(comm, values):
    address = ctypes.c_void_p()
    allocate = ctypes.CDLL(comm.nccl.path).ncclMemAlloc
    assert allocate(ctypes.byref(address), ctypes.c_size_t(values.nbytes)) == 0
    layout = {"shape": values.shape, "typestr": "<i4", "data": (address.value, False), "version": 2}
    memory = types.SimpleNamespace(__cuda_array_interface__=layout)
    return torch.as_tensor(memory, device=comm.device).copy_(values)


@check
def a_registered_window_can_be_reduced(comm):
    tensor = numbers(comm.rank, 1 << 20).to(comm.device)
    if comm.backend == "nccl":
        with pytest.raises(ValueError, match="ncclMemAlloc"):
            comm.register_comm_window(tensor)
        tensor = _from_nccl_mem_alloc(comm, tensor)
        with pytest.raises(ValueError, match="multiple of 4096"):
            comm.register_comm_window(tensor[1:])
    window = comm.register_comm_window(tensor)
    same(comm, comm.all_reduce(tensor), total(comm, 1 << 20))
    for turn in range(comm.world_size):  # each rank does this alone
        if turn == comm.rank:
            comm.deregister_comm_window(window)
        same(comm, comm.all_reduce(numbers(comm.rank, 2).to(comm.device)), total(comm, 2))
    with pytest.raises(ValueError, match="not a window"):
        comm.deregister_comm_window(window)


@check
def bad_arguments_are_refused_and_nothing_is_written(comm):
    ranks, device = comm.world_size, comm.device
    base = numbers(comm.rank, 8 * ranks + 1).to(device)
    part, whole, freed = base[:4], base[4 : 4 + 4 * ranks], torch.ones(8, device=device)
    tail = freed[2:]
    freed.untyped_storage().resize_(0)
    shrunk = torch.ones(8, device=device)
    front, back, strided = shrunk[:6], shrunk[4:6], shrunk[::2]
    shrunk.untyped_storage().resize_(16)
    refusals = [
        (ValueError, "shrunk", lambda: comm.all_reduce(front)),
        (ValueError, "shrunk", lambda: comm.broadcast(back, 0)),
        (ValueError, "shrunk", lambda: comm.all_reduce(torch.ones(4, device=device), strided)),
        (TypeError, "torch.Tensor", lambda: comm.all_reduce([1, 2])),
        (TypeError, "sparse", lambda: comm.all_reduce(base.to_sparse())),
        (
            TypeError,
            "nested",
            lambda: comm.all_reduce(torch.nested.as_nested_tensor([part, whole])),
        ),
        (TypeError, "vmap", lambda: torch.vmap(comm.all_reduce)(base)),
        (TypeError, "has no meaning", lambda: comm.all_reduce(base.view(torch.bits8))),
        (TypeError, "ReduceOp", lambda: comm.all_reduce(base, op=0)),
        (ValueError, "sum, prod", lambda: comm.all_reduce(base, op=ReduceOp.BAND)),
        (ValueError, "is on meta", lambda: comm.all_reduce(torch.ones(2, device="meta"))),
        (ValueError, "freed", lambda: comm.all_reduce(freed)),
        (ValueError, "freed", lambda: comm.all_reduce(tail)),
        (ValueError, "share one address", lambda: comm.all_reduce(base[0].expand(3))),
        (ValueError, "share one address", lambda: comm.all_reduce(base.unfold(0, 3, 2))),
        (ValueError, "has 3 elements", lambda: comm.all_reduce(part, base[4:7])),
        (ValueError, "needs", lambda: comm.all_gather(whole[1:], part)),
        (ValueError, "needs", lambda: comm.reduce_scatter(part[1:], whole)),
        (ValueError, "dtype", lambda: comm.all_gather(whole.view(torch.float32), part)),
        (ValueError, "overlaps", lambda: comm.all_reduce(part, base[1:5])),
        (ValueError, "overlaps", lambda: comm.all_gather(whole, base[3:7])),
        (ValueError, "overlaps", lambda: comm.reduce_scatter(base[3:7], whole)),
        (ValueError, "overlaps", lambda: comm.all_to_all(whole, whole)),
        (ValueError, "src must be", lambda: comm.broadcast(part, ranks)),
        (TypeError, "src must be", lambda: comm.broadcast(part, False)),
        (ValueError, "dst must be", lambda: comm.send(part, -1)),
        (ValueError, "itself", lambda: comm.send(part, comm.rank)),
        (ValueError, "sizes must be", lambda: comm.all_gatherv(whole, part, [4] * (ranks + 1))),
        (ValueError, "share is 3", lambda: comm.all_gatherv(whole, part, [3] * ranks)),
        (
            ValueError,
            "first dimension|share is 1",
            lambda: comm.gather(whole.view(ranks, 4), part, [1] * ranks),
        ),
        (ValueError, "total", lambda: comm.all_to_all_single(part, whole, [9] * ranks)),
        (ValueError, "lengths", lambda: comm.all_to_all(part, whole, output_sizes=[-1] * ranks)),
        (ValueError, "itself", lambda: comm.all_to_all_single(base[:ranks], base[-2 * ranks :])),
        (ValueError, "overlaps", lambda: comm.all_reduce(part, base[1:5], async_op=True)),
        (ValueError, "stream", lambda: comm.all_reduce(part, stream=7)),
        (ValueError, "group_start", comm.group_end),
    ]
    for kind, words, call in refusals:
        with pytest.raises(kind, match=words):
            call()
    same(comm, base, numbers(comm.rank, 8 * ranks + 1))
    same(comm, comm.all_reduce(base), total(comm, 8 * ranks + 1))
