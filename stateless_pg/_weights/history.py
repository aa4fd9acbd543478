"""The names that this process has pushed, by which the rest of an iterator is told from the whole.

It belongs to the process because a retry comes on a new communicator or client.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from stateless_pg._weights import iterators, wrappers
from stateless_pg._weights.summary import some

#: Each name's shape, in the order drawn. Shapes tell apart two models that share names.
Shapes = dict[str, tuple[int, ...]]

_MOST_REMEMBERED = 32


@dataclass(eq=False)
class _Cut:
    """What a failed push drew from a lazy source. It stands until a push has made up for it."""

    place: Hashable
    shapes: Shapes
    #: Whether the source had no more.
    ended: bool
    iterator: Callable[[], object]
    #: Whether the rest has been taken since, if that can be seen.
    emptied: Callable[[], bool | None]
    #: The rest, once it has been offered and refused. What has more than this is not it.
    tail: Shapes | None = None

    def is_begun_again(self, shapes: Shapes) -> bool:
        """Whether these have its first name, or start as it did under another prefix."""
        pairs = zip(self.shapes.items(), shapes.items(), strict=False)
        renamed = all(wrappers.differ_by_a_prefix(a, b) and m == n for (a, m), (b, n) in pairs)
        return bool(self.shapes) and (renamed or next(iter(self.shapes)) in shapes)


# Other threads may push meanwhile, so these are read through copies.
_wholes: collections.deque[tuple[Hashable, Shapes]] = collections.deque(maxlen=_MOST_REMEMBERED)
_cuts: collections.deque[_Cut] = collections.deque(maxlen=_MOST_REMEMBERED)


class History:
    """Of the pushes to one `place`, as it stood when this one began."""

    def __init__(self, place: Hashable) -> None:
        self._place = place
        self._wholes = [shapes for where, shapes in _wholes.copy() if where == place]
        self._cuts = [each for each in _cuts.copy() if each.place == place]

    @property
    def awaits_a_retry(self) -> bool:
        return any(not cut.ended for cut in self._cuts)

    def resumes(self, iterator: object, first: str) -> bool:
        """Whether a source that begins with `first` goes on where a failed push stopped."""
        if any(cut.iterator() is iterator and first not in cut.shapes for cut in _cuts.copy()):
            return True
        return any(
            list(itertools.islice(whole, len(cut.shapes) + 1)) == [*cut.shapes, first]
            for cut, whole in itertools.product(self._cuts, self._wholes)
            if cut.shapes
        )

    def lack(self, shapes: Shapes, peeked: bool) -> str | None:
        """What a lazy source that has ended should have given too.

        One that begins again may leave out a name that was a mistake, unless part of it is used.
        """
        if shapes in self._wholes:
            return None
        for cut in self._cuts:
            suspect = (peeked or not cut.is_begun_again(shapes)) and self._may_leave(cut, shapes)
            if suspect and (names := _missing(cut.shapes, shapes)):
                return f"{names}, which a failed push drew"
        for whole in reversed(self._wholes):
            if shapes.items() < whole.items():
                return f"{_missing(whole, shapes)}, which an earlier push had"
        return None

    def is_a_tail(self, shapes: Shapes) -> bool:
        """Whether a listed source may have been made of what a failed push left."""
        for cut in [] if shapes in self._wholes else self._cuts:
            if cut.shapes.keys().isdisjoint(shapes) and not cut.is_begun_again(shapes):
                if emptied := cut.emptied():
                    cut.tail = cut.tail or shapes
                if cut.tail and shapes.keys() <= cut.tail.keys():
                    return True
                if emptied is None and self._may_leave(cut, shapes):
                    return True
        return False

    def note_whole(self, shapes: Shapes) -> None:
        with contextlib.suppress(ValueError):  # another thread has removed it
            for cut in self._cuts:
                if not cut.shapes or (
                    cut.is_begun_again(shapes) and len(shapes) >= len(cut.shapes)
                ):
                    _cuts.remove(cut)
        with contextlib.suppress(ValueError):
            _wholes.remove((self._place, shapes))
        _wholes.append((self._place, shapes))

    def note_cut(self, shapes: Shapes, ended: bool, iterator: object, origin: object) -> None:
        # With no names to go by, the outer iterator is better than nothing.
        emptied = iterators.watch(origin if shapes or inspect.isgenerator(origin) else iterator)
        _cuts.append(_Cut(self._place, shapes, ended, iterators.weakly(iterator), emptied))

    def _may_leave(self, cut: _Cut, shapes: Shapes) -> bool:
        """Whether these can be of the failed push's model, for all that is known of it."""
        drawn, names = cut.shapes.keys(), shapes.keys()
        if cut.ended:
            return names < drawn
        models = [whole.keys() for whole in self._wholes if drawn < whole.keys()]
        if any(names < model for model in models):
            return True
        return bool(drawn) and (not models or any(model - drawn <= names for model in models))


def _missing(earlier: Shapes, shapes: Shapes) -> str:
    return some([repr(name) for name in earlier if name not in shapes])
