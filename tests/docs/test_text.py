"""The docs' links lead somewhere, and the messages that they quote are the product's."""

import ast
import re

import pytest

from stateless_pg import errors
from tests.docs.pages import PAGES, ROOT, prose


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path.name), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in prose("README.md")] == ["README.md"]


def test_troubleshooting_has_every_error_and_quotes_real_messages():
    text = prose("troubleshooting.md")
    assert [name for name in errors.__all__ if name not in text] == []
    literals = "\n".join(
        node.value
        for path in ROOT.glob("stateless_pg/**/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    first_cells = re.findall(r'^\| (".*?) \|', text, re.MULTILINE)
    quotes = [quote for cell in first_cells for quote in re.findall(r'"(.*?)"', cell)]
    assert len(quotes) > 40
    assert [quote for quote in quotes if quote not in literals] == []
