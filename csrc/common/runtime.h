// What kernels need from PyTorch, declared without its headers. ops/runtime.cpp defines it.
#pragma once

#include <cassert>
#include <cstdint>

#include "common/scalar.h"

namespace torch_ops {

[[noreturn]] void raise_index_error(const char* name, int64_t id, int64_t limit);
[[noreturn]] void raise_value_error(const char* message);

// Lets Python run the handlers of any signals that have arrived, and throws what they raise. It acts five
// times a second at most, and on the main thread only. CPU kernels reach it through check_interrupt().
void run_signal_handlers();

// The current CUDA stream of the current device.
void* current_stream();

// Checks on data: an exception on the host, and an assert, which ends the kernel, on the device.
HOST_DEVICE void check_id(const char* name, int64_t id, int64_t limit) {
#ifdef __CUDA_ARCH__
  assert(id >= 0 && id < limit && "torch_ops: an id is out of range");
#else
  if (id < 0 || id >= limit) raise_index_error(name, id, limit);
#endif
}

HOST_DEVICE void check_value(bool holds, const char* message) {
#ifdef __CUDA_ARCH__
  assert(holds && "torch_ops: invalid data; run the call on the CPU for the full message");
#else
  if (!holds) raise_value_error(message);
#endif
}

}  // namespace torch_ops
