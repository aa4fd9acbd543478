"""Keeps torch's "this feature is in beta" warnings from a receiver, who chose no such feature.

torch gives each of them once in a process. `catch_warnings` swaps global state and so is not
safe around every message; it is used once per feature, on a tiny tensor, to spend the warning.
"""

import os
import threading
import warnings
from collections.abc import Callable

_spent: set[Callable[[], object]] = set()
_lock = threading.Lock()


def spend(provoke: Callable[[], object]) -> None:
    if provoke not in _spent:
        with _lock, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            provoke()
            _spent.add(provoke)


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
