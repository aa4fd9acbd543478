"""One push's use of its source, which sees to it that a part never passes for the whole."""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Hashable
from typing import NoReturn

from torch import Tensor
from torch.nn import Module

from stateless_pg._group import process
from stateless_pg._weights import gathers, iterators, source, wrappers
from stateless_pg._weights.history import History, Shapes
from stateless_pg._weights.iterators import Wear

_EMPTY = "there are no weights to push; was the iterator used before?"
_AFRESH = "make a new one, and also whatever it draws on"
_USED = "this generator has been used: a push or other code has used part of this iterator, or all"
_ON_PURPOSE = "To send only some weights on purpose, pass partial=True, or a mapping"


class Draw:
    """A listed source is checked whole when this is made. A lazy one is drawn by iterating."""

    def __init__(self, given: source.Source, place: Hashable, partial: bool) -> None:
        """`place` is where the push goes. Only pushes to the same one are compared."""
        if not isinstance(partial, bool):
            raise TypeError(f"partial must be True or False, not {partial!r}")
        #: Names that the source has and that cannot travel.
        self.skipped: list[str] = []
        self.listed: dict[str, Tensor] | None = None
        #: The listed names as a module's `state_dict()` has them, if its wrappers change any.
        self.wrapped: list[str] = []
        #: Whether this has raised because the source is not whole.
        self.refused = False
        self._history = History((process.identity(), place))
        self._partial = partial
        self._shapes: Shapes = {}
        self._ahead: list[tuple[str, Tensor]] = []
        self._deferred: Exception | None = None
        self._ended = self._gathers = False
        if source.is_lazy(given):
            self._items = source.items_of(given)
            self._pairs = source.checked(self._items, self.skipped)
            self._inspect()
        else:
            self._list(given)

    def __iter__(self) -> Draw:
        return self

    def __next__(self) -> tuple[str, Tensor]:
        if self._ahead:
            return self._ahead.pop()
        if self._deferred:
            raise self._deferred
        before = self._meter.read()
        try:
            pair = next(self._pairs, None)
        finally:
            self._gathers = self._gathers or self._meter.read() != before
        if pair is None:
            self._end()
            raise StopIteration
        name, tensor = pair
        self._shapes[name] = tensor.shape
        if len(self._shapes) == 1 and self._history.resumes(self._items, name):
            self._refuse(f"a push that failed has used part of this iterator; {_AFRESH}")
        return pair

    def look_ahead(self) -> None:
        """Refuse now what the first item shows to be no whole. Any other error waits its turn."""
        try:
            self._ahead.append(next(self))
        except Exception as error:
            if self.refused:
                raise
            self._deferred = error

    def succeeded(self) -> None:
        self._history.note_whole(self._shapes, binding=self.listed is None and not self._partial)

    def failed(self, error: BaseException) -> None:
        """Call it once the receivers have been told, as it may take as long as the source does."""
        self._ahead, self._deferred = [], None
        if self._ended and not self.refused:
            self._history.note_whole(self._shapes, binding=False)
        elif self._shapes and not self._ended:
            self._history.note_cut(self._shapes, self._items)
        if self._gathers:
            try:
                if isinstance(error, Exception):  # the other ranks wait in the remaining gathers
                    with contextlib.suppress(Exception):
                        collections.deque(self._items, maxlen=0)
            finally:
                self._meter.note_failure()

    def spend(self) -> None:
        """Close a generator that was begun, or a list of its rest would pass for meant.

        Not where torch has groups: the caller may still have to make the gathers that are left.
        """
        begun = self.listed is None and self._shapes
        if begun and inspect.isgenerator(self._items) and not self._meter.counters:
            self._items.close()

    def _list(self, given: source.Source) -> None:
        keys: dict[str, str] = {}
        if isinstance(given, Module):
            state = given.state_dict()
            names = wrappers.unwrapped(given, state)
            keys = dict(zip(names, state, strict=True)) if names != list(state) else {}
            given = zip(names, state.values(), strict=True)
        self.listed = dict(source.checked(source.items_of(given), self.skipped))
        if not self.listed:
            raise ValueError(_EMPTY)
        self.wrapped = [keys[name] for name in self.listed] if keys else []
        self._shapes = {name: tensor.shape for name, tensor in self.listed.items()}
        self._ended = True

    def _inspect(self) -> None:
        self._meter = gathers.Meter()
        self._meter.refuse_a_lone_retry()
        self._wear = iterators.wear(self._items)
        self._meant = self._partial or iterators.lists_a_module(self._items)
        if self._wear is Wear.USED and (not self._partial or self._history.awaits_a_retry):
            raise ValueError(f"{_USED}; {_AFRESH}" + ("" if self._partial else f". {_ON_PURPOSE}"))

    def _end(self) -> None:
        self._ended = True
        if not self._shapes:
            self._refuse(_EMPTY)
        fresh = self._wear is Wear.FRESH
        if not self._meant and (lack := self._history.lack(self._shapes, fresh)):
            self._refuse(f"the weights lack {lack}. Make the source afresh. {_ON_PURPOSE}")

    def _refuse(self, why: str) -> NoReturn:
        self.refused = True
        raise ValueError(why)
