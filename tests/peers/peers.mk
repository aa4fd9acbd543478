# The wheels whose code tests/peers runs, beside those that the Makefile names. They have a
# folder of their own, as the benchmarks take the newest vLLM in build/peers.
PEER_WHEELS := vllm-0.36.0 sglang-0.5.23 sglang-1.0.1

.PHONY: peer-wheels

test-peers: peer-wheels

peer-wheels: $(VENV)/.tools
	for wheel in $(PEER_WHEELS); do \
		ls build/peers/engines/$$wheel-*.whl >/dev/null 2>&1 || $(BIN)/python -m pip download --quiet \
			--no-deps --dest build/peers/engines $${wheel%-*}==$${wheel#*-} || exit; \
	done
