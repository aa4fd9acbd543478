"""One push's use of its source, which sees to it that a part never passes for the whole."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NoReturn

from torch.nn import Module

from stateless_pg._comm import PyNcclCommunicator
from stateless_pg._os import lifetime
from stateless_pg._weights import extra_state, gathers, iterators, matching, source, wrappers
from stateless_pg._weights.history import History, Shapes
from stateless_pg._weights.iterators import Wear
from stateless_pg._weights.shards import Sharded, Value

#: Passes the pairs on, and raises at one that the receivers could not use.
Vet = Callable[[Iterator[tuple[str, Value]]], Iterator[tuple[str, Value]]]

_EMPTY = "there are no weights to push; was the iterator used before?"
_AFRESH = "make a new one, and also whatever it draws on"
_USED = "this generator has been used: a push or other code has used part of this iterator, or all"
_TAIL = "these weights look like what a failed push left of its iterator"
_ON_PURPOSE = "To send only some weights on purpose, pass partial=True"


class SourcePass:
    """A listed source is checked whole when this is made. A lazy one is drawn by iterating."""

    def __init__(
        self,
        given: source.Source,
        comm: PyNcclCommunicator | None,
        place: Hashable,
        partial: bool,
        whole: bool = True,
        vet: Vet = iter,
    ) -> None:
        """`place` is where the push goes. Only pushes to the same one are compared.

        If `whole`, every value is a plain tensor, and a shard is refused.
        """
        if not isinstance(partial, bool):
            raise TypeError(f"partial must be True or False, not {partial!r}")
        self.listed: dict[str, Any] | None = None
        self._whole, self._vet = whole, vet
        #: The listed names as a module's `state_dict()` has them, if its wrappers change any.
        self.wrapped: list[str] = []
        #: Whether this has raised because the source is not whole.
        self.refused = False
        #: With this many names, a strict receiver will see to it that the push is whole.
        self.enough = math.inf
        self._history = History((lifetime.identity(), place))
        self._partial = partial
        self._shapes: Shapes = {}
        self._ahead: list[tuple[str, Any]] = []
        self._deferred: Exception | None = None
        self._begun = self._ended = False
        if comm:
            gathers.note_receivers(comm)
        if source.is_lazy(given):
            self._items = source.items_of(given)
            self._pairs = self._checked(self._items)
            self._meter = gathers.Meter(comm)
            self._inspect()
        else:
            self._list(given)

    def __iter__(self) -> SourcePass:
        return self

    def __next__(self) -> tuple[str, Any]:
        if self._ahead:
            return self._ahead.pop()
        if self._deferred:
            raise self._deferred
        self._begun = True
        with self._meter:
            pair = next(self._pairs, None)
        if pair is None:
            self._end()
            raise StopIteration
        name, tensor = pair
        self._shapes[name] = _shape(tensor)
        doubtful = len(self._shapes) == 1 and self._wear is not Wear.FRESH
        if doubtful and self._history.resumes(self._items, name):
            self._refuse(f"a push that failed has used part of this iterator; {_AFRESH}")
        return pair

    def look_ahead(self, defer: bool = True) -> None:
        """Refuse now what the first item shows to be no whole. Other errors wait, if `defer`."""
        try:
            self._ahead.append(next(self))
        except Exception as error:
            if self.refused or not defer:
                raise
            self._deferred = error

    def known(self) -> Collection[Value]:
        """Its values, or of a lazy source, any that has been looked at ahead."""
        return [value for _, value in self._ahead] if self.listed is None else self.listed.values()

    def succeeded(self) -> None:
        self._history.note_whole(self._shapes)

    def failed(self, error: BaseException) -> None:
        """Call it once the receivers have been told, as it may take as long as the source does."""
        self._ahead, self._deferred = [], None
        if not self._begun:
            return
        try:
            # The other ranks wait in the remaining gathers.
            if self._meter.gathered and isinstance(error, Exception):
                with contextlib.suppress(Exception):
                    collections.deque(self._items, maxlen=0)
        finally:
            if self._meter.gathered:
                self._meter.note_failure()
            if not self.refused:
                shapes = {} if matching.faults_the_names(error) else self._shapes
                self._history.note_cut(shapes, self._ended, self._items, self._origin)

    def _list(self, given: source.Source) -> None:
        keys: dict[str, str] = {}
        whole = isinstance(given, Module) or hasattr(given, "_metadata")  # as a state dict has
        if isinstance(given, Module):
            state = given.state_dict()
            names = wrappers.unwrapped(given, state)
            keys = dict(zip(names, state, strict=True)) if names != list(state) else {}
            given = zip(names, state.values(), strict=True)
        self.listed = dict(self._checked(source.items_of(given)))
        if not self.listed:
            raise ValueError(_EMPTY)
        self.wrapped = [keys[name] for name in self.listed] if keys else []
        self._shapes = {name: _shape(tensor) for name, tensor in self.listed.items()}
        if not (whole or self._partial) and self._history.is_a_tail(self._shapes):
            raise ValueError(f"{_TAIL}; {_AFRESH}. {_ON_PURPOSE}")

    def _checked(self, items: Iterator[object]) -> Iterator[tuple[str, Value]]:
        pairs = source.checked(items)
        return self._vet(map(_unsharded, pairs) if self._whole else pairs)

    def _inspect(self) -> None:
        gathers.refuse_a_lone_retry()
        self._wear, self._origin = iterators.wear(self._items), iterators.origin(self._items)
        if self._wear is Wear.USED and (not self._partial or self._history.awaits_a_retry):
            raise ValueError(f"{_USED}; {_AFRESH}" + ("" if self._partial else f". {_ON_PURPOSE}"))

    def _end(self) -> None:
        self._ended = True
        if not self._shapes:
            self._refuse(_EMPTY)
        if self._partial or self._wear is Wear.FRESH or len(self._shapes) >= self.enough:
            return
        if lack := self._history.lack(self._shapes, self._wear is Wear.PEEKED):
            self._refuse(f"the weights lack {lack}. Make the source afresh. {_ON_PURPOSE}")

    def _refuse(self, why: str) -> NoReturn:
        self.refused = True
        raise ValueError(why)


def _unsharded(pair: tuple[str, Value]) -> tuple[str, Value]:
    if isinstance(pair[1], Sharded):
        raise TypeError(
            f"{pair[0]!r} is a DTensor or a Slice, not a plain tensor; call torch's "
            "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, "
            "cpu_offload=True)) on every trainer rank, and send rank 0's result. Only vLLM with "
            "this package's plug-in takes shards"
        )
    return pair


def _shape(tensor: Value) -> tuple[int, ...]:
    return () if type(tensor) is extra_state.Encoded else tensor.shape
