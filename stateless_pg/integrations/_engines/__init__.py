"""What the clients that push weights to vLLM and SGLang share, above HTTP."""
