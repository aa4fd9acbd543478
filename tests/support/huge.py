"""A reduction whose count does not fit in 32 bits."""

import torch

from stateless_pg import PyNcclCommunicator

COUNT = 2**31 + 1001
PLACES = [0, 2**31 - 1, 2**31, COUNT - 1]


def reduce_a_huge_tensor(group, device, backend=None):
    with PyNcclCommunicator(group, device, backend=backend) as comm:
        tensor = torch.full((COUNT,), group.rank + 1, dtype=torch.int8, device=device)
        tensor[PLACES] = torch.tensor([10, 20, 30, 40], dtype=torch.int8, device=device)
        comm.all_reduce(tensor)
        comm.synchronize()
    assert tensor[PLACES].tolist() == [20, 40, 60, 80]
    tensor[PLACES] = 3
    assert tensor.min() == tensor.max() == 3
