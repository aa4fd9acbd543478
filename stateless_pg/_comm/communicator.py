"""`PyNcclCommunicator`: tensor collectives for one group and one device."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from stateless_pg._comm import compiled, fast_path
from stateless_pg._comm.backends.base import DESTROYED, Backend
from stateless_pg._comm.cuda import Stream
from stateless_pg._comm.dispatch import Dispatcher
from stateless_pg._comm.fast_path import (
    ALL_GATHER,
    ALL_REDUCE,
    BROADCAST,
    RECV,
    REDUCE,
    REDUCE_SCATTER,
    SEND,
)
from stateless_pg._comm.options import Device, LibraryPath, Options, parse_device
from stateless_pg._comm.plan.planner import Planner
from stateless_pg._comm.setup import connect
from stateless_pg._comm.setup.bootstrap import OverCommunicator, TorchGroup, bootstrap_of, own_group
from stateless_pg._core import arguments, tensors
from stateless_pg._core.call import Call
from stateless_pg._core.deadline import DEFAULT_TIMEOUT, Deadline, Timeout, to_seconds
from stateless_pg._core.failure import abort_reason
from stateless_pg._core.reduce_op import Op
from stateless_pg._group import GroupBootstrap, PeerMonitor, StatelessProcessGroup
from stateless_pg._nccl.library import NCCLLibrary
from stateless_pg._work import Work

_SUM = ReduceOp.SUM
_C = TypeVar("_C", bound="PyNcclCommunicator")


@compiled.traceable
class PyNcclCommunicator:
    """Moves and reduces tensors among the ranks of `group`. All of them make it together.

    A CUDA `device` runs on NCCL; there, a call returns once it is enqueued on `stream` or the
    current stream. `"cpu"` runs on shared memory, or on Gloo across hosts, and a call returns once
    it is done. `timeout` is the group's by default. NCCL's calls are compared across ranks after
    they are enqueued, or with `check=True` before, as CPU calls always are.

    With `async_op=True` a call returns a `Work` at once, whose `wait` gives the result.
    """

    #: For code written for vLLM or SGLang. Neither affects any call.
    available = True
    disabled = False

    _group: StatelessProcessGroup | TorchGroup | None

    def __init__(
        self,
        group: StatelessProcessGroup | TorchGroup,
        device: Device,
        library_path: LibraryPath = None,
        *,
        timeout: Timeout | None = None,
        backend: str | None = None,
        check: bool | None = None,
    ) -> None:
        bootstrap = bootstrap_of(group)
        with bootstrap.refusing():
            seconds = bootstrap.timeout if timeout is None else to_seconds(timeout)
            if check is None:
                check = arguments.switch_from_env("STATELESS_PG_CHECK")
            options = Options(parse_device(device), library_path, seconds, backend, check)
        monitor = bootstrap.monitor
        with bootstrap.frame("PyNcclCommunicator()"):
            if monitor.has_coordinator or options.device.type == "cpu" or monitor.world_size == 1:
                self._begin(options, group, connect.start(options, bootstrap))
                return
            ours = own_group(bootstrap, Deadline(seconds))
        try:
            bootstrap = bootstrap_of(ours)
            with bootstrap.frame("PyNcclCommunicator()"):
                self._begin(options, ours, connect.start(options, bootstrap))
        except BaseException:
            ours.close()
            raise
        self._group, self._owns_group = group, True

    @classmethod
    def from_unique_id_bytes(
        cls: type[_C],
        unique_id_bytes: bytes,
        rank: int,
        world_size: int,
        device: Device,
        library_path: LibraryPath = None,
        *,
        timeout: Timeout = DEFAULT_TIMEOUT,
    ) -> _C:
        """Join by the bytes of a `get_unique_id`, with no group, and so with no lifeline."""
        unique_id = connect.parse_unique_id(unique_id_bytes)
        size = arguments.world_size(world_size)
        monitor = PeerMonitor(
            arguments.rank(rank, size), size, "a communicator made from a unique id"
        )
        options = Options(parse_device(device), library_path, to_seconds(timeout))
        with Call("from_unique_id_bytes", monitor.label):
            backend = connect.start_by_id(options, monitor, unique_id)
        return cls._of(options, backend)

    @classmethod
    def _of(cls: type[_C], options: Options, backend: Backend) -> _C:
        return cls._begin(cls.__new__(cls), options, None, backend)

    def _begin(
        self: _C,
        options: Options,
        group: StatelessProcessGroup | TorchGroup | None,
        backend: Backend,
    ) -> _C:
        self._options = options
        self._group = group
        #: The group that gives it a lifeline, which for a torch group on GPUs is one of its own.
        self._ours = group if isinstance(group, StatelessProcessGroup) else None
        self._backend = backend
        self._plan = Planner(self.rank, self.world_size, options.device, backend.natives)
        self._calls = Dispatcher(backend, self)
        self._fast_path = fast_path.route(backend, self._calls, options.device)
        self._windows: dict[int, tuple[int | None, Tensor]] = {}
        self._owns_group = False
        self._compile_key = compiled.register(self)
        weakref.finalize(self, backend.close, DESTROYED, False).atexit = False
        return self

    @property
    def rank(self) -> int:
        return self._backend.monitor.rank

    @property
    def world_size(self) -> int:
        return self._backend.monitor.world_size

    @property
    def device(self) -> torch.device:
        return self._options.device

    @property
    def group(self) -> StatelessProcessGroup | TorchGroup | None:
        return self._group

    @property
    def backend(self) -> str:
        """'nccl', 'shm' or 'gloo'."""
        return self._backend.name

    @property
    def nccl(self) -> NCCLLibrary:
        return self._backend.library

    @property
    def comm(self) -> int | None:
        """The address of the `ncclComm_t`, while there is one. Calls on it may return 7."""
        return self._backend.comm_pointer

    def all_reduce(
        self,
        tensor: Tensor | None = None,
        out_tensor: Tensor | Op | None = None,
        op: Op = _SUM,
        stream: Stream | None = None,
        *,
        in_tensor: Tensor | None = None,
        async_op: bool = False,
    ) -> Any:
        """Reduce `tensor` in place, or into `out_tensor`, and return the result.

        `in_tensor` is another name for `tensor`, and `op` may take `out_tensor`'s place.
        """
        if in_tensor is not None or not (out_tensor is None or isinstance(out_tensor, Tensor)):
            try:
                tensor, out_tensor, op, stream = _in_order(
                    tensor, out_tensor, op, stream, in_tensor
                )
            except TypeError:
                self._calls.refusals.note(transfer=False)
                raise
        result = tensor if out_tensor is None else out_tensor
        if not async_op and self._fast_path(ALL_REDUCE, tensor, result, op, None, stream):
            return result
        given = tensor, out_tensor, op
        work = self._calls.submit("all_reduce", stream, async_op, self._plan.all_reduce, *given)
        return work or result

    def outplace_all_reduce(
        self,
        in_tensor: Tensor,
        out_tensor: Tensor | None = None,
        op: Op = _SUM,
        stream: Stream | None = None,
        *,
        async_op: bool = False,
    ) -> Any:
        """`all_reduce` that leaves `in_tensor` alone, and makes the output if none is given."""
        if out_tensor is None:
            with self._calls.refusing():
                checked = tensors.check(in_tensor, "in_tensor", self.device)
                out_tensor = tensors.blank_like(checked, checked.dtype)
        return self.all_reduce(in_tensor, out_tensor, op, stream, async_op=async_op)

    def broadcast(
        self, tensor: Tensor, src: int, stream: Stream | None = None, *, async_op: bool = False
    ) -> Work | Any:
        """Overwrite `tensor` with `src`'s."""
        if not async_op and self._fast_path(BROADCAST, tensor, tensor, None, src, stream):
            return None
        return self._calls.submit("broadcast", stream, async_op, self._plan.broadcast, tensor, src)

    def all_gather(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        stream: Stream | None = None,
        *,
        async_op: bool = False,
    ) -> Work | Any:
        """Fill the output with every rank's input, in rank order."""
        if not async_op and self._fast_path(
            ALL_GATHER, input_tensor, output_tensor, None, None, stream
        ):
            return None
        return self._calls.submit(
            "all_gather", stream, async_op, self._plan.all_gather, output_tensor, input_tensor
        )

    def all_gatherv(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        sizes: Sequence[int],
        stream: Stream | None = None,
        *,
        async_op: bool = False,
    ) -> Work | Any:
        """`all_gather` where rank r gives `sizes[r]` rows of the first dimension."""
        given = output_tensor, input_tensor, sizes
        return self._calls.submit("all_gatherv", stream, async_op, self._plan.all_gatherv, *given)

    def reduce_scatter(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        op: Op = _SUM,
        stream: Stream | None = None,
        *,
        async_op: bool = False,
    ) -> Work | Any:
        """Reduce the inputs, and give each rank its equal share of the result."""
        given = output_tensor, input_tensor, op
        if not async_op and self._fast_path(
            REDUCE_SCATTER, input_tensor, output_tensor, op, None, stream
        ):
            return None
        return self._calls.submit(
            "reduce_scatter", stream, async_op, self._plan.reduce_scatter, *given
        )

    def reduce_scatterv(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        sizes: Sequence[int],
        op: Op = _SUM,
        stream: Stream | None = None,
        *,
        async_op: bool = False,
    ) -> Work | Any:
        """`reduce_scatter` where rank r gets `sizes[r]` rows of the first dimension."""
        given = output_tensor, input_tensor, sizes, op
        return self._calls.submit(
            "reduce_scatterv", stream, async_op, self._plan.reduce_scatterv, *given
        )

    def reduce(
        self,
        output_tensor: Tensor | None,
        input_tensor: Tensor,
        root: int,
        op: Op = _SUM,
        stream: Stream | None = None,
        *,
        async_op: bool = False,
    ) -> Work | Any:
        """Reduce the inputs into `root`'s output. The other ranks' output is ignored."""
        given = output_tensor, input_tensor, root, op
        if not async_op and self._fast_path(REDUCE, input_tensor, output_tensor, op, root, stream):
            return None
        return self._calls.submit("reduce", stream, async_op, self._plan.reduce, *given)

    def all_to_all(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        stream: Stream | None = None,
        *,
        output_sizes: Sequence[int] | None = None,
        input_sizes: Sequence[int] | None = None,
        async_op: bool = False,
    ) -> Work | Any:
        """Send share r of the input to rank r, which puts it at this rank's share.

        Shares are equal, or `input_sizes[r]` rows go to rank r and `output_sizes[r]` come from it.
        """
        pair, sizes = (output_tensor, input_tensor), (output_sizes, input_sizes)
        if output_sizes is None and input_sizes is None:
            return self._calls.submit("all_to_all", stream, async_op, self._plan.all_to_all, *pair)
        plan_it = self._plan.all_to_allv
        return self._calls.submit("all_to_all", stream, async_op, plan_it, *pair, *sizes)

    def all_to_all_single(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        stream: Stream | None = None,
        *,
        async_op: bool = False,
    ) -> Work | Any:
        """`all_to_all` with sizes, by vLLM's name. A side with none has equal numbers of rows."""
        given = output_tensor, input_tensor, output_split_sizes, input_split_sizes
        return self._calls.submit("all_to_all", stream, async_op, self._plan.all_to_allv, *given)

    def gather(
        self,
        output_tensor: Tensor | None,
        input_tensor: Tensor,
        sizes: Sequence[int] | None = None,
        root: int = 0,
        stream: Stream | None = None,
        *,
        async_op: bool = False,
    ) -> Work | Any:
        """`all_gather`, or with `sizes` `all_gatherv`, into `root`'s output alone."""
        given = output_tensor, input_tensor, sizes, root
        return self._calls.submit("gather", stream, async_op, self._plan.gather, *given)

    def scatter(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor | None,
        sizes: Sequence[int] | None = None,
        root: int = 0,
        stream: Stream | None = None,
        *,
        async_op: bool = False,
    ) -> Work | Any:
        """Give each rank its share of `root`'s input: equal, or `sizes[r]` rows."""
        given = output_tensor, input_tensor, sizes, root
        return self._calls.submit("scatter", stream, async_op, self._plan.scatter, *given)

    def send(
        self, tensor: Tensor, dst: int, stream: Stream | None = None, *, async_op: bool = False
    ) -> Work | Any:
        """Send to `dst`'s next `recv`, which it may wait for. Group calls that cross."""
        if not async_op and self._fast_path(SEND, tensor, tensor, None, dst, stream):
            return None
        return self._calls.submit("send", stream, async_op, self._plan.send, tensor, dst)

    def recv(
        self, tensor: Tensor, src: int, stream: Stream | None = None, *, async_op: bool = False
    ) -> Work | Any:
        """Overwrite `tensor` with `src`'s next `send`."""
        if not async_op and self._fast_path(RECV, tensor, tensor, None, src, stream):
            return None
        return self._calls.submit("recv", stream, async_op, self._plan.recv, tensor, src)

    def group_start(self) -> None:
        """Hold this thread's calls on this communicator until `group_end`. Groups nest."""
        self._calls.begin()

    def group_end(self) -> None:
        """Run the calls held since the outermost `group_start`; they progress together."""
        self._calls.end()

    @contextlib.contextmanager
    def grouped(self) -> Iterator[None]:
        """`group_start` and `group_end`. If the block raises, none of its calls runs."""
        with self._calls.block(kinds=(False, True)):
            yield

    def batch_isend_irecv(
        self, p2p_ops: Iterable[Any], stream: Stream | None = None, *, async_op: bool = False
    ) -> Work | Any:
        """Run sends and receives together: torch `P2POp`s, or `("send" | "recv", tensor, peer)`."""

        def make_calls() -> None:
            for item in p2p_ops:
                kind, tensor, peer = _unpack_p2p(item)
                (self.send if kind == "send" else self.recv)(tensor, peer, stream)

        return self._calls.as_one("batch_isend_irecv", async_op, make_calls)

    def barrier(self, *, async_op: bool = False) -> Work | Any:
        """Return once every rank has called it. On a GPU too, it is the host that waits."""
        with self._calls.refusing():
            self._calls.refuse_in_group("barrier")
        gpu = self._backend.gpu
        work = self._calls.submit("barrier", None, async_op, self._plan.barrier, gpu is not None)
        if gpu and not async_op:
            with gpu.guard():
                if not gpu.is_capturing():
                    with self._after_all("barrier"):
                        self._backend.synchronize()
        return work

    def split(self: _C, color: int | str | None, key: int = 0) -> _C | None:
        """A communicator for each `color`, ordered by `key`. All call it; None opts out."""
        with self._calls.refusing():
            self._calls.refuse_in_group("split")
            choice = arguments.choice(color, key)
        with self._after_all("split"):
            self._backend.synchronize()
        options = self._options
        if self._ours:
            # It is the communicator's next collective too, so it must show any refusals.
            GroupBootstrap(self._ours, "split").member.refused += self._calls.refusals.take()
            part = self._ours.split(*choice, timeout=options.seconds)
            if part is None:
                return None
            same = {"timeout": options.seconds, "backend": options.backend, "check": options.check}
            child = type(self)(part, options.device, options.library_path, **cast(Any, same))
            child._owns_group = True  # noqa: SLF001
            return child
        everyone, deadline = OverCommunicator(self), Deadline(options.seconds)
        ranks = arguments.same_color(everyone.all_gather_obj(choice, deadline), self.rank)
        if self.backend == "gloo":  # which has no unique id, so the part meets by messages here
            if not ranks:
                return None
            with self._call("split"):
                backend = connect.start(options, OverCommunicator(self, ranks, self._backend.host))
            return self._of(options, backend)
        made = self.nccl.ncclGetUniqueId() if ranks[:1] == [self.rank] else None
        ids = everyone.all_gather_obj(made, deadline)
        if not ranks:
            return None
        place = bytes(ids[ranks[0]]), ranks.index(self.rank), len(ranks)
        return self.from_unique_id_bytes(
            *place, options.device, options.library_path, timeout=options.seconds
        )

    def suspend(self) -> None:
        """Give back NCCL's GPU memory until `resume`. All ranks call it."""
        self._set_suspended("suspend", True)

    def resume(self) -> None:
        """Undo `suspend`. All ranks call it."""
        self._set_suspended("resume", False)

    def register_comm_window(self, tensor: Tensor) -> int:
        """Register a contiguous tensor as symmetric memory. All ranks call it. Returns a handle."""
        with self._calls.refusing():
            self._calls.refuse_in_group("register_comm_window")
            tensors.check(tensor, "tensor", self.device)
            if not (tensors.is_plain(tensor) and tensor.numel()):
                raise ValueError("a window needs a contiguous tensor that is not empty")
            self._backend.check_window(tensor)
        with self._after_all("register_comm_window"):
            window = self._backend.register_window(tensor)
        handle = max(self._windows, default=0) + 1
        self._windows[handle] = window, tensor
        return handle

    def deregister_comm_window(self, window: int) -> None:
        self._calls.refuse_in_group("deregister_comm_window")
        if window not in self._windows:
            raise ValueError(f"{window!r} is not a window that is registered on this communicator")
        with self._after_all("deregister_comm_window"):
            self._backend.deregister_window(self._windows[window][0])
        del self._windows[window]

    @contextlib.contextmanager
    def change_state(self, enable: bool | None = None) -> Iterator[None]:
        """Set `disabled` for a block, as SGLang's callers do."""
        before, self.disabled = self.disabled, enable is not None and not enable
        try:
            yield
        finally:
            self.disabled = before

    def synchronize(self) -> None:
        """Wait for all that is enqueued or asynchronous, and raise if any of it failed."""
        self._calls.refuse_in_group("synchronize")
        with self._after_all("synchronize"):
            self._backend.synchronize()

    def abort(self, reason: str = "no reason given") -> None:
        """Break the communicator and its group: pending and later calls raise `AbortedError`."""
        self._backend.abort(str(reason))

    def destroy(self) -> None:
        """Free it, within a deadline, and raise if enqueued work failed. The group stays open."""
        if not (self._backend.closed or self._backend.failure):
            self._calls.abandon()
        self._backend.close(DESTROYED, block=True)
        self._windows.clear()
        try:
            with self._call("destroy"):
                self._backend.check_outputs()
        finally:
            if self._ours and self._owns_group:
                self._ours.close()

    def __enter__(self: _C) -> _C:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if reason := abort_reason(error):
            self.abort(reason)
        self.destroy()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a communicator cannot be pickled or copied; each process makes its own")

    def __repr__(self) -> str:
        place = f"rank {self.rank} of {self.world_size}"
        return f"<PyNcclCommunicator {place}, {self.backend} on {self.device}>"

    def _call(self, name: str) -> Call:
        return Call(name, self._backend.monitor.label)

    @contextlib.contextmanager
    def _after_all(self, name: str) -> Iterator[None]:
        """The frame of a call that comes after every asynchronous one."""
        with self._call(name):
            if not self._backend.closed:
                self._calls.background.settle()
            yield

    def _set_suspended(self, call: str, suspended: bool) -> None:
        self._calls.refuse_in_group(call)
        if self._calls.suspended != suspended:
            with self._after_all(call):
                (self._backend.suspend if suspended else self._backend.resume)()
            self._calls.suspended = suspended


def _in_order(
    tensor: Tensor | None,
    out_tensor: Tensor | Op | None,
    op: Op,
    stream: Stream | None,
    in_tensor: Tensor | None,
) -> tuple[Tensor | None, Tensor | None, Op, Stream | None]:
    """`all_reduce`'s arguments, from the ways in which vLLM's and SGLang's callers give them."""
    if in_tensor is not None:
        if tensor is not None:
            raise TypeError("give tensor or in_tensor, not both")
        tensor = in_tensor
    if out_tensor is None or isinstance(out_tensor, Tensor):
        return tensor, out_tensor, op, stream
    if not isinstance(out_tensor, str | ReduceOp):
        raise TypeError(f"out_tensor must be a torch.Tensor or an op, not {out_tensor!r}")
    if isinstance(op, torch.Stream) or op is None:
        stream = cast(Stream, op) or stream
    elif op is not _SUM:
        raise TypeError("all_reduce was given two ops")
    return tensor, None, out_tensor, stream


def _unpack_p2p(item: Any) -> tuple[str, Tensor, int]:
    if isinstance(item, tuple) and len(item) == 3:
        op, tensor, peer = item
    elif hasattr(item, "op") and hasattr(item, "tensor"):
        op, tensor, peer = item.op, item.tensor, getattr(item, "group_peer", None)
        peer = item.peer if peer is None else peer
    else:
        raise TypeError(f"each op must be a P2POp or a tuple (kind, tensor, peer), not {item!r}")
    kind = str(getattr(op, "__name__", op)).removeprefix("i")
    if kind not in ("send", "recv"):
        raise ValueError(f"an op must be a send or a recv, not {op!r}")
    return kind, tensor, peer
