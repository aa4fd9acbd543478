"""The pytest plugin: `@pytest.mark.ranks(n)` runs a test on n ranks, each given its `group`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import pytest

from stateless_pg import StatelessProcessGroup
from stateless_pg.testing._launcher import RankError, run_ranks


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*world_sizes, timeout=60, start_method=None, env=None): run the test on that many "
        "processes, once for each size; its `group` argument is their StatelessProcessGroup",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """`group` is a parameter, not a fixture, so that it clashes with none of the user's."""
    if marker := metafunc.definition.get_closest_marker("ranks"):
        if not marker.args or "group" not in metafunc.fixturenames:
            pytest.fail(
                f"{metafunc.function.__name__}: write @pytest.mark.ranks(n) on a test that takes "
                "an argument named `group`",
                pytrace=False,
            )
        metafunc.parametrize("group", marker.args, ids=[f"ranks{size}" for size in marker.args])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    wanted = inspect.signature(pyfuncitem.obj).parameters
    given: dict[str, Any] = {k: v for k, v in pyfuncitem.funcargs.items() if k in wanted}
    size = given.pop("group")
    try:
        run_ranks(_run_test, size, pyfuncitem.obj, given, **marker.kwargs)
    except RankError as error:
        if isinstance(error.__cause__, _Skipped):
            pytest.skip(str(error.__cause__))
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return True


class _Skipped(Exception):
    """pytest's own does not pickle."""


def _run_test(
    group: StatelessProcessGroup, test: Callable[..., object], given: dict[str, Any]
) -> None:
    try:
        test(group=group, **given)
    except pytest.skip.Exception as skip:
        raise _Skipped(str(skip)) from None
