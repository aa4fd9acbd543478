"""The docs' pages and their fenced blocks."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: str
    language: str
    code: str

    def __repr__(self):
        return f"{self.page}: {self.code.splitlines()[0][:60]}"


BLOCKS = [
    Block(name, language, textwrap.dedent(code))
    for name, path in PAGES.items()
    for _, language, code in _FENCE.findall(path.read_text())
]

#: The blocks that some test has asked for.
claimed = set()


def block(page, fragment):
    """The one block of `page` that holds `fragment`. Call it on import, so that it is counted."""
    found = [each for each in BLOCKS if each.page == page and fragment in each.code]
    assert len(found) == 1, f"{len(found)} blocks of {page} hold {fragment!r}"
    claimed.add(found[0])
    return found[0].code


def prose(page):
    return _FENCE.sub("", PAGES[page].read_text())


def run(code, **names):
    """Run an example, given the names that the text around it introduces. Returns its variables."""
    import torch

    import stateless_pg

    public = {name: getattr(stateless_pg, name) for name in stateless_pg.__all__}
    scope = {"__name__": "example", "torch": torch, "stateless_pg": stateless_pg} | public | names
    exec(compile(code, "<example>", "exec", dont_inherit=True), scope)
    return scope
