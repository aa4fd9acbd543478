"""Calls made with `async_op=True`: on a thread for the CPU, and on a stream of their own for a GPU."""
