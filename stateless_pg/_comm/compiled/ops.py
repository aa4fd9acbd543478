"""The custom ops `torch.ops.stateless_pg.*`, each of which makes a plain call when it runs."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from stateless_pg._core import tensors

#: The class's own methods. A subclass's were traced already, and must not run twice.
methods: dict[str, Callable[..., Any]] = {}

_library = torch.library.Library("stateless_pg", "FRAGMENT")
_communicators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _cell(value: int) -> Tensor:
    with torch.inference_mode(False):  # or no graph could save it for its backward pass
        return torch.tensor([value], device="cpu")


#: Every op claims to write this, so no compiler may drop one or swap two. All communicators share
#: it, as ranks that used two of them in different orders would wait for each other. torch's
#: effect tokens are meant for this, but Inductor loses calls that have them.
_ORDER = _cell(0)


def register(comm: object) -> Tensor:
    """The key by which an op finds `comm`.

    A tensor is an input of the graph, where a number would be a constant. So one graph serves any
    communicator, and may be cached for other ranks and processes. The key is random, so that one
    which was saved with a graph finds no other communicator.
    """
    key = secrets.randbits(63)
    _communicators[key] = comm
    # With a plain tensor, torch 2.8 fails its own guards if a backward pass is the first to use it.
    with torch.inference_mode(False):
        return torch.nn.Parameter(_cell(key), requires_grad=False)


def record(op: Any, comm: Any, output: Tensor, source: Tensor, *args: object) -> None:
    """The op fills a new tensor, and Inductor drops the copy unless `output` outlives the graph.

    Were it to write an input of the graph, Inductor could save that for the backward pass as if it
    were the graph's own memory, and there overwrite it.

    On the CPU the op is also shown `output`, which an asynchronous call may still be using. On a
    GPU the copy is behind all such calls anyway.
    """
    with torch.no_grad():
        result = tensors.blank_like(output, output.dtype)
        target = output if output.device.type == "cpu" else None
        op(result, source, *args, target, comm._compile_key, _ORDER)  # noqa: SLF001
        torch.ops.stateless_pg.write_.default(output, result, _ORDER)


def _define(name: str, parameters: str, call: Callable[..., object] | None = None) -> Any:
    """An op that does `call(comm, output, input, *parameters)`, by default the method `name`."""

    def run(*given: Any) -> None:
        *args, target, key, _ = given
        comm = _communicators.get(key.item())
        if comm is None:
            raise ValueError(f"a compiled graph called {name} on a communicator that is gone")
        # A held call would write later, to memory that the graph has put to another use.
        comm._calls.refuse_in_group(f"a compiled {name}")  # noqa: SLF001
        if target is not None:
            comm._calls.await_writable(name, target)  # noqa: SLF001
        (call or methods[name])(comm, *args)

    last = "Tensor? target, Tensor key, Tensor(b!) order"
    schema = f"(Tensor(a!) output, Tensor input, {parameters}{last}) -> ()"
    # The replay of a CUDA graph would skip `run`, and so use the recording's communicator.
    _library.define(name + schema, tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, lambda *given: None, "Meta")
    return getattr(torch.ops.stateless_pg, name).default


def _all_reduce(comm: Any, output: Tensor, source: Tensor, op: str) -> None:
    methods["all_reduce"](comm, source, output, op)


def _broadcast(comm: Any, output: Tensor, source: Tensor, src: int) -> None:
    """The source writes its output too, so that the compiler treats all ranks' calls alike."""
    if src == comm.rank:
        tensors.copy(output, source)
    methods["broadcast"](comm, output, src)


def _all_to_all(comm: Any, output: Tensor, source: Tensor, taken: Any, given: Any) -> None:
    methods["all_to_all"](comm, output, source, output_sizes=taken, input_sizes=given)


def _write_unseen(target: Tensor, source: Tensor, order: Tensor) -> None:
    """Autograd does not see a plain call write, and so must see neither this nor the op's.

    A backward pass would otherwise refuse what it had saved, once any later graph had run.
    """
    with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():  # noqa: SLF001
        target.copy_(source)
    for written in (target, order):
        if isinstance(written, FunctionalTensor):
            written.mark_mutation_hidden_from_autograd()


_SIZES = "SymInt[]? output_sizes, SymInt[]? input_sizes, "

all_reduce = _define("all_reduce", "str op, ", _all_reduce)
broadcast = _define("broadcast", "SymInt src, ", _broadcast)
all_gather = _define("all_gather", "")
reduce_scatter = _define("reduce_scatter", "str op, ")
all_to_all = _define("all_to_all", _SIZES, _all_to_all)
all_to_all_single = _define("all_to_all_single", _SIZES)

_library.define("write_(Tensor(a!) target, Tensor source, Tensor order) -> ()")
_library.impl("write_", _write_unseen, "CompositeImplicitAutograd")
