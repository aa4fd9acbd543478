"""vLLM's entry point. Every process of every vLLM runs it, so it stands outside the package.

It only gives vLLM a name. `stateless_pg` is imported in the workers of a server that chooses it.
"""

import logging


def register() -> None:
    try:
        from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

        WeightTransferEngineFactory.register_engine(
            "stateless_pg", "stateless_pg.integrations.vllm._plugin", "StatelessEngine"
        )
    except Exception as error:  # such a vLLM has no weight transfer, or has the name already
        logging.getLogger("vllm.stateless_pg").debug("the backend is not registered: %r", error)
