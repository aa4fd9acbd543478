"""The pytest plugin: `@pytest.mark.ranks(n)` runs a test on n ranks, each given its `group`."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

import pytest

from stateless_pg import StatelessProcessGroup
from stateless_pg.testing._launcher import RankError, run_ranks
from stateless_pg.testing._rank import Withdrawal


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*world_sizes, timeout=60, start_method=None, env=None, may_die=()): run the test "
        "on that many processes, once for each size; its `group` argument is their "
        "StatelessProcessGroup",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """`group` is a parameter, not a fixture, so that it clashes with none of the user's."""
    if marker := metafunc.definition.get_closest_marker("ranks"):
        fixtures = [each[-1] for each in metafunc._arg2fixturedefs.values()]
        takes_group = "group" in inspect.signature(metafunc.function).parameters
        if not marker.args or not takes_group or any("group" in f.argnames for f in fixtures):
            pytest.fail(
                f"{metafunc.function.__name__}: write @pytest.mark.ranks(n) on a test that takes "
                "an argument named `group`. Its fixtures cannot take it: they run in the parent",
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
        if isinstance(error.__cause__, Withdrawal):
            outcome, reason = error.__cause__.args
            getattr(pytest, outcome)(reason)
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    return True


def _run_test(
    group: StatelessProcessGroup, test: Callable[..., object], given: dict[str, Any]
) -> None:
    try:
        if inspect.iscoroutine(result := test(group=group, **given)):
            asyncio.run(result)
    except pytest.skip.Exception as skip:  # pytest's own exceptions do not pickle
        raise Withdrawal("skip", str(skip)) from None
    except pytest.xfail.Exception as xfail:
        raise Withdrawal("xfail", str(xfail)) from None
