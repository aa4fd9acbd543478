"""Threads, sockets, forks and exits. Knows nothing of groups."""
