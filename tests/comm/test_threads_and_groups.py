"""A result is never reported as done while its call is held or pending."""

import threading
import time

import pytest
import torch

from stateless_pg import GroupTimeoutError, PeerLostError, PyNcclCommunicator
from tests.support import caught, eventually


@pytest.mark.ranks(2)
def test_a_group_left_open_is_not_passed_over_in_silence(group, caplog):
    comm = PyNcclCommunicator(group, "cpu")
    comm.group_start()
    comm.all_reduce(torch.ones(1))
    with pytest.raises(ValueError, match="group_end"):
        comm.synchronize()
    comm.destroy()
    assert "1 calls never ran" in caplog.text


@pytest.mark.ranks(2)
def test_nor_is_a_call_held_in_a_group_whose_end_an_exception_skipped(group):
    comm, tensor = PyNcclCommunicator(group, "cpu"), torch.ones(1)
    with pytest.raises(TypeError):
        comm.group_start()
        comm.all_reduce(None)
        comm.group_end()
    with pytest.raises(ValueError, match="group_end"):
        comm.all_reduce(tensor)
    comm.group_end()
    assert comm.all_reduce(tensor).item() == 2


@pytest.mark.ranks(2)
def test_a_new_thread_does_not_inherit_a_dead_ones_group(group):
    comm, tensor = PyNcclCommunicator(group, "cpu"), torch.ones(1)
    for work in (comm.group_start, lambda: comm.all_reduce(tensor)):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        time.sleep(0.05)  # until its id is free again
    assert tensor.item() == 2


@pytest.mark.ranks(2)
def test_synchronize_waits_for_another_threads_call(group):
    comm, tensor = PyNcclCommunicator(group, "cpu"), torch.ones(1)
    if group.rank:
        group.recv_obj(0)
        comm.all_reduce(tensor)
    else:
        threading.Thread(target=comm.all_reduce, args=(tensor,)).start()
        eventually(comm._backend.lock.locked)
        threading.Timer(0.2, group.send_obj, (None, 1)).start()
        comm.synchronize()
    assert tensor.item() == 2


@pytest.mark.ranks(2)
def test_synchronize_raises_the_cause_of_a_broken_group(group):
    comm = PyNcclCommunicator(group, "cpu")
    if group.rank == 0:
        assert type(caught(group.barrier).error) is PeerLostError
        assert type(caught(comm.synchronize).error) is PeerLostError


@pytest.mark.ranks(2)
def test_a_timeout_says_what_the_missing_rank_is_waiting_in(group):
    comm = PyNcclCommunicator(group, "cpu", timeout=1)
    # With another thread, which might yet make the missing call, this is no certain mismatch.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    error = (caught(group.barrier) if group.rank else caught(comm.all_reduce, torch.ones(1))).error
    assert type(error) is GroupTimeoutError and "rank 1 is waiting in barrier" in str(error)
