"""Pushes between any layouts give what whole tensors would."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from stateless_pg._weights import placements as boxing
from stateless_pg._weights.placements import NESTS_CHUNKS
from stateless_pg._weights.sharded import push
from stateless_pg.weights import Slice, recv_weights, recv_weights_into, send_weights
from tests.support.layouts import Job
from tests.support.weights import assert_same, connect, lazily, zoo


def random_pushes(group, kind, seeds):
    comm, size = connect(group, kind), group.world_size
    for seed in seeds:
        rng = random.Random(seed)
        count = rng.randint(max(1, size - 4), min(4, size - 1))
        order = rng.sample(range(size), size)
        senders, receivers = order[:count], order[count:]
        cast, streams = rng.random() < 0.5, rng.random() < 0.4
        job, src = Job(seed, len(senders), len(receivers), cast), rng.choice(senders)
        bucket_bytes = rng.choice([None, 40_000, 300_000])
        if comm.rank in senders:
            source = job.sources[senders.index(comm.rank)]
            source = lazily(source) if count == 1 and seed % 2 else source
            summary = send_weights(comm, source, version=seed, bucket_bytes=bucket_bytes)
        elif streams and comm.rank == receivers[0]:
            got = dict(stream := recv_weights(comm, src))
            assert_same(dict(sorted(got.items())), job.wholes)
            summary = stream.summary
        else:
            own = receivers.index(comm.rank)
            summary = recv_weights_into(comm, job.targets[own], src, cast=cast)
            assert summary.bytes == job.check(own), seed
        assert (summary.version, summary.tensors) == (seed, len(job.wholes))
        moved = group.all_gather_obj(summary.bytes)
        if count > 1:  # so no broadcast
            assert sum(moved[rank] for rank in senders) == sum(moved[rank] for rank in receivers)


@pytest.mark.ranks(2, 3, 5)
@pytest.mark.parametrize("kind", ["shm", "gloo"])
def test_random_layouts(group, kind):
    random_pushes(group, kind, range(100 * group.world_size, 100 * group.world_size + 8))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", ["stand-in", "unique id", "torch group"])
def test_random_layouts_on_the_other_communicators(group, kind):
    random_pushes(group, kind, range(3))


@pytest.mark.long
@pytest.mark.ranks(4, 6, 7, 8)
@pytest.mark.parametrize("kind", ["shm", "gloo"])
def test_more_random_layouts(group, kind):
    random_pushes(group, kind, range(100 * group.world_size, 100 * group.world_size + 8))


@pytest.mark.ranks(4)
def test_every_kind_of_tensor_arrives_from_replicas_which_share_the_sending(group):
    comm, large = connect(group, "shm"), {"large": torch.arange(6e6).view(3, -1)}
    for form, bucket_bytes in itertools.product((dict, lazily), (None, 1 << 18)):
        wanted = zoo(1) | large
        if comm.rank < 2:
            summary = send_weights(comm, form(wanted), bucket_bytes=bucket_bytes)
            assert summary.bytes >= large["large"].nbytes * 2 // 3
            continue
        if comm.rank == 2:
            got = dict(stream := recv_weights(comm, src=1))
            summary = stream.summary
            assert (got["head"] is got["embedding"]) == (form is dict)
        else:
            summary = recv_weights_into(comm, got := zoo(2) | {"large": large["large"] * 0})
        assert_same(got, wanted)
        tied = wanted["head"].nbytes * (form is dict)
        assert summary.bytes == sum(tensor.nbytes for tensor in wanted.values()) - tied


@pytest.mark.ranks(3)
@pytest.mark.parametrize("form", [dict, lazily])
def test_pipeline_stages_each_take_their_own_names_from_one_sender(group, form):
    comm, wanted = connect(group, "shm"), {f"w{n}": torch.full((8,), n + 1.0) for n in range(5)}
    if comm.rank == 0:
        assert send_weights(comm, form(wanted), bucket_bytes=64).bytes == 5 * 32
        return
    own = list(wanted)[:2] if comm.rank == 1 else list(wanted)[2:]
    summary = recv_weights_into(comm, got := {name: torch.zeros(8) for name in own})
    assert_same(got, {name: wanted[name] for name in own})
    assert summary.bytes == 32 * len(own) and set(summary.dropped) == wanted.keys() - own


@pytest.mark.ranks(3)
def test_lazy_senders_may_reuse_memory_and_end_at_different_times(group):
    def shards():
        reused = torch.empty(4)
        for number in range(6):
            yield f"w{number}", Slice(reused.fill_(number * 2 + comm.rank), [8], [4 * comm.rank])
        for number in range(3 * comm.rank):
            yield f"expert{number}", reused.fill_(number)

    comm = connect(group, "shm")
    if comm.rank < 2:
        send_weights(comm, shards(), bucket_bytes=64)
        return
    got = {name: tensor.tolist() for name, tensor in recv_weights(comm)}
    wanted = {f"w{n}": [2 * n] * 4 + [2 * n + 1] * 4 for n in range(6)}
    assert got == wanted | {f"expert{n}": [n] * 4 for n in range(3)}


@pytest.mark.ranks(3)
def test_a_plan_is_kept_until_a_layout_changes(group, monkeypatch):
    comm, plans, make = connect(group, "shm"), [], push.Plan
    monkeypatch.setattr(push, "Plan", lambda *given: plans.append(1) or make(*given))
    for step, (first, made) in enumerate([(0, 1), (0, 1), (2, 2), (2, 2)]):
        whole = torch.arange(8.0) + step
        if comm.rank < 2:
            send_weights(comm, {"w": Slice(whole[4 * comm.rank :][:4], [8], [4 * comm.rank])})
        else:
            recv_weights_into(comm, {"w": Slice(got := torch.zeros(5), [8], [first])})
            assert torch.equal(got, whole[first:][:5])
        assert len(plans) == made


def side_of(group, senders):
    """The senders form one torch world, and the receivers another."""
    own = group.split(group.rank < senders)
    dist.init_process_group("gloo", store=own.store, rank=own.rank, world_size=own.world_size)
    return own


@pytest.mark.ranks(5)
def test_a_dtensor_is_read_and_filled_under_any_placements(group):
    comm, own = connect(group, "shm"), side_of(group, 4)
    strided = _StridedShard(0, split_factor=2)
    placements = [Replicate(), Shard(0), Shard(1), strided]
    cases = list(itertools.product([(8, 6), (5, 3), (10, 1)], placements, placements[:3]))
    cases += [((8, 2), Replicate(), strided)]
    if not NESTS_CHUNKS:  # its own `full_tensor` cannot put the others together
        cases = [case for case in cases if case[1] is not strided or case[0][0] == 8]
    wholes = {
        str(case): torch.arange(case[0][0] * case[0][1] * 1.0).view(case[0]) + number
        for number, case in enumerate(cases)
    }
    if group.rank == 4:
        assert_same(dict(recv_weights(comm)), wholes)
        send_weights(comm, {name: -whole for name, whole in wholes.items()})
    else:
        mesh = init_device_mesh("cpu", (2, 2))
        state = {
            name: distribute_tensor(whole.clone(), mesh, case[1:], src_data_rank=None)
            for case, (name, whole) in zip(cases, wholes.items(), strict=True)
        }
        before = {name: -value.to_local() for name, value in state.items()}
        send_weights(comm, state)
        recv_weights_into(comm, state, src=4)
        assert_same({name: value.to_local() for name, value in state.items()}, before)
    dist.destroy_process_group()
    own.close()


def test_an_uneven_strided_cut_is_refused_where_torch_may_make_it_otherwise(monkeypatch):
    def boxes(rows, held):
        cut = (_StridedShard(0, split_factor=2),)
        return boxing.boxes_of.__wrapped__((rows,), (held,), cut, (2,), (0,))[0]

    monkeypatch.setattr(boxing, "NESTS_CHUNKS", False)
    assert list(map(str, boxes(8, 4))) == ["[0:2]", "[4:6]"]
    with pytest.raises(ValueError, match="describe it with Slices"):
        boxes(10, 6)


def tied_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict(
        {
            "embed": torch.nn.Embedding(11, 6),
            "up": torch.nn.Linear(6, 8),
            "down": torch.nn.Linear(8, 6),
            "head": torch.nn.Linear(6, 11, bias=False),
        }
    )
    model["head"].weight = model["embed"].weight
    model.register_buffer("router", torch.randn(3))
    model.register_buffer("steps", torch.tensor(1001 + seed))
    return model


@pytest.mark.ranks(6)
def test_fsdp_over_tensor_parallelism_fills_a_narrower_tensor_parallel_model(group):
    comm, own = connect(group, "shm"), side_of(group, 4)
    sending, cuts = group.rank < 4, {"up": ColwiseParallel(), "down": RowwiseParallel()}
    mesh = init_device_mesh("cpu", (2, 2) if sending else (1, 2), mesh_dim_names=("dp", "tp"))
    model = tied_model(0 if sending else 1)
    for part in () if sending else model.values():
        part.bfloat16()
    parallelize_module(model, mesh["tp"], cuts, src_data_rank=None)
    if sending:
        send_weights(comm, fully_shard(torch.nn.Sequential(*[model]), mesh=mesh["dp"])[0])
    else:
        summary = recv_weights_into(comm, model, cast=True)
        held = [*model.parameters(), *model.buffers()]
        assert summary.bytes == sum(getattr(t, "to_local", t.detach)().nbytes for t in held)
        for name, wanted in tied_model(0).state_dict().items():
            got = model.state_dict()[name]
            got = getattr(got, "full_tensor", got.detach)()
            assert torch.equal(got, wanted if name in ("router", "steps") else wanted.bfloat16())
    dist.destroy_process_group()
    own.close()


@pytest.mark.ranks(1)
def test_shards_can_be_pushed_when_no_worker_is_left(group):
    source = {"w": Slice(torch.ones(4), [8], [0])}
    for form in (dict, lazily):
        summary = send_weights(connect(group, "shm"), form(source))
        assert (summary.tensors, summary.bytes) == (1, 0)


@pytest.mark.ranks(3)
def test_extra_state_of_different_sizes_keeps_lazy_senders_in_step(group):
    comm = connect(group, "shm")
    if comm.rank < 2:
        half = Slice(torch.full((4,), comm.rank), [8], [4 * comm.rank])
        source = {"_extra_state": "x" * 200 * comm.rank, "w": half}
        send_weights(comm, lazily(source), bucket_bytes=128)
    else:
        got = dict(recv_weights(comm))
        assert (got["_extra_state"], got["w"].tolist()) == ("", [0] * 4 + [1] * 4)


@pytest.mark.ranks(3)
def test_one_name_fills_a_tie_whose_shard_is_empty_or_in_several_parts(group):
    comm, got = connect(group, "shm"), torch.zeros(2, 2 * (group.rank == 1))
    if comm.rank == 0:
        send_weights(comm, {"embed": torch.arange(8.0)})
        return
    tied = [Slice(got[0], [8], [0]), Slice(got[1], [8], [4])]
    assert not recv_weights_into(comm, {"embed": tied, "head": tied}).left_alone
    assert got.tolist() == ([[0, 1], [4, 5]] if comm.rank == 1 else [[], []])


@pytest.mark.ranks(3)
def test_fsdp_over_an_empty_tensor_parallel_shard(group):
    comm, own = connect(group, "shm"), side_of(group, 2)
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 5)
    if comm.rank < 2:
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], RowwiseParallel(), src_data_rank=None)
        send_weights(comm, fully_shard(model, mesh=mesh["dp"]))
    else:
        assert_same(dict(recv_weights(comm)), dict(model.state_dict()))
    dist.destroy_process_group()
    own.close()


@pytest.mark.ranks(3)
def test_an_fsdp_worker_runs_on_the_new_weights_though_its_mapping_is_old(group):
    def model(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Linear(1, 5))

    comm, own, given = connect(group, "shm"), side_of(group, 1), torch.ones(1, 3)
    if group.rank == 0:
        send_weights(comm, model(0))
    else:
        worker = fully_shard(model(1), mesh=init_device_mesh("cpu", (2,)))
        with torch.no_grad():
            worker(given)  # in torch 2.8, the first one moves uneven shards to new memory
            state = worker.state_dict()
            worker(given)
            with pytest.raises(ValueError, match="gathered copy"):
                recv_weights_into(comm, dict(worker.named_parameters()))
            recv_weights_into(comm, state)
            assert torch.equal(worker(given), model(0)(given))
    dist.destroy_process_group()
    own.close()
