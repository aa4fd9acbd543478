"""The names that this process has pushed, by which the rest of an iterator is told from the whole.

It belongs to the process because a retry comes on a new communicator or client.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from stateless_pg._weights.summary import some

#: Each name's shape, in the order drawn. Shapes tell apart two models that share names.
Shapes = dict[str, tuple[int, ...]]

_MOST_REMEMBERED = 32


@dataclass(eq=False)
class _Whole:
    """A source that was drawn to its end."""

    place: Hashable
    shapes: Shapes
    #: Whether even a source that is seen to be fresh needs `partial=True` to give only part of it.
    binding: bool


@dataclass(eq=False)
class _Cut:
    """What a failed push drew from a source that had more. It stands until all that comes again."""

    place: Hashable
    shapes: Shapes
    iterator: Callable[[], object]


# Other threads may push meanwhile, so these are read through copies.
_wholes: collections.deque[_Whole] = collections.deque(maxlen=_MOST_REMEMBERED)
_cuts: collections.deque[_Cut] = collections.deque(maxlen=_MOST_REMEMBERED)


class History:
    """Of the pushes to one `place`, as it stood when this one began."""

    def __init__(self, place: Hashable) -> None:
        self._place = place
        self._wholes = [each for each in _wholes.copy() if each.place == place]
        self._cuts = [each for each in _cuts.copy() if each.place == place]

    @property
    def awaits_a_retry(self) -> bool:
        return bool(self._cuts)

    def resumes(self, iterator: object, first: str) -> bool:
        """Whether a source that begins with `first` goes on where a failed push stopped."""
        if any(cut.iterator() is iterator and first not in cut.shapes for cut in _cuts.copy()):
            return True
        return any(
            list(itertools.islice(whole.shapes, len(cut.shapes) + 1)) == [*cut.shapes, first]
            for cut, whole in itertools.product(self._cuts, self._wholes)
        )

    def lack(self, shapes: Shapes, fresh: bool) -> str | None:
        """What a lazy source that has ended should have given too."""
        if any(whole.shapes == shapes for whole in self._wholes):
            return None
        for cut in [] if fresh else self._cuts:
            if (names := _missing(cut.shapes, shapes)) and not self._is_another(cut, shapes):
                return f"{names}, which a failed push drew"
        for whole in reversed(self._wholes):
            if (whole.binding or not fresh) and shapes.items() < whole.shapes.items():
                return f"{_missing(whole.shapes, shapes)}, which an earlier push had"
        return None

    def note_whole(self, shapes: Shapes, binding: bool) -> None:
        with contextlib.suppress(ValueError):  # another thread has removed it
            for cut in self._cuts:
                if cut.shapes.keys() <= shapes.keys():
                    _cuts.remove(cut)
        with contextlib.suppress(ValueError):
            for whole in self._wholes:
                if whole.shapes == shapes:
                    binding = binding or whole.binding
                    _wholes.remove(whole)
        _wholes.append(_Whole(self._place, shapes, binding))

    def note_cut(self, shapes: Shapes, iterator: object) -> None:
        try:
            _cuts.append(_Cut(self._place, shapes, weakref.ref(iterator)))
        except TypeError:  # holding it would hold its tensors
            _cuts.append(_Cut(self._place, shapes, lambda: None))

    def _is_another(self, cut: _Cut, shapes: Shapes) -> bool:
        """Whether the failed push's model is known, and this is neither its rest nor part of it."""
        drawn, names = cut.shapes.keys(), shapes.keys()
        models = [whole.shapes.keys() for whole in self._wholes if drawn < whole.shapes.keys()]
        return bool(models) and not any(
            model - drawn <= names or names <= model for model in models
        )


def _missing(earlier: Shapes, shapes: Shapes) -> str:
    return some([repr(name) for name in earlier if name not in shapes])
