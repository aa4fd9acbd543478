"""A short, seeded run of the fuzz targets, without atheris. `make fuzz` is the long one."""

import random
import re
import tracemalloc
from pathlib import Path

import msgpack
import numpy as np
import pytest

from . import codec, manifests, member, monitoring, object_store, script, server
from .mutator import Mutator
from .oracle import Target, judge

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, on reading odd tensors

MUTANTS = {codec: 600, server: 80, member: 120, object_store: 300, manifests: 300, monitoring: 100}


@pytest.fixture
def traced():
    tracemalloc.start()
    yield
    tracemalloc.stop()


@pytest.mark.parametrize("module", MUTANTS, ids=lambda module: module.__name__.split(".")[-1])
def test_damaged_input_gets_our_error_quickly_and_in_little_memory(module, request):
    target = module.TARGET
    seeds = target.seeds()
    for seed in seeds:
        target.run(seed)  # unmeasured, as the first use of a feature may import modules
    request.getfixturevalue("traced")
    mutator = Mutator(random.Random(0), seeds)
    for _ in range(MUTANTS[module]):
        judge(target, target.mutate(mutator.seed(), mutator))


def test_the_judge_sees_memory_that_is_never_touched(traced):
    lazy = Target(lambda data: np.empty(1 << 24, np.uint8), list, bytes, base_bytes=1 << 20)
    with pytest.raises(AssertionError, match="made it allocate"):
        judge(lazy, b"short")


def test_the_seeds_hold_every_message_of_the_protocol():
    steps = [step for seed in server.seeds() + member.seeds() for step in script.read(seed)]
    page = (
        (Path(__file__).parents[2] / "docs/protocol.md").read_text().partition("## Collectives")[0]
    )
    documented = set(re.findall(r"^\| (?:\w+ \| )?`(\w+)", page, re.MULTILINE))
    messages = [msgpack.unpackb(step.data) for step in steps if step.how == script.How.FRAME]
    transfers = [msgpack.unpackb(step.data) for step in steps if step.how == script.How.DATA]
    messages += [head for head, _ in transfers]
    messages += [request for head, request in transfers if head[0] == "store"]
    said = {each[0] for each in messages} | {str(each[2]) for each in messages if each[0] == "say"}
    assert len(documented) > 15 and documented <= said


def test_the_seeds_are_sound_conversations(caplog):
    caplog.set_level("INFO", "stateless_pg")
    for seed in server.seeds():
        server.run(seed)
    dropped = [text for text in caplog.messages if text.startswith("dropped")]
    assert len(dropped) == 1 and "denied" in dropped[0]
    gathered = [{"rank": 0}, {"rank": 1}]
    one = {"rank": 1}
    stored = [b"1", 3, b"4", ["a"], b"x", 1]
    assert member.run(member.seeds()[0]) == [None, gathered, one, None, one, (1, one), stored]
    assert sum("resumed with" in text for text in caplog.messages) == 3
    statuses = [monitoring.run(seed)[9:12] for seed in monitoring.seeds()]
    assert statuses == [b"200"] * 4 + [b"404", b"405"]
