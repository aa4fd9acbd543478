"""Pushing weights to vLLM, and joining its ranks. A trainer neither imports vLLM nor unpickles."""

from stateless_pg.integrations.vllm._client import WeightClient
from stateless_pg.integrations.vllm._connect import connect

__all__ = ["WeightClient", "connect"]
