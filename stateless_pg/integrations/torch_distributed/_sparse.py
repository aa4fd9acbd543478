"""The sum of sparse tensors, which DDP needs for the gradients of a sparse embedding."""

from __future__ import annotations

import torch
from torch import Tensor

from stateless_pg._comm import PyNcclCommunicator, internals_of
from stateless_pg._core.failure import Cause


@torch.no_grad()
def all_reduce(comm: PyNcclCommunicator, tensor: Tensor) -> None:
    """Every rank gathers all the entries. It must wait to learn how many there are."""
    own = tensor.coalesce()
    indices, values = own.indices().T, own.values()
    form = torch.tensor([len(values), own.sparse_dim(), *own.shape], device=comm.device)
    gathered = form.new_empty((comm.world_size, len(form)))
    comm.all_gather(gathered, form)
    comm.synchronize()
    forms = gathered.tolist()
    if odd := [rank for rank, each in enumerate(forms) if each[1:] != forms[0][1:]]:
        shown = [f"shape {forms[r][2:]} and sparse_dim {forms[r][1]}" for r in (0, odd[0])]
        text = f"rank 0's sparse tensor has {shown[0]}, but rank {odd[0]}'s has {shown[1]}"
        monitor = internals_of(comm).monitor
        raise monitor.fail(Cause("mismatch", text, [0, *odd])).error("all_reduce", monitor.label)
    counts = [each[0] for each in forms]
    all_indices = indices.new_empty((sum(counts), *indices.shape[1:]))
    all_values = values.new_empty((sum(counts), *values.shape[1:]))
    comm.all_gatherv(all_indices, indices, counts)
    comm.all_gatherv(all_values, values, counts)
    whole = torch.sparse_coo_tensor(all_indices.T, all_values, own.shape, check_invariants=False)
    tensor.copy_(whole.coalesce())
