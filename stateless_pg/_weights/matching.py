"""Which of a target's names each name that is sent means."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set

from stateless_pg._weights import wrappers
from stateless_pg._weights.inventory import Inventory
from stateless_pg._weights.manifest import Manifest
from stateless_pg._weights.summary import some
from stateless_pg.errors import MismatchError

UNKNOWN_NAMES = "the target has no"
AMBIGUOUS = (
    "the names fit the target both with and without its wrappers' prefixes; "
    f"on each side, {wrappers.ADVICE}"
)
OVERWRITTEN = "{!r} shares memory with another tensor, but their values as sent differ"


class Matcher:
    """A wrapped module's names have two spellings, and a mapping made from it has the longer.

    One spelling holds for a whole transfer. Taken name by name, `module.w` could be a wrapper's `w`
    or that of a child named `module`.
    """

    def __init__(self, inventory: Inventory) -> None:
        plain = {name: name for name in inventory.names()}
        wrapped = {key: name for key, name in inventory.wrapped.items() if name in plain}
        self._spellings = [plain, wrapped] if wrapped else [plain]
        self._transient = inventory.transient

    def match(self, manifest: Manifest, strict: bool) -> list[str | None] | None:
        """By the spellings that fit the most names. None if those disagree."""
        if (names := self._read(manifest)) is None or strict:
            return names
        shapes = self._transient  # a cache of another size is the target's own
        return [
            None if name in shapes and shapes[name] != meta.shape else name
            for name, meta in zip(names, manifest.metas, strict=True)
        ]

    def _read(self, manifest: Manifest) -> list[str | None] | None:
        readings = [
            (spelling, [spelling.get(name) for name in sent])
            for spelling in self._spellings
            for sent in (manifest.names, manifest.wrapped)
            if sent
        ]
        if not readings:
            return []
        fewest = min(names.count(None) for _, names in readings)
        best = [reading for reading in readings if reading[1].count(None) == fewest]
        self._spellings = [s for s in self._spellings if any(s is each for each, _ in best)]
        return best[0][1] if all(names == best[0][1] for _, names in best) else None


def unsent(inventory: Inventory, sent: Set[str], slots: Mapping[str, str]) -> list[str]:
    """The names that a whole push has, and this lacks. `slots` has the first of each tied name."""
    missing = [name for name in inventory.required if name not in sent]
    covered = {slots.get(name, name) for name in sent} if missing else set()
    return [name for name in missing if slots.get(name, name) not in covered]


def shortfall(missing: list[str], dropped: list[str], any_fits: bool, strict: bool) -> list[str]:
    """What is wrong once every name has been seen."""
    problems = []
    if missing and strict:
        problems.append(f"nothing is sent for {some([repr(name) for name in missing])}")
    elif not (any_fits or strict):
        names = some([repr(name) for name in dropped])
        problems.append(f"nothing would be written, as {UNKNOWN_NAMES} place for {names}")
    if hint := near_miss(dropped, missing):
        problems.append(hint)
    return problems


def faults_the_names(error: BaseException) -> bool:
    """Whether it refuses the names themselves, which the sender will then want to change."""
    text = str(error) if isinstance(error, MismatchError | ValueError) else ""
    return UNKNOWN_NAMES in text or wrappers.ADVICE in text


def near_miss(dropped: Iterable[str], unfilled: Iterable[str]) -> str | None:
    """Says so if a name that the target lacks is one that it has, but for a wrapper's prefix."""
    sent = {wrappers.bare(name): name for name in reversed(list(dropped))}
    for name in unfilled if sent else ():
        if other := sent.get(wrappers.bare(name)):
            return (
                f"{other!r} is sent and {name!r} is wanted, which differ only by a wrapper's "
                f"prefix; on each side, {wrappers.ADVICE}"
            )
    return None
