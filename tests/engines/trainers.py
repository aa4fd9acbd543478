"""What a trainer does to any engine."""

import itertools

from tests.engines.servers import SECONDS, TOKENS, random_weights, true_weights
from tests.support import await_parent, tell


def garble_and_restore(client, servers, model):
    before = [server.generate() for server in servers]
    assert all(len(tokens) == TOKENS for _, tokens in before)
    client.push(random_weights(model), version=1)
    for server, (_, tokens) in zip(servers, before, strict=True):
        assert set(server.generate()[1]).isdisjoint(tokens) and server.version() == "1"
    client.push(iter(true_weights(model).items()), version=2, bucket_bytes=32 << 20)
    assert [server.generate() for server in servers] == before
    assert {server.version() for server in servers} == {"2"}
    return before[0][0]


def _stall(make_client, model, last):
    """The tensors come in order of size, so that many fused layers are left half loaded."""

    def source():
        pairs = sorted(random_weights(model).items(), key=lambda pair: -pair[1].nbytes)
        yield from itertools.takewhile(lambda pair: last not in pair[0], pairs)
        tell()
        await_parent()

    make_client().push(source(), version="lost", bucket_bytes=1 << 20)


def kill_one_in_mid_push(crowd, make_client, model, last):
    """It dies just before the first name that holds `last`."""
    trainer = crowd.start(_stall, make_client, model, last)
    trainer.hear(SECONDS)
    trainer.kill()
