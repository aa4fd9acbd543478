"""What carries a communicator's steps out: shared memory, NCCL or Gloo."""
