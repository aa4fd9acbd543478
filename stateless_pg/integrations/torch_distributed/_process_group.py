"""The methods that torch calls on a group, under the names of torch 2.8 to 2.13."""
# torch's stubs give each method several forms, whose parameters have different names.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllreduceOptions, ProcessGroup, Work
from torch.distributed import ReduceOp

from stateless_pg._comm import live_groups
from stateless_pg._core import arguments
from stateless_pg._store.torch_store import Store
from stateless_pg.integrations.torch_distributed import _plans as plans
from stateless_pg.integrations.torch_distributed._engine import Engine
from stateless_pg.integrations.torch_distributed._plans import OPS, Op, refuse
from stateless_pg.integrations.torch_distributed._untraced import untraced
from stateless_pg.integrations.torch_distributed._works import DONE, Together

NAME = "stateless"
DEVICES = ["cpu", "cuda"]
_SUM = ReduceOp.SUM

Tensors = Sequence[Tensor]
Lists = Sequence[Tensors]


def _lacking(what: str) -> Any:
    """torch's own method would say only that there is no backend for the device."""

    def method(*arguments: Any, **keywords: Any) -> NoReturn:
        refuse(what)

    return method


@untraced
class ProcessGroupStateless(ProcessGroup):
    """torch's C++ group would hand each call to a C++ backend, so this replaces the whole group."""

    def __init__(self, engine: Engine, store: Store) -> None:
        super().__init__(engine.group.rank, engine.group.world_size)  # type: ignore[call-arg]
        self.engine, self._store = engine, store
        #: A communicator that is made from this group runs on that one.
        self.stateless_group = engine.group
        self._name = self._description = ""
        #: Between `_start_coalescing` and its end, the calls that have been made.
        self._made: list[Work] | None = None
        self._all_reduce = engine.cpu.collectives.all_reduce
        live_groups.made_here[self] = engine.monitor.label

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        # The usual call, which takes a few microseconds, so that every step shows.
        if type(opts) is AllreduceOptions and not (opts.asyncOp or self.engine.pending):
            (tensor,) = tensors
            plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.is_sparse
            given: Any = opts.reduceOp
            if plain and (op := "sum" if given == _SUM else OPS.get(given.op)):
                self._all_reduce(tensor, None, op)
                return DONE
        tensor = _one(tensors)
        return self._run(_async(opts), [tensor], plans.all_reduce, tensor, _op(opts))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._coalesced(opts, plans.all_reduce, _all(tensors), op=_op(opts))

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        tensor = _one(tensors)
        return self._run(_async(opts), [tensor], plans.broadcast, tensor, _root(opts))

    def reduce(self, tensors: Tensor | Tensors, opts: Any = None, op: Any = None) -> Work:
        tensor = _one(tensors)
        given = tensor, _root(opts), _op(op if isinstance(opts, int) else opts)
        return self._run(_async(opts), [tensor], plans.reduce, *given)

    def allgather(self, outputs: Lists, inputs: Tensor | Tensors, opts: Any = None) -> Work:
        parts, source = _one_list(outputs), _one(inputs)
        return self._run(_async(opts), [source, *parts], plans.all_gather, parts, source)

    def allgather_coalesced(self, outputs: Lists, inputs: Tensors, opts: Any = None) -> Work:
        rows, sources = [_all(row) for row in outputs], _all(inputs)
        touched = [*sources, *(tensor for row in rows for tensor in row)]
        return self._run(_async(opts), touched, plans.all_gather_coalesced, rows, sources)

    def all_gather_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        pair = _all([output, source])
        return self._run(_async(opts), pair, plans.all_gather_single, *pair)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._coalesced(opts, plans.all_gather_single, _all(outputs), _all(inputs))

    def reduce_scatter(self, outputs: Tensor | Tensors, inputs: Lists, opts: Any = None) -> Work:
        output, parts = _one(outputs), _one_list(inputs)
        given = output, parts, _op(opts)
        return self._run(_async(opts), [output, *parts], plans.reduce_scatter, *given)

    def reduce_scatter_single(self, output: Tensor, source: Tensor, opts: Any = None) -> Work:
        pair = _all([output, source])
        return self._run(_async(opts), pair, plans.reduce_scatter_single, *pair, _op(opts))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        columns = _all(outputs), _all(inputs)
        return self._coalesced(opts, plans.reduce_scatter_single, *columns, op=_op(opts))

    def gather(self, outputs: Lists, inputs: Tensor | Tensors, opts: Any = None) -> Work:
        parts, source = _one_list(outputs), _one(inputs)
        given = parts, source, _root(opts)
        return self._run(_async(opts), [source, *parts], plans.gather, *given)

    def scatter(self, outputs: Tensor | Tensors, inputs: Lists, opts: Any = None) -> Work:
        output, parts = _one(outputs), _one_list(inputs)
        given = output, parts, _root(opts)
        return self._run(_async(opts), [output, *parts], plans.scatter, *given)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        outputs, inputs = _all(outputs), _all(inputs)
        return self._run(_async(opts), [*outputs, *inputs], plans.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        source: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
    ) -> Work:
        pair, sizes = _all([output, source]), (output_split_sizes, input_split_sizes)
        return self._run(_async(opts), pair, plans.all_to_all_single, *pair, *sizes)

    def barrier(self, opts: Any = None) -> Work:
        self.engine.synchronize_gpu()
        return self._run(_async(opts), [], self.engine.barriers.plan, _seconds(opts))

    def send(self, tensors: Tensor | Tensors, dst: int, tag: int = 0) -> Work:
        return self._noted(self.engine.send(_one(tensors), dst, _tag(tag)))

    def recv(self, tensors: Tensor | Tensors, src: int, tag: int = 0) -> Work:
        return self._noted(self.engine.receive(_one(tensors), src, _tag(tag)))

    def recv_anysource(self, tensors: Tensor | Tensors, tag: int = 0) -> Work:
        return self._noted(self.engine.receive(_one(tensors), None, _tag(tag)))

    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    monitored_barrier = _lacking("monitored_barrier; its barrier names the missing ranks too")
    split_group = _lacking("split_group; use new_group")
    merge_remote_group = _lacking("merge_remote_group; make a new group of all the ranks")
    set_timeout = _lacking("set_timeout; give the timeout when you make the group")
    _register_on_completion_hook = _lacking("completion hooks; use a Work's get_future")
    _enable_collectives_timing = _lacking("timing of collectives")
    _get_sequence_number_for_group = _lacking("sequence numbers")
    _set_sequence_number_for_group = _lacking("sequence numbers")

    def shutdown(self) -> None:
        self.engine.shut_down()

    def abort(self) -> None:
        self.engine.abort("its torch group was aborted")
        self.engine.shut_down()

    def get_group_store(self) -> Store:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        return list(map(torch.device, DEVICES))

    def _get_backend(self, device: torch.device) -> Any:
        """All that torch asks of it is to connect to a `device_id`, if it `supports_splitting`."""
        if torch.device(device).type not in DEVICES:
            refuse(f"calls on {device}")
        return SimpleNamespace(
            supports_splitting=True, eager_connect_single_device=self.engine.bind
        )

    def _start_coalescing(self, device: torch.device) -> None:
        self._made = []

    def _end_coalescing(self, device: torch.device) -> Work:
        made, self._made = self._made, None
        return Together(made or [])

    def _run(self, *call: Any) -> Work:
        return self._noted(self.engine.run(*call))

    def _noted(self, work: Work) -> Work:
        if self._made is not None:
            self._made.append(work)
        return work

    def _coalesced(self, opts: Any, plan: Any, *columns: Tensors, **same: Any) -> Work:
        touched = [tensor for column in columns for tensor in column]
        together = partial(plans.together, plan, **same)
        return self._run(_async(opts), touched, together, *columns)

    def __repr__(self) -> str:
        place = f"rank {self.rank()} of {self.size()}"
        return f"<ProcessGroupStateless {place}, {self.engine.monitor.label}>"


# torch's methods also take a bare tensor for a list of one, and an op or a root for the options.


def _async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _root(opts: Any) -> Any:
    return 0 if opts is None else getattr(opts, "rootRank", opts)


def _seconds(opts: Any) -> float | None:
    """torch's options have a negative timeout for none."""
    timeout = getattr(opts, "timeout", opts)
    return timeout.total_seconds() if timeout and timeout.days >= 0 else None


def _tag(tag: int) -> int:
    return arguments.integer(tag, "tag")


def _op(opts: Any) -> Op:
    given = getattr(opts, "reduceOp", opts)
    if given is None:
        return _SUM
    if not isinstance(given, ReduceOp):
        raise TypeError(f"the op must be a torch.distributed.ReduceOp, not {given!r}")
    return cast(Op, getattr(given, "op", given))


def _all(tensors: Tensors) -> list[Tensor]:
    """A functional collective's result is a wrapper, which torch's dispatcher would take off."""
    return [t.trigger_wait() if hasattr(type(t), "trigger_wait") else t for t in tensors]  # type: ignore[attr-defined]


def _one(tensors: Tensor | Tensors) -> Tensor:
    given = [tensors] if isinstance(tensors, Tensor) else tensors
    if len(given) != 1:
        refuse(f"call on {len(given)} tensors for each rank; give it one")
    return _all(given)[0]


def _one_list(lists: Any) -> list[Tensor]:
    if not lists or isinstance(lists[0], Tensor):
        return _all(lists)
    if len(lists) != 1:
        refuse(f"call on {len(lists)} lists for each rank; give it one")
    return _all(lists[0])
