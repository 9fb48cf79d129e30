// Runs loops on PyTorch's own thread pool, through its stable C interface, so the build needs no OpenMP.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "common/runtime.h"

namespace torch_ops {

inline int64_t thread_count() {
  uint32_t count = 1;
  torch_get_num_threads(&count);
  return count;
}

// How many items of `cost` element operations each are worth waking a thread for.
inline int64_t grain_for(int64_t cost) { return ceil_div(65536, std::max<int64_t>(cost, 1)); }

// Calls body(begin, end) on contiguous parts of [0, count): one a thread, and about `grain` items or more.
// The parts depend only on the arguments and the thread count. An exception in one reaches the caller.
template <class Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  if (count <= 0) return;
  struct Loop {
    const Body& body;
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  } loop{body};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    auto& loop = *static_cast<Loop*>(context);
    try {
      loop.body(begin, end);
    } catch (...) {
      if (!loop.failed.exchange(true)) loop.error = std::current_exception();
    }
  };
  if (count <= grain) {
    run(0, count, &loop);
  } else {
    torch_parallel_for(0, count, grain, run, &loop);
  }
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace torch_ops
