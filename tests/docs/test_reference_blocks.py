"""Signatures and commands in the docs are real, and no block goes untested."""

import importlib
import inspect
import operator
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from stateless_pg import cli
from stateless_pg._group.protocol import auth
from tests import surface
from tests.docs import pages
from tests.docs.pages import BLOCKS, ROOT, block

SIGNATURES = [
    block("api.md", "StatelessProcessGroup.create("),
    block("api.md", "RendezvousServer("),
    block("api.md", "PyNcclCommunicator(group"),
    block("migrating.md", "to_process_group("),
    block("weights.md", "module_or_state_dict"),
]
SHELL = [each for each in BLOCKS if each.language == "sh"]
#: Commands that install something or start another project's program.
NOT_OURS = ("pip install", "cmake ", "ctest ", "VLLM_SERVER_DEV_MODE=1 vllm serve", "export ")
NOT_OURS += ("python -m sglang.launch_server",)


def shape(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


@pytest.mark.parametrize("code", SIGNATURES, ids=lambda code: code.partition("(")[0])
def test_a_signature_is_the_real_one(code):
    public = {name.rpartition(".")[2]: value for name, value in surface.exports().items()}
    calls = re.findall(r"^([\w.]+)\((.*?)\)$", code, re.MULTILINE | re.DOTALL)
    assert calls
    for name, parameters in calls:
        first, _, rest = name.partition(".")
        real = operator.attrgetter(rest)(public[first]) if rest else public[first]
        assert shape(pages.run(f"def shown({parameters}): ...")["shown"]) == shape(real), name


@pytest.mark.parametrize("shell", SHELL, ids=repr)
def test_every_command_exists_with_those_flags(shell):
    for line in shell.code.splitlines():
        words = shlex.split(line, comments=True)
        if not words or line.startswith(NOT_OURS):
            continue
        if words[0] == "make":
            subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif words[0] == "stateless-pg":
            cli._parser().parse_args(words[1:])
        elif words[0] == "torchrun":
            cli._parser().parse_args(words[words.index("stateless_pg") + 1 :])
        elif words[0].endswith("python") and words[1] == "-m":
            assert importlib.util.find_spec(words[2]), line
        else:
            assert words[0].endswith("python") and (ROOT / words[1]).is_file(), line


@pytest.mark.long
def test_the_first_benchmark_command(tmp_path, code=block("bench.md", "--plot out.png")):
    words = shlex.split(code.splitlines()[0])
    command = [sys.executable, "-m", "stateless_pg", *words[1:], "-e", "64", "-n", "1"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=100, capture_output=True)
    assert sorted(os.listdir(tmp_path)) == ["out.json", "out.png"]


def test_making_a_token(monkeypatch, code=block("security.md", "export ")):
    token = subprocess.check_output(
        ["bash", "-ec", code + "printenv STATELESS_PG_TOKEN"], text=True
    )
    monkeypatch.setenv("STATELESS_PG_TOKEN", token.strip())
    assert len(auth.find_token(None)) == 64


def test_the_c_declarations_are_the_headers(code=block("host-library.md", "statelessCommDiagnose")):
    header = "".join((ROOT / "csrc/api/abi.h").read_text().split())
    assert [each for each in code.split(";") if "".join(each.split()) not in header] == []


def test_every_example_has_a_test():
    for path in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(f"{__package__}.{path.stem}")
    for name in ("test_docs", "test_placement"):  # importing them starts no Ray
        importlib.import_module(f"tests.integrations.ray.{name}")
    examples = [each for each in BLOCKS if each.language not in ("sh", "")]
    assert [each for each in examples if each not in pages.claimed] == []
