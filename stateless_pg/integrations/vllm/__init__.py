"""Groups whose other ranks run stock vLLM. Nothing here imports vLLM or unpickles anything."""

from stateless_pg.integrations.vllm._client import WeightClient
from stateless_pg.integrations.vllm._connect import connect

__all__ = ["WeightClient", "connect"]
