"""Tensors: the communicator, which joins the process group to a collective library."""
