"""Wrappers, extra state, non-persistent buffers, and what a summary says was left out."""

import dataclasses
import itertools

import pytest
import torch
import torch._dynamo  # once, before the ranks fork
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from stateless_pg import MismatchError, register_type
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.support import caught
from tests.support.weights import assert_same, connect, layers, lazily


def net(seed):
    """Behind DDP, its `weight` has the name that its child's has without."""
    torch.manual_seed(seed)
    model = nn.Linear(2, 2)
    model.module = nn.Linear(2, 2)
    model.blocks = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


def ddp(model):
    if not torch.distributed.is_initialized():
        alone = {"store": torch.distributed.HashStore(), "rank": 0, "world_size": 1}
        torch.distributed.init_process_group("gloo", **alone)
    return nn.parallel.DistributedDataParallel(model)


def inside(model):
    model.blocks[0] = checkpoint_wrapper(compiled(model.blocks[0]))
    model.module = compiled(nn.DataParallel(checkpoint_wrapper(model.module)))
    return model


WRAPPERS = [
    lambda model: model,
    ddp,
    nn.DataParallel,
    compiled,
    checkpoint_wrapper,
    inside,
    lambda model: compiled(ddp(inside(model))),
    lambda model: ddp(checkpoint_wrapper(compiled(model))),
]


def transfer(comm, source, target, strict=True):
    if comm.rank == 0:
        return send_weights(comm, source, bucket_bytes=64)
    return recv_weights_into(comm, target, strict=strict)


def refusal(comm, source, target, strict=True):
    error = caught(transfer, comm, source, target, strict).error
    assert type(error) is MismatchError
    return str(error)


@pytest.mark.ranks(2)
def test_a_module_arrives_whatever_wraps_it_on_either_side(group):
    comm, wanted = connect(group, "shm"), net(0).state_dict()
    for wraps in itertools.product(WRAPPERS, repeat=2):
        state = (model := net(comm.rank)).state_dict()
        transfer(comm, own := wraps[comm.rank](model), own)
        assert_same(state, wanted)
    for wrap in WRAPPERS:
        if comm.rank == 0:
            send_weights(comm, wrap(net(0)))
        else:
            assert_same(dict(recv_weights(comm)), wanted)


@pytest.mark.ranks(2)
def test_with_the_same_wrappers_either_side_may_use_its_state_dict(group):
    comm, state_dict = connect(group, "shm"), nn.Module.state_dict
    forms = [lambda m: m, state_dict, lambda m: (pair for pair in m.state_dict().items())]
    for wrap, source, target in itertools.product(WRAPPERS, forms, forms[:2]):
        state = (model := net(comm.rank)).state_dict()
        own = wrap(model)
        if comm.rank == 0:
            send_weights(comm, source(own))
        else:
            recv_weights_into(comm, target(own))
        assert_same(state, net(0).state_dict())
    one = {"module.weight": torch.ones(2, 2)}
    assert "both with and without" in refusal(comm, one, ddp(net(1)), strict=False)


@pytest.mark.ranks(2)
def test_a_push_that_writes_nothing_or_misses_by_a_prefix_is_refused_with_a_hint(group):
    comm, plain = connect(group, "shm"), layers(2)
    for prefix, form, strict in itertools.product(
        ("module.", "_orig_mod."), (dict, lazily), (0, 1)
    ):
        every = {prefix + name: tensor for name, tensor in plain.items()}
        one = {"w0": plain["w0"], prefix + "w1": plain["w1"]}
        for source, target in ((every, plain), (plain, every), (one, plain)):
            text = refusal(comm, form(source), target, bool(strict))
            assert "differ only by a wrapper's prefix; on each side, pass the module" in text
    for form in (dict, lazily):
        text = refusal(comm, form(plain), {"x": torch.ones(1)}, strict=False)
        assert "nothing would be written" in text and "No weight was changed" in text


@pytest.mark.ranks(2)
def test_the_summary_names_what_was_dropped_and_what_was_left_alone(group):
    comm = connect(group, "shm")
    for form in (dict, lazily):
        target = {"w1": torch.zeros(64), "own": torch.zeros(1)}
        summary = transfer(comm, form(layers(3)), target, strict=False)
        wanted = (("w0", "w2"), ("own",)) if comm.rank else ((), ())
        assert (summary.dropped, summary.left_alone) == wanted


class Extra(nn.Linear):
    def __init__(self, seed, extra):
        torch.manual_seed(seed)
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.ranks(2)
def test_extra_state_of_any_kind_arrives_or_is_refused(group):
    comm, name = connect(group, "shm"), "0._extra_state"
    forms = [compiled, nn.Module.state_dict, lambda model: lazily(model.state_dict())]
    for form in forms:
        model = nn.Sequential(Extra(comm.rank, None))
        assert transfer(comm, form(model), model if form is forms[2] else form(model)).tensors == 2
        assert torch.equal(model[0].weight, Extra(0, None).weight)
        model = nn.Sequential(Extra(comm.rank, {"scale": torch.tensor(4.0 + comm.rank)}))
        assert transfer(comm, form(model), model).tensors == 3
        assert model[0].extra == {"scale": 4.0}
        if comm.rank == 0:
            send_weights(comm, form(model))
        else:
            assert dict(recv_weights(comm))[name] == {"scale": 4.0}
    assert f"the target has no {name!r}" in refusal(comm, model, model.state_dict())
    summary = transfer(comm, model, model.state_dict(), strict=False)
    assert (summary.dropped, summary.left_alone) == ((name,) * comm.rank,) * 2
    assert "nothing is sent for '_extra_state'" in refusal(comm, Extra(0, None), Extra(1, {}))
    scale = dataclasses.make_dataclass("Scale", ["value"])
    if comm.rank == 0:
        with pytest.raises(TypeError, match=r"'_extra_state' cannot travel.*register_type"):
            send_weights(comm, Extra(0, scale(1)))
        register_type(scale)
    assert "'_extra_state' cannot be read" in refusal(comm, Extra(0, scale(1)), Extra(1, None))
    sent = torch.arange(5)
    for own in (torch.zeros(5).long(), torch.ones(2), torch.empty(0), None):
        model = nn.Sequential(Extra(comm.rank, own if comm.rank else sent))
        assert transfer(comm, model, nn.DataParallel(model)).left_alone == ()
        assert_same({name: model[0].extra}, {name: sent})
    assert "nothing is sent for '_extra_state'" in refusal(comm, Extra(0, None), Extra(1, sent))


class Scaled(nn.Module):
    def __init__(self, scale, persistent):
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale), persistent)
        self.inverse = 1 / scale

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale.copy_(state)
        self.inverse = 1 / state.item()


@pytest.mark.ranks(2)
def test_extra_state_goes_to_its_setter_though_it_is_the_modules_own_buffer(group):
    comm = connect(group, "shm")
    for persistent in (False, True):
        transfer(comm, model := Scaled(2.0 if comm.rank else 4.0, persistent), model)
        assert (model.scale, model.inverse) == (4.0, 0.25)
    assert transfer(comm, model.named_buffers(), model).tensors == 1


@pytest.mark.ranks(2)
def test_without_strict_a_non_persistent_buffer_of_another_shape_is_dropped(group):
    comm, model = connect(group, "shm"), net(group.rank)
    model.register_buffer("cos", torch.zeros(3), persistent=False)
    sent = net(0).state_dict() | {"cos": torch.ones(2)}
    assert "'cos' is float32 [3] but is sent as float32 [2]" in refusal(comm, sent, model)
    assert transfer(comm, sent, model, strict=False).dropped == ("cos",) * comm.rank
    assert_same(model.state_dict(), net(0).state_dict())
    assert "is sent as float16" in refusal(comm, {"cos": torch.ones(3).half()}, model, False)


@pytest.mark.ranks(2)
def test_a_non_persistent_buffer_is_written_if_it_is_sent_and_is_not_missed_otherwise(group):
    comm = connect(group, "shm")
    for wrap, strict in itertools.product(WRAPPERS, (True, False)):
        state = (model := net(comm.rank)).state_dict()
        rope = torch.full((3,), torch.nan if comm.rank else 7.0)
        model.blocks[0].register_buffer("rope", rope, persistent=False)
        own = wrap(model) if comm.rank else model
        model.register_buffer("mask", torch.ones(1).expand(3), persistent=False)
        assert transfer(comm, own, own, strict).left_alone == ()
        assert rope.isnan().all() == comm.rank
        transfer(comm, state | {"blocks.0.rope": rope}, own, strict)
        assert rope.tolist() == [7.0] * 3
    assert "'mask' share one address" in refusal(comm, {"mask": rope}, own, strict=False)
