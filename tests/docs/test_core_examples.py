"""The examples of groups and tensors run as printed, on a host that has their address."""

import contextlib
import dataclasses
import enum
import http.client
import io
import os
import re
import shlex
import signal
import sys

import pytest
import torch
import yaml
from torch.distributed import HashStore, PrefixStore

import stateless_pg
from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg.cli import main
from stateless_pg.testing import run_ranks
from tests.docs.pages import block, prose, run
from tests.support import eventually, results, tell
from tests.support.groups import in_threads
from tests.support.namespaces import Network


@pytest.fixture
def host():
    with Network(1) as (only,):
        only._namespace.ip("address add 10.0.0.5/32 dev lo")
        yield only


def printed(function, *args, **kwargs):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        function(*args, **kwargs)
    return out.getvalue().splitlines()


def command(console):
    """The arguments of a console block's command, and the lines that it shows."""
    first, *shown = console.splitlines()
    return shlex.split(first.removeprefix("$ stateless-pg")), shown


def test_the_readmes_example(crowd, host, code=block("README.md", "sys.argv")):
    def script(rank):
        sys.argv = ["example.py", str(rank)]
        return printed(run, code)

    promised = re.findall(r"print\(.*\)  # (.*)", code)
    assert results([crowd.start(host.run, script, rank) for rank in (0, 1)]) == [promised] * 2


def test_create(crowd, host, code=block("rendezvous.md", ".create(")):
    def member(rank):
        return run(code, rank=rank, world_size=2)["group"].all_gather_obj(rank)

    assert results([crowd.start(host.run, member, rank) for rank in (0, 1)]) == [[0, 1]] * 2


def test_serve_and_join(
    crowd,
    host,
    console=block("rendezvous.md", "stateless-pg serve"),
    code=block("rendezvous.md", "world_size=8"),
):
    arguments, shown = command(console)
    server = crowd.start(host.run, printed, main, arguments)
    members = crowd.start(host.run, in_threads, lambda _: run(code)["group"].rank, 8)
    assert sorted(members.result()) == list(range(8))
    server.signal(signal.SIGTERM)
    assert server.result() == shown


def test_status(crowd, host, console=block("rendezvous.md", "stateless-pg status")):
    def member(rank):
        group = StatelessProcessGroup.join("10.0.0.5:29500", "rollout", 3, rank)
        if rank == 2:
            eventually(lambda: str(printed(main, arguments)).count("in barrier") == 2)
            tell(printed(main, arguments))
        group.barrier()

    def job():
        with stateless_pg.RendezvousServer("10.0.0.5", 29500):
            in_threads(member, 3)

    def form(lines):
        return [re.sub(r"\s+", " ", re.sub(r"(node|host)\d|[\d.]{2,}", "_", x)) for x in lines]

    arguments, shown = command(console)
    assert form(crowd.start(host.run, job).hear()) == form(shown)


def test_from_env(crowd, port, code=block("rendezvous.md", ".from_env(")):
    def member(rank):
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        os.environ.update(place, RANK=str(rank), WORLD_SIZE="2")
        return run(code)["group"].all_gather_obj(rank)

    assert results(crowd.ranks(member, 2)) == [[0, 1]] * 2


def test_over_a_store(crowd, host, code=block("rendezvous.md", "PrefixStore")):
    def member(rank):
        names = {"PrefixStore": PrefixStore, "store": store, "world_size": 2}
        return run(code, rank=rank, **names)["group"].all_gather_obj(rank)

    store = HashStore()
    assert crowd.start(host.run, in_threads, member, 2).result() == [[0, 1]] * 2


def test_subgroups(code=block("rendezvous.md", ".subgroup(")):
    def member(group):
        lines = code.splitlines()[group.rank not in (1, 3) :]
        names = run("\n".join(lines), group=group)
        return "pair" in names and names["pair"].rank, names["row"].parent_ranks

    pairs, rows = zip(*run_ranks(member, 8), strict=True)
    assert (pairs[3], pairs[1]) == (0, 1) and rows == ([0, 1, 2, 3],) * 4 + ([4, 5, 6, 7],) * 4


def test_going_on_after_a_failure(code=block("rendezvous.md", ".shrink(")):
    def member(group):
        return group.close() if group.rank == 1 else printed(run, code, group=group)

    assert run_ranks(member, 3) == [["[0, 2]"], None, ["[0, 2]"]]


def test_growing(
    crowd,
    host,
    newcomer=block("rendezvous.md", "in the newcomer"),
    code=block("rendezvous.md", ".grow("),
):
    def member(index):
        if index:
            return run(newcomer)["group"].grow().parent_ranks
        first = StatelessProcessGroup.join("10.0.0.5:29500", "rollout", 1)
        return run(code, group=first)["group"].parent_ranks

    def job():
        with stateless_pg.RendezvousServer("10.0.0.5", 29500):
            return in_threads(member, 3)

    assert crowd.start(host.run, job).result() == [[0, None, None]] * 3


def test_the_manifests_command_serves_what_it_names(
    crowd, host, tmp_path, manifest=block("service.md", "kind: Deployment")
):
    deployment, service = yaml.safe_load_all(manifest)
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    (tmp_path / "token").write_text("secret\n")
    arguments = [word.replace("/secret", str(tmp_path)) for word in container["command"][1:]]

    def client():
        address = f"10.0.0.5:{service['spec']['ports'][0]['port']}"
        StatelessProcessGroup.join(address, "job", 1, token="secret").close()
        probe = container["livenessProbe"]["httpGet"]
        connection = http.client.HTTPConnection("10.0.0.5", probe["port"], timeout=30)
        bodies = []
        for path in (probe["path"], "/metrics"):
            connection.request("GET", path)
            bodies.append(connection.getresponse().read().decode())
        return bodies

    crowd.start(host.run, printed, main, arguments)
    health, metrics = crowd.start(host.run, client).result()
    documented = re.findall(r"`(stateless_pg_\w+)`", prose("service.md"))
    assert health == "ok\n" and set(documented) == set(re.findall(r"^\w+", metrics, re.MULTILINE))


def test_sending_objects(code=block("objects.md", "broadcast_obj")):
    def member(group):
        return run(f"got = {code}", group=group)["got"]

    sent, got = run_ranks(member, 2)
    assert torch.equal(got.pop("bias"), sent.pop("bias")) and got == sent


def test_registering_classes_and_the_refusal(
    code=block("objects.md", "@stateless_pg.register_type"),
    refusal=block("objects.md", "cannot send"),
    pair=block("objects.md", "encode=lambda"),
):
    def member(group):
        unknown = dataclasses.make_dataclass("Job", [])
        unknown.__module__ = "app"
        with pytest.raises(TypeError) as refused:
            group.broadcast_obj({"jobs": [1, unknown()]}, group.rank)
        assert str(refused.value).split() == refusal.split()
        names = run(code, dataclasses=dataclasses, enum=enum)
        run(pair, re=re)
        job, mode, pattern = names["Job"], names["Mode"], re.compile("a+", re.IGNORECASE)
        got = group.broadcast_obj([job(mode(group.rank + 1), torch.ones(1)), pattern], 1)
        assert got == [job(mode.SERVE, torch.ones(1)), pattern]

    run_ranks(member, 2)


def test_tensors(
    first=block("tensors.md", "comm.all_reduce(gradients)"),
    ring=block("tensors.md", "comm.grouped"),
):
    def member(group):
        gradients, weights, outgoing, incoming = torch.full((4, 1), group.rank + 1)
        run(first, group=group, device="cpu", gradients=gradients, weights=weights)
        run(ring, comm=PyNcclCommunicator(group, "cpu"), outgoing=outgoing, incoming=incoming)
        return gradients.item(), weights.item(), incoming.item()

    assert run_ranks(member, 3) == [(6, 1, 3), (6, 1, 1), (6, 1, 2)]


def test_an_uneven_exchange(code=block("tensors.md", "output_sizes=")):
    def member(group):
        comm, sent = PyNcclCommunicator(group, "cpu"), torch.tensor([group.rank, 2])
        tokens = torch.full((2 + group.rank, 1), group.rank)
        return run(code, comm=comm, sent=sent, tokens=tokens)["received"].flatten().tolist()

    assert run_ranks(member, 2) == [[1], [0, 0, 1, 1]]


def test_calls_that_overlap(code=block("tensors.md", "reducing.wait()")):
    def member(group):
        gradients, outgoing, incoming = torch.full((3, 1), group.rank + 1)
        names = {"outgoing": outgoing, "incoming": incoming, "layer": abs, "batch": 1}
        after = run(code, comm=PyNcclCommunicator(group, "cpu"), gradients=gradients, **names)
        return after["gradients"].item(), incoming.item()

    assert run_ranks(member, 3) == [(6, 3), (6, 1), (6, 2)]


def test_reading_without_synchronize(code=block("tensors.md", ".item()")):
    def member(group):
        comm, loss = PyNcclCommunicator(group, "cpu"), torch.ones(1)
        if group.rank == 1:
            return group.close()
        after = run(code, comm=comm, group=group, device="cpu", loss=loss)
        return after["comm"].all_reduce(torch.ones(1)).item()

    assert run_ranks(member, 3) == [2, None, 2]


def test_the_import_that_replaces_vllms(code=block("migrating.md", "from stateless_pg import")):
    assert run(code, StatelessProcessGroup=None)["StatelessProcessGroup"] is StatelessProcessGroup


def test_devices(crowd, code=block("devices.md", "set_numa_affinity")):
    count, message = crowd.start(printed, run, code).result()
    assert int(count) == torch.cuda.device_count() and ("CPU" in message)


def test_run_ranks(code=block("testing.md", "assert run_ranks")):
    assert "work" in run(code)


def test_killing_a_rank(code=block("testing.md", "may_die=[1]")):
    assert run(code)["results"] == [[0, 2], None, [0, 2]]


def test_the_pytest_plugin(pytester, code=block("testing.md", "pytest.mark.ranks")):
    pytester.makepyfile(code)
    skipped = int(torch.cuda.device_count() < 2)
    pytester.runpytest().assert_outcomes(passed=3 - skipped, skipped=skipped)
