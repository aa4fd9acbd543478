"""The NCCL backend, on the stand-in, while its group's server is restarted."""

import torch

from stateless_pg import MismatchError
from tests.support import caught, results, tell
from tests.support.cuda_stand_in import connect
from tests.support.groups import expect, join
from tests.support.restarts import Service, around, pause


def test_calls_go_on_meanwhile_and_are_compared_afterwards(crowd):
    def member(rank):
        group = join(service.address, rank, 2)
        comm, _ = connect(group, noted=False)
        blind, _ = connect(group.subgroup([0, 1]), noted=False, blind=True)
        for each in (comm, blind):
            each.all_reduce(torch.ones(1))
            each.synchronize()
        pause()
        tell([comm.all_reduce(torch.full((1,), step)).item() for step in range(20)])
        comm.synchronize()
        pause()

        def disagree():
            blind.all_reduce(torch.ones(1 + rank))
            tell()
            blind.synchronize()

        mismatch = caught(disagree)
        total = comm.all_reduce(torch.ones(1)).item()
        comm.destroy()
        return mismatch, total

    service = Service(crowd).start()
    members = crowd.ranks(member, 2)
    for told in (list(range(0, 40, 2)), None):
        around(members, service.stop)
        assert [child.hear() for child in members] == [told] * 2
        service.start()
    for mismatch, total in results(members):
        expect(mismatch, MismatchError, [0, 1])
        assert total == 2
