"""Calls made with `async_op=True`: on a thread for the CPU, and on a side stream for a GPU."""
