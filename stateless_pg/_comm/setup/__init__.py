"""Making a communicator: meeting, comparing the ranks, and connecting a backend."""
