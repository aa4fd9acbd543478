# The host library's tests under sanitizers, and on aarch64. docs/host-library.md describes both.
.PHONY: test-sanitizers test-tsan test-asan test-aarch64

CONFIGURE_CHECK = $(BIN)/cmake -S . --log-level=WARNING -DCMAKE_RULE_MESSAGES=OFF \
	-DSTATELESS_PG_TESTS=ON -DSTATELESS_PG_WERROR=ON -DCMAKE_DISABLE_FIND_PACKAGE_Python=ON \
	-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
BUILD_CHECK = MAKEFLAGS=--no-print-directory $(BIN)/cmake --build $(1) --parallel $(shell nproc)
RUN_CHECK = $(BIN)/ctest --output-on-failure --no-tests=error --parallel $(shell nproc)

SANITIZE_tsan := thread
SANITIZE_asan := address,undefined
# gcc 12's runtimes fail at random where the kernel randomises more than 28 bits of an address.
# Some containers forbid turning that off; setarch then says so, and the tests run as they are.
FIXED_ADDRESSES = $(shell setarch -R true && echo setarch -R)

test-sanitizers: test-tsan test-asan

test-tsan test-asan: test-%: $(VENV)/.tools
	$(CONFIGURE_CHECK) -B build/$* -DCMAKE_BUILD_TYPE=None -DSTATELESS_PG_SANITIZE=$(SANITIZE_$*)
	$(call BUILD_CHECK,build/$*)
	TSAN_OPTIONS=halt_on_error=1 ASAN_OPTIONS=detect_leaks=1 UBSAN_OPTIONS=print_stacktrace=1 \
		$(FIXED_ADDRESSES) $(RUN_CHECK) --test-dir build/$*

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-aarch64: $(VENV)/.tools
	$(CONFIGURE_CHECK) -B build/aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DCMAKE_CROSSCOMPILING_EMULATOR='qemu-aarch64;-L;/usr/aarch64-linux-gnu'
	$(call BUILD_CHECK,build/aarch64)
	$(RUN_CHECK) --test-dir build/aarch64
