"""Part of a source never passes for the whole, and a part that is meant arrives."""

import collections
import gc
import itertools
import weakref

import pytest
import torch

from stateless_pg import AbortedError, MismatchError, PeerLostError, PyNcclCommunicator
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.support import caught
from tests.weights import sharded
from tests.weights.support import Opaque, assert_same, connect, layers, lazily, push_works


def cast(pairs, dtype=torch.float32):
    for name, tensor in pairs:
        yield name, tensor.to(dtype)


WRAPPINGS = [
    lambda pairs: pairs,
    lambda pairs: ((name, tensor.float()) for name, tensor in pairs),
    lambda pairs: map(tuple, filter(None, pairs)),
    lambda pairs: itertools.chain(itertools.islice(pairs, 99), []),
    lambda pairs: (pair for _, pair in enumerate(itertools.starmap(lambda *both: both, pairs))),
    cast,
]
ORIGINS = [
    lazily,
    lambda weights: iter(weights.items()),
    lambda weights: iter(collections.OrderedDict(weights).items()),
    lambda weights: iter(list(weights.items())),
    lambda weights: zip(weights, weights.values(), strict=True),
    lambda weights: map(tuple, weights.items()),
    lambda weights: itertools.chain(weights.items(), []),
]


def arrives(comm, source, wanted, **options):
    if comm.rank == 0:
        send_weights(comm, source, **options)
    else:
        assert_same(dict(recv_weights(comm)), wanted)


def fail_half_way(group, source):
    """Gives a new communicator, as a retry has."""
    comm = connect(group, "shm")
    if comm.rank == 0:
        assert type(caught(send_weights, comm, source, bucket_bytes=512).error) is AbortedError
    else:
        next(recv_weights(comm))
    return connect(group, "shm")


def refused_at_its_end(comm, source, text):
    error = caught(send_weights, comm, source) if comm.rank == 0 else caught(load, comm)
    assert type(error.error) is (MismatchError if comm.rank else ValueError)
    assert text in str(error.error) and "partial=True" in str(error.error)
    assert comm.rank == 0 or "No weight was changed" in str(error.error)


def load(comm):
    return recv_weights_into(comm, layers(), strict=False)


@pytest.mark.ranks(2)
def test_a_used_or_empty_source_is_refused_at_a_first_push_and_the_receiver_goes_on_waiting(group):
    comm, weights = connect(group, "shm"), layers(6)
    if comm.rank == 0:
        for origin, wrap, taken in itertools.product(ORIGINS, WRAPPINGS, (1, 6, 7)):
            list(itertools.islice(pairs := origin(weights), taken))
            with pytest.raises(ValueError, match="used part of this iterator"):
                send_weights(comm, wrap(pairs), version=2)
        for empty in ({}, [], torch.nn.ReLU(), lazily({}), Opaque([])):
            with pytest.raises(ValueError, match="no weights to push"):
                send_weights(comm, empty, version=2)
    for origin, wrap in itertools.product(ORIGINS, WRAPPINGS):
        arrives(comm, wrap(origin(weights)), weights)


@pytest.mark.ranks(2)
def test_what_a_failed_push_left_is_refused_on_a_new_communicator(group):
    weights = layers()
    pairs = lazily(weights)
    comm = fail_half_way(group, ((name, tensor.float()) for name, tensor in pairs))
    if comm.rank == 0:
        for wrap, partial in itertools.product(WRAPPINGS, (False, True)):
            with pytest.raises(ValueError, match="used part of this iterator"):
                send_weights(comm, wrap(pairs), partial=partial)
    arrives(comm, {"other": weights["w0"]}, {"other": weights["w0"]})
    refused_at_its_end(comm, Opaque(pairs), "the weights lack 'w0', 'w1'")
    backwards = dict(reversed(weights.items()))
    arrives(comm, Opaque(backwards.items()), backwards)
    arrives(comm, Opaque(weights.items()), weights)

    comm = fail_half_way(group, Opaque(pairs := lazily(weights)))
    if comm.rank == 0:  # the model's order is known by now, so the first name gives it away
        with pytest.raises(ValueError, match="a push that failed has used part"):
            send_weights(comm, Opaque(pairs), partial=True)
    refused_at_its_end(comm, Opaque(pairs), "which a failed push drew")
    assert push_works(comm)


@pytest.mark.ranks(2)
def test_a_lazy_part_of_an_earlier_push_must_be_meant(group):
    comm, weights = connect(group, "shm"), layers()
    arrives(comm, weights, weights)
    refused_at_its_end(comm, Opaque(list(weights.items())[3:]), "lack 'w0', 'w1', 'w2', which an")
    arrives(comm, (pair for pair in weights.items() if pair[0] == "w0"), layers(1))
    arrives(comm, lazily(weights), weights)
    comm = connect(group, "shm")
    refused_at_its_end(comm, iter(layers(11).items()), "lack 'w11'")
    arrives(comm, layers(2), layers(2))
    arrives(comm, lazily(layers(3)), layers(3), partial=True)
    arrives(comm, lazily(layers(3)), layers(3))
    next(pairs := lazily(layers(2)))
    arrives(comm, pairs, {"w1": weights["w1"]}, partial=True)
    first = next(pairs := lazily(weights))
    arrives(comm, itertools.chain([first], pairs), weights)


@pytest.mark.ranks(2)
def test_several_models_take_turns_through_a_failure_and_none_is_kept_alive(group):
    comm, norm = connect(group, "shm"), torch.nn.BatchNorm1d(2)
    narrow, other = {"w0": torch.ones(3)}, layers(2) | {"score": torch.ones(1)}
    for weights in (layers(), narrow, other, norm.state_dict()) * 2:
        arrives(comm, Opaque(weights.items()), weights)
    arrives(comm, norm.named_parameters(), dict(norm.named_parameters()))
    weights = layers()
    alive = [weakref.ref(tensor) for tensor in weights.values()]
    comm = fail_half_way(group, iter(weights.items()))
    for weights in (narrow, {"new": torch.ones(1)}):
        arrives(comm, Opaque(weights.items()), weights)
    gc.collect()
    assert not any(each() for each in alive)


@pytest.mark.ranks(2)
def test_after_a_first_push_fails_another_model_that_is_seen_to_be_fresh_arrives(group):
    comm, other = fail_half_way(group, lazily(layers())), {"other": torch.ones(1)}
    arrives(comm, ((name, tensor.float()) for name, tensor in other.items()), other)


def test_a_retry_by_one_trainer_rank_alone_is_refused_and_the_ranks_stay_in_step(crowd):
    def trainer(model, comm, rank):
        def gathered():
            return ((name, shard.full_tensor()) for name, shard in model.state_dict().items())

        def push(comm):
            if rank:
                return list(gathered())
            return sharded.send_in_small_buckets(comm, ((n, t.float()) for n, t in gathered()))

        advice = []
        if rank:
            push(comm)
        else:
            assert type(caught(push, comm).error) is PeerLostError
            comm = PyNcclCommunicator(comm.group.shrink(), "cpu")
            advice = [str(caught(push, comm).error)]
            advice += [str(caught(send_weights, comm, model).error)]
            advice += [str(caught(recv_weights_into, comm, model, 1).error)]
        torch.distributed.barrier()
        push(comm)
        return advice

    (retry, sending, receiving), _, received = sharded.lose_a_receiver(crowd, trainer, False)
    assert "the other ranks there have not been told" in retry
    assert "'0.weight' is a DTensor" in sending and "get_model_state_dict" in sending
    assert "set_model_state_dict" in receiving and "to_local" not in sending + receiving
    assert_same(received, sharded.model(False).state_dict())
