// The functions of CUDA's driver and of NCCL that the fast path calls by address.
#include <stdint.h>

struct Word {
  uint32_t value;
  void* stream;  // that wrote it last
};

int capture_status;
int write_result;

int write_value(void* stream, struct Word* word, uint32_t value, unsigned flags) {
  if (write_result == 0) *word = (struct Word){value, stream};
  return write_result;
}

int is_capturing(void* stream, int* status) {
  *status = capture_status;
  return 0;
}

int enqueue_nothing(void) { return 0; }
