"""The examples of asynchronous object calls run as printed."""

import asyncio

from stateless_pg.testing import run_ranks
from tests.docs.pages import block, run


def test_calls_in_the_background(code=block("objects.md", "steps = ")):
    def member(group):
        return sorted(work.wait() for work in run(code, group=group).get("reports", ()))

    assert run_ranks(member, 3) == [[(0, 0), (1, 1), (2, 2)], [], []]


def test_giving_up_a_wait(code=block("objects.md", "next_report")):
    def member(group):
        if group.rank:
            return group.send_obj(group.recv_obj(0), 0)
        names = run(code, asyncio=asyncio, print=lambda text: group.send_obj(text, 1))
        return asyncio.run(names["next_report"](group))

    assert run_ranks(member, 2) == [(1, "still waiting"), None]
