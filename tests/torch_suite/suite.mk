# `make test-torch TORCH_TESTS="--cpu-backend gloo -k send_recv"`
TORCH_TESTS ?=

.PHONY: test-torch

test-torch: install
	$(BIN)/python -m tests.torch_suite $(TORCH_TESTS)
