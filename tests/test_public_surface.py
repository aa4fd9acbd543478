"""What a release offered stays. To add to it: python -m tests.surface > tests/surface.txt"""

import os
from pathlib import Path

from stateless_pg import AbortedError, NCCLLibrary, StatelessError, host_library_path
from stateless_pg.testing import RankError
from tests import surface
from tests.docs.pages import PAGES

PINNED = Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_no_public_name_signature_or_flag_has_changed_or_gone():
    present = set(surface.lines())
    assert [line for line in PINNED if line not in present] == []


def test_nothing_has_become_public_unnoticed():
    assert [line for line in surface.lines() if line not in PINNED] == []


def test_the_attributes_that_only_instances_have():
    assert vars(AbortedError("text", [2], "why")) == {"ranks": [2], "rank": 2, "reason": "why"}
    assert StatelessError("text", [1]).ranks == [1] and RankError("text", 3).rank == 3
    assert os.path.samefile(NCCLLibrary(host_library_path()).path, host_library_path())


def test_the_docs_mention_every_public_name():
    docs = "".join(path.read_text() for path in PAGES.values())
    python = [line.partition("(")[0].split()[0] for line in PINNED if "stateless-pg" not in line]
    names = {name.lstrip("$").rpartition(".")[2] for name in python}
    assert sorted(name for name in names if name[0] != "_" and name not in docs) == []
