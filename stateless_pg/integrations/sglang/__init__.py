"""Pushing weights to a stock SGLang server. Nothing here imports SGLang or unpickles anything."""

from stateless_pg.integrations.sglang._client import WeightClient

__all__ = ["WeightClient"]
