"""Checks each tensor operation's arguments and plans it. Nothing here writes or sends anything."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from stateless_pg._comm.plan import dtypes
from stateless_pg._comm.plan.dtypes import Natives, WireType
from stateless_pg._comm.plan.steps import Plan, Step, StepName
from stateless_pg._core import arguments, reduce_op, tensors
from stateless_pg._core.reduce_op import Op
from stateless_pg._core.text import dtype_name
from stateless_pg._nccl.abi import RedOp


class Planner:
    def __init__(self, rank: int, world_size: int, device: torch.device, natives: Natives) -> None:
        self._rank = rank
        self._size = world_size
        self._device = device
        self._natives = natives
        #: Set if the other ranks are vLLM's, which convert nothing before they reduce it.
        self.stock_peers = False

    def all_reduce(self, tensor: Tensor, output: Tensor | None, op: Op) -> Plan:
        source = self._input(tensor, "tensor")
        if output is None:
            tensors.check_writable(source, "tensor")
        else:
            self._pair(self._output(output, "out_tensor"), source, source.numel(), 0)
        plan, reduction = Plan("all_reduce"), dtypes.reduction(op)
        plan.details = _details(source, op=reduction.name.lower())
        plan.result = source if output is None else output
        self._reduce(plan, "all_reduce", source, plan.result, reduction)
        return plan

    def reduce(self, output: Tensor | None, source: Tensor, root: int, op: Op) -> Plan:
        source, root = self._input(source), arguments.rank(root, self._size, "root")
        output = self._output(output) if root == self._rank else None
        if output is not None:
            self._pair(output, source, source.numel(), 0)
        plan, reduction = Plan("reduce"), dtypes.reduction(op)
        plan.details = _details(source, op=reduction.name.lower(), root=root)
        self._reduce(plan, "reduce", source, output, reduction, root)
        return plan

    def reduce_scatter(self, output: Tensor, source: Tensor, op: Op) -> Plan:
        output, source = self._output(output), self._input(source)
        self._pair(output, source, self._share(source, "input_tensor"), self._rank * output.nbytes)
        plan, reduction = Plan("reduce_scatter"), dtypes.reduction(op)
        plan.details = _details(output, op=reduction.name.lower())
        self._reduce(plan, "reduce_scatter", source, output, reduction)
        return plan

    def reduce_scatterv(self, output: Tensor, source: Tensor, sizes: Sequence[int], op: Op) -> Plan:
        output, source = self._output(output), self._input(source)
        plan, reduction = Plan("reduce_scatterv"), dtypes.reduction(op)
        counts = self._shares(plan, output, source, sizes, ("output_tensor", "input_tensor"))
        plan.details["op"] = reduction.name.lower()
        for root, part in enumerate(_split(plan.source(source, source.dtype), counts)):
            self._reduce(
                plan, "reduce", part, output if root == self._rank else None, reduction, root
            )
        return plan

    def broadcast(self, tensor: Tensor, src: int) -> Plan:
        plan, src = Plan("broadcast"), arguments.rank(src, self._size, "src")
        if src == self._rank:
            plain = plan.source(self._input(tensor, "tensor"), tensor.dtype)
        else:
            plain = plan.target(self._output(tensor, "tensor"), tensor.dtype)
        plan.details = _details(plain, src=src)
        plan.steps.append(Step("broadcast", plain, plain, plain.numel(), self._moving(plain), src))
        return plan

    def all_gather(self, output: Tensor, source: Tensor) -> Plan:
        output, source = self._output(output), self._input(source)
        self._pair(output, source, source.numel() * self._size, self._rank * source.nbytes)
        plan = Plan("all_gather")
        plan.details = _details(source)
        source, output = plan.source(source, source.dtype), plan.target(output, output.dtype)
        plan.steps.append(Step("all_gather", source, output, source.numel(), self._moving(source)))
        return plan

    def all_gatherv(self, output: Tensor, source: Tensor, sizes: Sequence[int]) -> Plan:
        plan, output, source = Plan("all_gatherv"), self._output(output), self._input(source)
        counts = self._shares(plan, source, output, sizes, ("input_tensor", "output_tensor"))
        source, wire_type = plan.source(source, source.dtype), self._moving(source)
        for root, part in enumerate(_split(plan.target(output, output.dtype), counts)):
            sent = source if root == self._rank else part
            plan.steps.append(Step("broadcast", sent, part, counts[root], wire_type, root))
        return plan

    def all_to_all(self, output: Tensor, source: Tensor) -> Plan:
        plan, output, source = Plan("all_to_all"), self._output(output), self._input(source)
        self._pair(output, source, source.numel(), None)
        counts = [self._share(source, "input_tensor")] * self._size
        plan.details, plan.composite = _details(source), True
        self._exchange(plan, output, source, counts, counts)
        return plan

    def all_to_allv(
        self,
        output: Tensor,
        source: Tensor,
        output_sizes: Sequence[int] | None,
        input_sizes: Sequence[int] | None,
    ) -> Plan:
        plan, output, source = Plan("all_to_all"), self._output(output), self._input(source)
        _check_dtypes(output, source)
        tensors.check_apart(output, source, None)
        taken = self._by_rows(output, output_sizes, "output")
        given = self._by_rows(source, input_sizes, "input")
        if taken[self._rank] != given[self._rank]:
            raise ValueError(
                f"this rank would send itself {given[self._rank]} elements, but take "
                f"{taken[self._rank]} from itself"
            )
        plan.details = {"sizes": "by pair", "dtype": source.dtype}
        plan.composite = plan.uneven = True
        self._exchange(plan, output, source, taken, given)
        return plan

    def barrier(self, moves_data: bool) -> Plan:
        """Where the ranks' calls are compared before they run, that is a barrier already."""
        plan = Plan("barrier")
        if moves_data:
            token = torch.zeros(1, dtype=torch.float32, device=self._device)
            self._reduce(plan, "all_reduce", token, token, RedOp.Sum)
            plan.read, plan.written = [], []
        plan.composite = True
        return plan

    def gather(
        self, output: Tensor | None, source: Tensor, sizes: Sequence[int] | None, root: int
    ) -> Plan:
        plan, source = Plan("gather"), self._input(source)
        root = arguments.rank(root, self._size, "root")
        output = self._output(output) if root == self._rank else None
        counts = self._shares(plan, source, output, sizes, ("input_tensor", "output_tensor"))
        plan.details["root"] = root
        plan.steps.append(self._sending(plan, plan.source(source, source.dtype), root))
        if output is not None:
            parts = _split(plan.target(output, output.dtype), counts)
            plan.steps += [self._receiving(plan, part, peer) for peer, part in enumerate(parts)]
        return plan

    def scatter(
        self, output: Tensor, source: Tensor | None, sizes: Sequence[int] | None, root: int
    ) -> Plan:
        plan, output = Plan("scatter"), self._output(output)
        root = arguments.rank(root, self._size, "root")
        source = self._input(source) if root == self._rank else None
        counts = self._shares(plan, output, source, sizes, ("output_tensor", "input_tensor"))
        plan.details["root"] = root
        if source is not None:
            parts = _split(plan.source(source, source.dtype), counts)
            plan.steps += [self._sending(plan, part, peer) for peer, part in enumerate(parts)]
        plan.steps.append(self._receiving(plan, plan.target(output, output.dtype), root))
        return plan

    def send(self, tensor: Tensor, dst: int) -> Plan:
        plan, dst = Plan("send"), arguments.rank(dst, self._size, "dst")
        plan.steps.append(
            self._sending(plan, plan.source(self._input(tensor, "tensor"), tensor.dtype), dst)
        )
        return plan

    def recv(self, tensor: Tensor, src: int) -> Plan:
        plan, src = Plan("recv"), arguments.rank(src, self._size, "src")
        plain = plan.target(self._output(tensor, "tensor"), tensor.dtype)
        plan.steps.append(self._receiving(plan, plain, src))
        return plan

    def _input(self, tensor: object, name: str = "input_tensor") -> Tensor:
        return tensors.check(tensor, name, self._device)

    def _output(self, tensor: object, name: str = "output_tensor") -> Tensor:
        checked = tensors.check(tensor, name, self._device)
        tensors.check_writable(checked, name)
        return checked

    def _pair(self, output: Tensor, source: Tensor, count: int, in_place_at: int | None) -> None:
        _check_dtypes(output, source)
        if output.numel() != count:
            raise ValueError(
                f"the output has {output.numel()} elements, but an input of {source.numel()} "
                f"on {self._size} ranks needs {count}"
            )
        tensors.check_apart(output, source, in_place_at)

    def _share(self, whole: Tensor, name: str) -> int:
        share, rest = divmod(whole.numel(), self._size)
        if rest:
            raise ValueError(
                f"{name}'s {whole.numel()} elements do not divide by {self._size} ranks"
            )
        return share

    def _shares(
        self,
        plan: Plan,
        part: Tensor,
        whole: Tensor | None,
        sizes: Sequence[int] | None,
        names: tuple[str, str],
    ) -> list[int]:
        """Each rank's number of elements, where `sizes` are lengths along the first dimension."""
        if sizes is None:
            counts = [part.numel()] * self._size
        else:
            rows = self._rows(sizes, "sizes", advice="; a root goes in root=")
            # An empty part may have any shape, so only the whole knows the length of a row.
            row = math.prod((part if whole is None else whole).shape[1:])
            counts = [size * row for size in rows]
        if part.numel() != counts[self._rank]:
            raise ValueError(
                f"{names[0]} has {part.numel()} elements, but this rank's share is "
                f"{counts[self._rank]}"
            )
        if sizes is not None and part.numel() and part.shape[:1] != (rows[self._rank],):
            raise ValueError(
                f"{names[0]} has shape {list(part.shape)}, but its first dimension must be this "
                f"rank's size, {rows[self._rank]}"
            )
        if whole is not None:
            _check_dtypes(whole, part)
            if whole.numel() != sum(counts):
                raise ValueError(
                    f"{names[1]} has {whole.numel()} elements, but the shares total {sum(counts)}"
                )
            tensors.check_apart(whole, part, sum(counts[: self._rank]) * part.itemsize)
        plan.composite = True
        plan.details = _details(part) if sizes is None else {"sizes": rows, "dtype": part.dtype}
        if sizes is not None and plan.call not in ("gather", "scatter"):
            plan.details["row"] = row
        return counts

    def _rows(self, sizes: object, name: str, advice: str = "") -> list[int]:
        if not isinstance(sizes, Iterable):
            raise TypeError(f"{name} must be a list, not {sizes!r}{advice}")
        rows = [arguments.integer(size, f"each of {name}") for size in sizes]
        if len(rows) != self._size or min(rows) < 0:
            raise ValueError(f"{name} must be {self._size} lengths of 0 or more, not {rows}")
        return rows

    def _by_rows(self, whole: Tensor, sizes: Sequence[int] | None, side: str) -> list[int]:
        """Each rank's number of elements. As in torch, an empty list stands for equal shares."""
        name = f"{side}_tensor"
        if sizes is None or (isinstance(sizes, list | tuple) and not sizes):
            if whole.dim() and len(whole) % self._size:
                raise ValueError(f"{name}'s {len(whole)} rows do not divide by {self._size} ranks")
            return [self._share(whole, name)] * self._size
        rows = self._rows(sizes, f"the {side}'s sizes")
        if whole.shape[:1] != (sum(rows),):
            raise ValueError(
                f"{name} has shape {list(whole.shape)}, but its first dimension must be the total "
                f"of its sizes, {sum(rows)}"
            )
        return [size * math.prod(whole.shape[1:]) for size in rows]

    def _exchange(
        self, plan: Plan, output: Tensor, source: Tensor, taken: list[int], given: list[int]
    ) -> None:
        sent = _split(plan.source(source, source.dtype), given)
        for peer, part in enumerate(_split(plan.target(output, output.dtype), taken)):
            plan.steps += [self._sending(plan, sent[peer], peer), self._receiving(plan, part, peer)]

    def _moving(self, tensor: Tensor) -> WireType:
        return dtypes.for_moving(tensor.dtype, self._natives)

    def _sending(self, plan: Plan, plain: Tensor, peer: int) -> Step:
        return Step("send", plain, None, plain.numel(), self._passing(plan, plain), peer)

    def _receiving(self, plan: Plan, plain: Tensor, peer: int) -> Step:
        return Step("recv", None, plain, plain.numel(), self._passing(plan, plain), peer)

    def _passing(self, plan: Plan, tensor: Tensor) -> WireType:
        """A collective's message is labelled, so that it cannot pass for one of the caller's."""
        label = f"{dtype_name(tensor.dtype)} in {plan.call}".encode()
        wire_type = self._moving(tensor)
        return wire_type._replace(label=label) if plan.composite else wire_type

    def _reduce(
        self,
        plan: Plan,
        name: StepName,
        source: Tensor,
        output: Tensor | None,
        op: RedOp,
        root: int = 0,
    ) -> None:
        if op is RedOp.Prod and source.is_complex():
            self._multiply_complex(plan, name, source, output)
            return
        wire_type = dtypes.for_reducing(source.dtype, op, self._natives)
        whole_numbers = not (source.is_floating_point() or source.is_complex())
        if self.stock_peers and op is RedOp.Avg and whole_numbers:
            raise TypeError(
                f"vLLM's ranks would let the mean of {source.dtype} tensors overflow; on every "
                "rank, convert them to a floating dtype, or sum and then divide"
            )
        if self._size == 1:  # a copy; NCCL's own shortcut for one rank lacks some types
            name, wire_type = "broadcast", self._moving(source)
        if op is RedOp.Avg and source.dtype in reduce_op.WIDEST_INTEGERS and self._size > 1:
            plain, target = self._in_halves(plan, source, output)
        else:
            plain = plan.source(source, wire_type.carrier)
            target = None if output is None else plan.target(output, wire_type.carrier)
        count = plain.numel() // (self._size if name == "reduce_scatter" else 1)
        plan.steps.append(Step(name, plain, target, count, wire_type, root))

    def _in_halves(
        self, plan: Plan, source: Tensor, output: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        parts = torch.empty((*source.shape, 2), dtype=torch.int64, device=self._device)
        plan.read.append(source)
        plan.before.append(lambda: tensors.copy(parts, reduce_op.halves(source.resolve_neg())))
        if output is None:
            return parts, None
        sums, size = parts.new_empty((*output.shape, 2)), self._size
        plan.written.append(output)
        plan.after.append(
            lambda: tensors.copy(output, reduce_op.mean_of_halves(sums, size, output.dtype))
        )
        return parts, sums

    def _multiply_complex(
        self, plan: Plan, name: StepName, source: Tensor, output: Tensor | None
    ) -> None:
        """A complex product mixes the two parts, which NCCL cannot: gather, then multiply here."""
        plain, count = plan.source(source, source.dtype), source.numel()
        factors = torch.empty((self._size, count), dtype=source.dtype, device=self._device)
        plan.steps.append(Step("all_gather", plain, factors, count, self._moving(plain)))
        plan.composite = True
        if output is None:
            return
        first = self._rank * output.numel() if name == "reduce_scatter" else 0
        wide = torch.complex64 if source.dtype is torch.complex32 else source.dtype

        def multiply() -> None:
            mine = factors[:, first : first + output.numel()].to(wide)
            tensors.copy(output, math.prod(mine[1:], start=mine[0]))

        plan.written.append(output)
        plan.after.append(multiply)


def _details(tensor: Tensor, **more: object) -> dict[str, object]:
    return {"count": tensor.numel(), "dtype": tensor.dtype, **more}


def _check_dtypes(first: Tensor, second: Tensor) -> None:
    if first.dtype is not second.dtype:
        raise ValueError(f"the output and input differ in dtype: {first.dtype} and {second.dtype}")


def _split(plain: Tensor, counts: Sequence[int]) -> list[Tensor]:
    flat = plain.detach().view(-1)
    edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [flat[start:end] for start, end in edges]
