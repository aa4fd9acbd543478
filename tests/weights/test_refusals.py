"""Weights that do not fit, calls that do not agree, bad arguments and malformed streams."""

import functools
import itertools
import os

import msgpack
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stateless_pg import MismatchError, StatelessError
from stateless_pg._weights import rounds
from stateless_pg._weights.manifest import Malformed, decode_header, encode_header
from stateless_pg._weights.rounds import Rounds, Status
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.support import caught
from tests.support.weights import assert_same, connect, layers, lazily, noise, push_works


def misfits():
    """A target, and what the refusal must say of it."""
    blank = layers(value=0.0)
    yield blank | {"w9": torch.zeros(8, 8)}, "'w9' is float32 [8, 8] but is sent as float32 [64]"
    yield blank | {"w9": torch.zeros(64).half()}, "'w9' is float16 [64] but is sent as float32 [64]"
    yield layers(13, value=0.0), "nothing is sent for 'w12'"


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["shm", "stand-in", "torch group"])
def test_a_misfit_is_refused_on_every_rank_before_any_weight_changes(group, kind):
    comm = connect(group, kind)
    for target, complaint in list(misfits())[: None if kind == "shm" else 1]:
        own = target if comm.rank == 2 else layers(value=comm.rank + 1.0)
        before = {name: tensor.clone() for name, tensor in own.items()}
        if comm.rank == 0:
            error = caught(send_weights, comm, own, bucket_bytes=512).error
        else:
            error = caught(recv_weights_into, comm, own).error
        assert type(error) is MismatchError and error.ranks == [2]
        assert f"rank 2 refused the weights. There, {complaint}. No weight was" in str(error)
        assert_same(own, before)
    assert push_works(comm)


@pytest.mark.ranks(3)
def test_a_misfit_in_a_lazy_stream_is_refused_when_it_comes_and_no_rank_reports_success(group):
    comm = connect(group, "shm")
    for target, complaint in misfits():
        if comm.rank == 0:
            error = caught(send_weights, comm, lazily(layers()), bucket_bytes=512).error
        elif comm.rank == 1:
            stream = recv_weights(comm)
            error = caught(list, stream).error
            assert stream.summary is None and caught(next, stream).error is error
        else:
            error = caught(recv_weights_into, comm, target).error
        assert type(error) is MismatchError and error.ranks == [2]
        assert f"{complaint}. The update is half done" in str(error)
    assert push_works(comm)


@pytest.mark.ranks(3)
def test_a_refusal_by_many_names_them_all_and_a_few_of_the_tensors(group):
    comm = connect(group, "shm")
    error = caught(
        recv_weights_into if comm.rank else send_weights, comm, layers(12 * (not comm.rank))
    )
    assert error.error.ranks == [1, 2]
    assert "On rank 1, the target has no 'w0', 'w1', 'w2', 'w3', 'w4' and 7 more" in str(
        error.error
    )


def tied(pattern, size, seed):
    """Names a, b and c. Those with one digit are one tensor, and '-' leaves a name out."""
    tensors = {digit: noise((size,), torch.float32, seed + int(digit)) for digit in "012"}
    return {n: tensors[digit] for n, digit in zip("abc", pattern, strict=True) if digit != "-"}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("size", [5, 1001], ids=["packed", "in pieces"])
def test_ties_on_either_side_give_the_senders_values_or_a_refusal(group, size):
    comm, patterns = connect(group, "shm"), ["012", "001", "010", "011", "000"]
    forms = {"listed": dict, "lazy": lazily, "copies": lambda w: {n: w[n].clone() for n in w}}
    for theirs, ours, form in ((a, b, c) for a in patterns for b in patterns for c in forms):
        sent, target = tied(theirs, size, 0), tied(ours, size, 10)
        possible = len(set(zip(ours, theirs, strict=True))) == len(set(ours))
        if comm.rank == 0:
            call, own = (lambda c, w: send_weights(c, w, bucket_bytes=1024)), forms[form](sent)
        else:
            call, own = recv_weights_into, target
        if possible:
            distinct = len(set(theirs)) if form == "listed" else 3
            assert call(comm, own).bytes == distinct * size * 4
            assert_same(target if comm.rank else sent, sent)
        else:
            error = caught(call, comm, own).error
            assert type(error) is MismatchError and "is tied to another tensor" in str(error)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("side", [4, 30], ids=["packed", "in pieces"])
def test_targets_that_overlap_get_the_senders_values_or_a_refusal(group, side):
    comm = connect(group, "shm")
    layouts = [
        (lambda whole: {"a": whole, "b": whole.T}, False),
        (lambda whole: {"a": whole[-1], "b": whole[0, 1:], "c": whole}, False),
        (lambda whole: {"a": whole[:, :2], "b": whole[:, 2:]}, True),
    ]
    for (views, apart), form, agree in itertools.product(layouts, (dict, lazily), (True, False)):
        sent, target = (views(noise((side, side), torch.float32, seed)) for seed in (0, 1))
        if not agree:
            sent["b"] = noise(sent["b"].shape, torch.float32, 2)
        if comm.rank == 0:
            call = functools.partial(send_weights, comm, form(sent), bucket_bytes=1024)
        else:
            call = functools.partial(recv_weights_into, comm, target)
        if agree or apart:
            call()
            assert_same(target if comm.rank else sent, sent)
        else:
            error = caught(call).error
            assert type(error) is MismatchError and "shares memory with another" in str(error)
    square = noise((side, side), torch.float32, comm.rank)
    call = recv_weights_into if comm.rank else send_weights
    error = caught(call, comm, {"a": square, "b": square.T if comm.rank else square}).error
    assert type(error) is MismatchError


@pytest.mark.ranks(2)
def test_what_a_failed_push_left_of_a_generator_is_not_sent_as_the_whole(group):
    comm, source = connect(group, "shm"), lazily(layers())
    if comm.rank == 0:
        assert type(caught(send_weights, comm, source, bucket_bytes=512).error) is MismatchError
        with pytest.raises(ValueError, match="generator has been used"):
            send_weights(comm, source)
    else:
        caught(recv_weights_into, comm, layers(5))
    assert push_works(comm)


@pytest.mark.ranks(2)
def test_a_generator_that_a_failed_push_never_began_can_be_sent(group):
    broken, source = connect(group, "shm"), lazily(layers())
    broken.abort()
    caught(send_weights, broken, source)
    comm = connect(group, "shm")
    summary = recv_weights_into(comm, layers()) if comm.rank else send_weights(comm, source)
    assert summary.tensors == 12


@pytest.mark.ranks(2)
def test_a_name_need_not_be_sent_if_it_is_tied_to_one_that_is(group):
    comm = connect(group, "shm")
    for form in (dict, lazily):
        if comm.rank == 0:
            send_weights(comm, form(tied("01-", 5, 0)))
        else:
            recv_weights_into(comm, target := tied("010", 5, 10))
            assert_same(target, tied("010", 5, 0))


@pytest.mark.ranks(2)
def test_without_strict_only_the_shared_names_are_written_but_they_must_fit(group):
    comm = connect(group, "shm")
    for size, form in ((5, dict), (1001, dict), (5, lazily), (1001, lazily)):
        sent, kept = tied("010", size, 0), torch.ones(2)
        if comm.rank == 0:
            send_weights(comm, form(sent), bucket_bytes=1024)
        else:
            target = tied("--0", size, 10) | {"d": kept.clone()}
            assert recv_weights_into(comm, target, strict=False).tensors == 3
            assert_same(target, {"c": sent["c"], "d": kept})
    own = {"a": torch.ones(comm.rank + 1)}
    call = (comm, own) if comm.rank else (comm, own | {"b": kept})
    outcome = (
        caught(recv_weights_into, *call, strict=False) if comm.rank else caught(send_weights, *call)
    )
    assert type(outcome.error) is MismatchError


@pytest.mark.ranks(3)
def test_ranks_that_disagree_on_the_sender_or_the_format_are_told_and_can_go_on(group):
    comm = connect(group, "shm")
    for sources, complaint in [
        ((0, 0, 1), "rank 0 sends but rank 2 receives from 1"),
        ((0, 1, 0), "rank 0 sends but rank 1 sends"),
        ((1, 0, 0), "rank 0 receives from 1 but rank 1 receives from 0"),
        ((0, 0, 0), "rank 0 speaks format 2 and rank 1 3"),
    ]:
        rounds.FORMAT = 2 + ("format" in complaint and comm.rank == 1)
        if (src := sources[comm.rank]) == comm.rank:
            error = caught(send_weights, comm, layers()).error
        else:
            error = caught(recv_weights, comm, src).error
        assert type(error) is MismatchError and complaint in str(error)
    rounds.FORMAT = 2
    assert push_works(comm)


@pytest.mark.ranks(2)
def test_a_bad_argument_raises_on_its_rank_alone_and_sends_nothing(group):
    comm, one = connect(group, "shm"), torch.ones(1)
    peer, copying = 1 - comm.rank, torch.nn.Linear(1, 1)
    copying.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=one))
    for kind, text, call, *arguments, options in [
        (TypeError, "must be a module, a mapping", send_weights, one, {}),
        (TypeError, "use named_parameters", send_weights, [one], {}),
        (TypeError, "not a string", send_weights, {0: one}, {}),
        (TypeError, "'a' must be a torch.Tensor", send_weights, {"a": 1.0}, {}),
        (TypeError, "'a' is sparse", send_weights, {"a": one.to_sparse()}, {}),
        (ValueError, "'a' has no values", send_weights, {"a": one.to("meta")}, {}),
        (ValueError, "name 'a' twice", send_weights, [("a", one), ("a", one)], {}),
        (ValueError, "bucket_bytes must be", send_weights, {}, {"bucket_bytes": 0}),
        (TypeError, "bucket_bytes", send_weights, {}, {"bucket_bytes": "1M"}),
        (TypeError, "version must be", send_weights, {}, {"version": 1.5}),
        (ValueError, "64 bits", send_weights, {}, {"version": 1 << 63}),
        (TypeError, "version must be", send_weights, {}, {"version": True}),
        (TypeError, "partial must be", send_weights, {"a": one}, {"partial": "yes"}),
        (ValueError, "src must be from 0 to 1", recv_weights, 2, {}),
        (TypeError, "a module or a mapping", recv_weights_into, [("a", one)], peer, {}),
        (ValueError, "'a' share one address", recv_weights_into, {"a": one.expand(2)}, peer, {}),
        (ValueError, "'bias' in the module's state_dict", recv_weights_into, copying, peer, {}),
    ]:
        with pytest.raises(kind, match=text):
            call(comm, *arguments, **options)
    with pytest.raises(TypeError, match="must be a PyNcclCommunicator"):
        recv_weights(group)
    with pytest.raises(ValueError, match="group_start"), comm.grouped():
        send_weights(comm, {})
    comm.suspend()
    with pytest.raises(ValueError, match="suspended"):
        send_weights(comm, {})
    comm.resume()
    assert push_works(comm)


def header(names=("a",), numbers=(0,), table=(("int8", [4]),), ties=(), sizes=(64, 64), wrapped=()):
    return msgpack.packb([None, *sizes, [names, numbers, table, ties, *wrapped]])


MALFORMED = [
    b"",
    b"\xdd\x7f\xff\xff\xff",
    b"\x91" * 5000,
    header() + b"\0",
    header(sizes=(1 << 60, 64)),
    header(sizes=(100, 64)),
    header(sizes=(64, 0)),
    header(names=[1]),
    header(names=["a", "a"], numbers=[0, 0]),
    header(numbers=[-1]),
    header(numbers=[]),
    header(table=[["Tensor", [1]]]),
    header(table=[["qint8", [1]]]),
    header(table=[["object", [1, 1]]]),
    header(table=[["object", [-1]]]),
    header(table=[["int8", [-1]]]),
    header(table=[["int8", [1 << 40, 1 << 40]]]),
    header(table=[["int8", [0, 1 << 62, 1 << 62]]]),
    header(ties=[[0, 0]]),
    *(header(wrapped=more) for more in ([[]], [[1]], ["a"], [["a"], ["a"]])),
    header(["a", "b"], [0, 0], wrapped=[["c", "c"]]),
    header(["a", "b"], [0, 1], [["int8", [1]], ["int8", [2]]], [[1, 0]]),
    header(["a", "b", "c"], [0, 0, 0], ties=[[1, 0], [2, 1]]),
]


def test_a_malformed_description_is_refused():
    assert decode_header(header()).manifest.metas == [(torch.int8, (4,), 4, False)]
    for raw in MALFORMED:
        with pytest.raises(Malformed):
            decode_header(raw)


@given(st.integers(0, len(header()) - 1), st.binary(max_size=5))
def test_a_damaged_description_is_refused_or_is_one_that_could_be_sent(at, damage):
    try:
        decoded = decode_header(header()[:at] + damage + header()[at + 1 :])
    except Malformed:
        return
    assert decode_header(encode_header(decoded)) == decoded


@pytest.mark.ranks(2)
def test_a_tensor_that_the_host_cannot_hold_is_refused_before_any_is_allocated(group):
    comm, sysconf = connect(group, "shm"), os.sysconf
    os.sysconf = lambda name: 1 << 10 if name == "SC_PHYS_PAGES" else sysconf(name)
    if comm.rank == 0:
        error = caught(send_weights, comm, {"vast": torch.ones(1).expand(1 << 30)}).error
    else:
        error = caught(recv_weights, comm).error
    assert type(error) is MismatchError and "larger than the host's memory" in str(error)


@pytest.mark.ranks(2)
def test_a_malformed_stream_gets_our_error_on_both_sides(group):
    two = header(["a", "b"], [0, 0])
    for text, then, complaint in [
        (b"\xc1", [], "is not MessagePack"),
        (two, [(Status.READY,), (Status.BATCH, 3)], "do not add up"),
        (two, [(Status.READY,), (Status.END,)], "do not add up"),
        (two, [(Status.READY,), (Status.BATCH, 2)], "overflows its bucket"),
        (None, [], "no transfer of weights"),
    ]:
        comm = connect(group, "shm")
        if comm.rank == 0:
            sender = Rounds(comm, "send_weights", None)
            if text is None:
                comm.all_gather(torch.empty(128, dtype=torch.uint8), torch.ones(64).byte())
            else:
                sender.open(text)
            for arguments in then:
                sender.round(*arguments)
            error = caught(sender.round).error
        else:
            error = caught(lambda comm=comm: list(recv_weights(comm))).error
        assert type(error) is StatelessError and error.ranks == [0] and complaint in str(error)
