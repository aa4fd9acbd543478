"""Run a function on several ranks, in real processes, with no GPU needed."""

from stateless_pg.testing._helpers import get_open_port, multi_gpu_test
from stateless_pg.testing._launcher import RankError, run_ranks

__all__ = ["RankError", "get_open_port", "multi_gpu_test", "run_ranks"]
