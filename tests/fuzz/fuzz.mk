# `make fuzz FUZZ_SECONDS=600 FUZZ_TARGETS=codec`. Runs add to one corpus, in build/fuzz.
FUZZ_TARGETS ?= codec server member object_store manifests monitoring
FUZZ_SECONDS ?= 60

.PHONY: fuzz

fuzz: install build/fuzz/tools/.installed
	for target in $(FUZZ_TARGETS); do \
		PYTHONPATH=build/fuzz/tools $(BIN)/python -m tests.fuzz $$target --seconds $(FUZZ_SECONDS) \
			|| exit; \
	done

build/fuzz/tools/.installed: $(VENV)/.tools
	$(PIP) --upgrade --target $(@D) atheris==3.0.0
	touch $@
