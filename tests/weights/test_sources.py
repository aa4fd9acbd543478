"""Part of a source never passes for the whole, and a part that is meant arrives."""

import collections
import gc
import itertools
import weakref

import pytest
import torch

from stateless_pg import AbortedError, MismatchError, PeerLostError, PyNcclCommunicator
from stateless_pg._weights import iterators
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.support import caught, sharded
from tests.support.weights import Opaque, assert_same, connect, layers, lazily, push_works


def cast(pairs, dtype=torch.float32):
    for name, tensor in pairs:
        yield name, tensor.to(dtype)


class Caster:
    def cast(self, pairs, keep=frozenset({"router"}), fail=False):
        for name, tensor in pairs:
            if fail:
                raise MemoryError
            yield name, tensor if name in keep else tensor.float()


WRAPPINGS = [
    lambda pairs: pairs,
    lambda pairs: ((name, tensor.float()) for name, tensor in pairs),
    lambda pairs: map(tuple, filter(None, pairs)),
    lambda pairs: itertools.chain(itertools.islice(pairs, 99), []),
    lambda pairs: (pair for _, pair in enumerate(itertools.starmap(lambda *both: both, pairs))),
    cast,
    Caster().cast,
    lambda pairs: itertools.chain(lazily({}), pairs),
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
    refused_at_its_end(comm, lazily(layers(11)), "lack 'w11'")
    arrives(comm, layers(2), layers(2))
    arrives(comm, lazily(layers(3)), layers(3), partial=True)
    arrives(comm, lazily(layers(3)), layers(3))
    next(pairs := lazily(layers(2)))
    arrives(comm, pairs, {"w1": weights["w1"]}, partial=True)


@pytest.mark.ranks(2)
def test_a_source_that_is_given_back_its_first_item_arrives(group):
    def with_pair(rest, first):
        yield first
        yield from rest

    def with_parts(name, tensor, rest):
        yield name, tensor
        yield from rest

    def with_many(rest, ahead):
        yield from itertools.chain(ahead, rest)

    comm, weights = connect(group, "shm"), layers()
    for join in (
        with_pair,
        lambda rest, first: itertools.chain([first], rest),
        lambda rest, first: with_parts(*first, rest),
        lambda rest, first: with_many(rest, [first]),
        lambda rest, first: with_many(rest, iter([first])),
    ):
        arrives(comm, join(pairs := lazily(weights), next(pairs)), weights)


def test_used_iterators_show_where_the_collector_lists_their_type_first(monkeypatch):
    """As it does from Python 3.12."""
    referents = gc.get_referents
    monkeypatch.setattr(gc, "get_referents", lambda each: [type(each), *referents(each)])
    for origin, wrap in itertools.product(ORIGINS, WRAPPINGS):
        next(pairs := origin(layers()))
        assert iterators.wear(wrap(pairs)) is iterators.Wear.USED


@pytest.mark.ranks(2)
def test_what_is_left_when_a_source_raises_at_its_first_item_is_refused(group):
    comm, pairs = connect(group, "shm"), lazily(layers())
    if comm.rank == 0:
        assert (
            type(caught(send_weights, comm, Caster().cast(pairs, fail=True)).error) is MemoryError
        )
    else:
        assert type(caught(load, comm).error) is AbortedError
    comm = connect(group, "shm")
    if comm.rank == 0:
        with pytest.raises(ValueError, match="used part of this iterator"):
            send_weights(comm, Caster().cast(pairs), partial=True)
        with pytest.raises(ValueError, match="what a failed push left"):
            send_weights(comm, dict(pairs))
    arrives(comm, layers(), layers())


@pytest.mark.ranks(2)
def test_a_listed_tail_of_a_failed_push_is_refused_unless_it_is_meant(group):
    for number, (origin, wrap) in enumerate(itertools.product(ORIGINS[:2], (iter, cast, Opaque))):
        weights = {f"{name} of {number}": tensor for name, tensor in layers().items()}
        pairs = origin(weights)
        comm = fail_half_way(group, wrap(pairs))
        pairs = group.broadcast_obj(dict(pairs), 0)
        for form in (dict, list) if comm.rank == 0 else ():
            with pytest.raises(ValueError, match=r"what a failed push left.*pass partial=True$"):
                send_weights(comm, form(pairs.items()))
        other = torch.nn.Linear(1, 1 + number).state_dict()
        arrives(comm, other, group.broadcast_obj(other, 0))
        arrives(comm, pairs, pairs, partial=True)
        arrives(comm, weights, weights)


@pytest.mark.ranks(2)
def test_a_smaller_model_arrives_if_its_source_is_fresh_or_a_receiver_is_strict(group):
    comm = connect(group, "shm")
    arrives(comm, lazily(layers()), layers())
    arrives(comm, ((name, tensor.float()) for name, tensor in layers(4).items()), layers(4))
    if comm.rank == 0:
        with pytest.raises(ValueError, match="lack 'w3'"):
            send_weights(comm, lazily(layers(3)))
        send_weights(comm, lazily(layers(3)))
    else:
        assert "No weight was changed" in str(caught(recv_weights_into, comm, layers(4)).error)
        recv_weights_into(comm, target := layers(3, value=0.0))
        assert_same(target, layers(3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("by", ["a target", "a consumer"])
def test_names_that_a_receiver_would_not_have_can_be_corrected(group, by):
    def consume(comm):
        with recv_weights(comm) as weights:
            return [right[name] for name, _ in weights]

    mistakes = [
        lambda right: {f"model.{name}": tensor for name, tensor in right.items()},
        lambda right: right | {"surplus": torch.ones(1)},
        lambda right: {name.upper(): tensor for name, tensor in right.items()},
    ]
    for number, mistake in enumerate(mistakes[: 3 if by == "a target" else 2]):
        right = {f"{name} of {number}": tensor for name, tensor in layers().items()}
        comm = connect(group, "shm")
        if comm.rank == 0:
            caught(send_weights, comm, lazily(mistake(right)), bucket_bytes=512)
        else:
            caught(recv_weights_into, comm, right) if by == "a target" else caught(consume, comm)
        arrives(connect(group, "shm"), lazily(right), right)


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
        torch.distributed.barrier()
        push(comm)
        return advice

    (retry,), _, received = sharded.lose_a_receiver(crowd, trainer, False)
    assert "those have not been told" in retry
    assert_same(received, sharded.model(False).state_dict())
