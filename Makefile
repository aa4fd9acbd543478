PYTHON ?= python3
VENV ?= .venv
VLLM := 0.35.0
# It packs weights in another layout.
OLDER_VLLM := 0.33.0
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
CXX_FILES := $(shell find csrc -type f \( -name '*.cpp' -o -name '*.h' \))

.PHONY: demo test test-quick test-long test-python test-cxx test-peers peers chaos scale test-installs
.PHONY: lint format install clean

demo: install
	$(BIN)/stateless-pg demo

test: test-cxx test-python

# Most tests spend their time waiting for a deadline, so two run at once.
test-python: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m "not long"

# Some of every layer, from the bottom up.
QUICK := codec nccl os/test_own_name.py store/test_client.py \
	$(addprefix group/test_,$(addsuffix .py,arguments coordinator objects server shrink token)) \
	$(addprefix comm/test_,$(addsuffix .py,cuda_order fast_path gloo_torch_group setup)) \
	faults/test_pairing.py weights/test_refusals.py weights/test_transfer.py test_devices.py \
	integrations/test_torch_distributed.py integrations/vllm/test_client.py \
	integrations/ray/test_module.py cli/test_doctor.py cli/test_status.py \
	docs/test_text.py test_public_surface.py
test-quick: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m "not long" $(QUICK:%=tests/%)

# The group's tests run again with small collectives in shared memory.
BOTH_PATHS := $(filter-out %coordinator.py,$(wildcard tests/group/test_*.py tests/faults/test_group_*.py))
test-long: install
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m long
	$(BIN)/python -m pytest --numprocesses 2 -m "not long" --board-at-once $(BOTH_PATHS)

test-cxx: $(VENV)/.tools
	$(BIN)/cmake -S . -B build/test -DSTATELESS_PG_TESTS=ON -DSTATELESS_PG_WERROR=ON \
		-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python
	$(BIN)/cmake --build build/test --parallel $(shell nproc)
	$(BIN)/ctest --test-dir build/test --output-on-failure --parallel $(shell nproc)

download_vllm = ls build/peers/vllm-$(1)-*.whl >/dev/null 2>&1 \
	|| $(BIN)/python -m pip download --quiet --no-deps --dest build/peers vllm==$(1)

test-peers: install peers build/peers/server/.installed
	$(call download_vllm,$(OLDER_VLLM))
	$(BIN)/python -m pytest tests/peers

peers: $(VENV)/.tools
	$(call download_vllm,$(VLLM))

# What vLLM's own routes need in order to run.
build/peers/server/.installed: $(VENV)/.tools
	$(PIP) --upgrade --target $(@D) fastapi==0.136.3 uvicorn==0.58.0 prometheus_client==0.27.0 \
		pybase64==1.5.3
	touch $@

# `make chaos CHAOS="--seed 7 --rounds 1"` repeats one round.
CHAOS ?= --rounds 2000 --jobs 10
chaos: install
	$(BIN)/python -m tests.chaos $(CHAOS)

scale: install
	$(BIN)/python -m tests.scale

INSTALLS ?= torch==2.13.0
test-installs: install
	$(BIN)/python -m tests.installs $(INSTALLS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: install
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

install: $(VENV)/.installed

# The pin holds for this environment alone. NVIDIA's wheels for CUDA 12 and 13 install to one path,
# so ours goes in only where torch brought none.
$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0 cmake
	ls $(VENV)/lib/python*/site-packages/nvidia/nccl/lib/libnccl.so.2 >/dev/null 2>&1 \
		|| $(PIP) nvidia-nccl-cu12
	touch $@

$(VENV)/.installed: $(VENV)/.tools pyproject.toml CMakeLists.txt $(CXX_FILES)
	$(PIP) --editable '.[dev]' torch==2.13.0
	touch $@

clean:
	rm -rf $(VENV) build dist

include benchmarks/bench.mk csrc/tests/checks.mk tests/fuzz/fuzz.mk tests/torch_suite/suite.mk
include tests/engines/engines.mk tests/peers/peers.mk
