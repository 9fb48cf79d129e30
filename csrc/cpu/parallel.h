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

// Whether a part of the outermost parallel_for that this thread works for has thrown. Null outside of one.
inline thread_local const std::atomic<bool>* loop_has_failed = nullptr;

// Throws if the user has pressed Ctrl-C, or if another part of the loop has thrown. It takes about 30 ns. A
// loop that can run for a second calls it on every thread, unless stopping would leave an input half updated.
inline void check_interrupt() {
  struct Abandoned {};  // parallel_for reports the first exception, which is never this one.
  if (loop_has_failed && loop_has_failed->load(std::memory_order_relaxed)) throw Abandoned{};
  run_signal_handlers();
}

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
    const bool is_outermost = !loop_has_failed;
    if (is_outermost) loop_has_failed = &loop.failed;
    try {
      loop.body(begin, end);
    } catch (...) {
      if (!loop.failed.exchange(true)) loop.error = std::current_exception();
    }
    if (is_outermost) loop_has_failed = nullptr;
  };
  if (count <= grain) {
    run(0, count, &loop);
  } else {
    torch_parallel_for(0, count, grain, run, &loop);
  }
  if (loop.error) std::rethrow_exception(loop.error);
}

}  // namespace torch_ops
