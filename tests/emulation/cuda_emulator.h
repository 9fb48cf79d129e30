// Lets a C++ compiler build csrc/cuda/ and run it on the CPU, with each CUDA thread as a fiber.
//
// A warp runs as far ahead as barriers allow before the next one starts, and so does a lane within its
// warp. TORCH_OPS_LANE_ORDER (forward, reverse or shuffled) says who goes first, so a missing barrier gives
// a wrong result in at least one order. Shared memory is a heap block of the exact size, filled with NaN.
#pragma once

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct Index {
  unsigned x;
};
inline thread_local Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum class State { ready, at_warp_barrier, at_block_barrier, done };

struct Stack {
  const void* bottom;
  size_t size;
};

struct Fiber {
  static constexpr size_t kStackBytes = 64 << 10;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  ucontext_t context;
  State state;
  unsigned exchanges;
  uint64_t posted[2];  // Two slots, since a lane may post its next value before all have read the last.
};

struct Block {
  std::vector<Fiber> fibers{1024};
  std::vector<unsigned char> shared;
  void (*body)(void*);
  void* argument;
  std::string_view order;
  std::exception_ptr error;
  ucontext_t scheduler;
  Stack scheduler_stack;
};

inline Block& block() {
  static thread_local Block instance;
  return instance;
}

// AddressSanitizer must be told when the stack changes.
inline void switch_context(ucontext_t* from, ucontext_t* to, [[maybe_unused]] Stack stack) {
  volatile bool resumed = false;
  getcontext(from);
#ifdef __SANITIZE_ADDRESS__
  resumed ? __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr)
          : __sanitizer_start_switch_fiber(nullptr, stack.bottom, stack.size);
#endif
  if (resumed) return;
  resumed = true;
  setcontext(to);
}

inline void wait(State state) {
  Fiber& fiber = block().fibers[threadIdx.x];
  fiber.state = state;
  switch_context(&fiber.context, &block().scheduler, block().scheduler_stack);
}

inline void fiber_main() {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, &block().scheduler_stack.bottom, &block().scheduler_stack.size);
#endif
  try {
    block().body(block().argument);
  } catch (...) {  // Stands for a device-side assert.
    block().error = std::current_exception();
  }
  wait(State::done);
}

// The position of the i-th of `count` to run.
inline unsigned in_order(unsigned i, unsigned count) {
  constexpr uint64_t kPrime = 1000003;
  if (block().order == "shuffled") return (i * kPrime + count / 3) % count;
  return block().order == "reverse" ? count - 1 - i : i;
}

// Runs a warp until each of its lanes has ended or waits for the block.
inline void run_warp(unsigned warp) {
  Fiber* lanes = &block().fibers[32 * warp];
  for (;;) {
    for (unsigned i = 0; i < 32; ++i) {
      const unsigned lane = in_order(i, 32);
      if (lanes[lane].state != State::ready) continue;
      threadIdx.x = 32 * warp + lane;
      switch_context(&block().scheduler, &lanes[lane].context, {lanes[lane].stack.get(), Fiber::kStackBytes});
      if (block().error) std::rethrow_exception(std::exchange(block().error, nullptr));
    }
    const auto waiting =
        std::count_if(lanes, lanes + 32, [](auto& f) { return f.state == State::at_warp_barrier; });
    if (waiting == 0) return;
    if (waiting != 32) throw std::logic_error("emulated CUDA: not all lanes reached a warp operation");
    for (int lane = 0; lane < 32; ++lane) lanes[lane].state = State::ready;
  }
}

inline void run_block(size_t shared_bytes) {
  block().shared = std::vector<unsigned char>(shared_bytes, 0xFF);
  Fiber *const first = block().fibers.data(), *const last = first + blockDim.x;
  for (Fiber* fiber = first; fiber < last; ++fiber) {
    ASAN_UNPOISON_MEMORY_REGION(fiber->stack.get(), Fiber::kStackBytes);
    getcontext(&fiber->context);
    fiber->context.uc_stack = {fiber->stack.get(), 0, Fiber::kStackBytes};
    makecontext(&fiber->context, fiber_main, 0);
    fiber->exchanges = 0;
  }
  for (;;) {
    for (Fiber* fiber = first; fiber < last; ++fiber) fiber->state = State::ready;
    for (unsigned i = 0; i < blockDim.x / 32; ++i) run_warp(in_order(i, blockDim.x / 32));
    const auto done = std::count_if(first, last, [](auto& fiber) { return fiber.state == State::done; });
    if (done == blockDim.x) return;
    if (done) throw std::logic_error("emulated CUDA: not all threads reached __syncthreads()");
  }
}

// Posts `value` and waits for the warp. Returns a function that reads what any lane posted.
template <class T>
auto exchange(unsigned mask, T value) {
  if (mask != 0xFFFFFFFFu) throw std::logic_error("emulated CUDA: only full warp masks are supported");
  Fiber* lanes = &block().fibers[threadIdx.x / 32 * 32];
  const unsigned slot = lanes[threadIdx.x % 32].exchanges++ % 2;
  std::memcpy(&lanes[threadIdx.x % 32].posted[slot], &value, sizeof(T));
  wait(State::at_warp_barrier);
  return [=](unsigned lane) {
    T result;
    std::memcpy(&result, &lanes[lane % 32].posted[slot], sizeof(T));
    return result;
  };
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::State::at_block_barrier); }
inline void __syncwarp() { emulator::wait(emulator::State::at_warp_barrier); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return emulator::exchange(mask, value)(lane);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const auto vote_of = emulator::exchange(mask, vote);
  unsigned votes = 0;
  for (unsigned lane = 0; lane < 32; ++lane) votes |= unsigned(vote_of(lane)) << lane;
  return votes;
}

namespace torch_ops {

inline size_t max_shared_bytes() { return 163 << 10; }  // An A100's.

template <class T>
T* shared_memory() {
  return reinterpret_cast<T*>(emulator::block().shared.data());
}

template <class Grid, class... Parameters, class... Arguments>
void emulate(void (*kernel)(Parameters...), Grid grid, Arguments... arguments) {
  if (grid.threads < 32 || grid.threads > 1024 || grid.threads % 32 ||
      grid.shared_bytes > max_shared_bytes()) {
    throw std::logic_error("emulated CUDA: invalid launch configuration");
  }
  const char* order = std::getenv("TORCH_OPS_LANE_ORDER");
  emulator::block().order = order ? order : "forward";
  auto body = [&] { kernel(arguments...); };
  emulator::block().argument = &body;
  emulator::block().body = [](void* argument) { (*static_cast<decltype(body)*>(argument))(); };
  gridDim.x = grid.blocks, blockDim.x = grid.threads;
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx.x = emulator::in_order(i, gridDim.x);
    emulator::run_block(grid.shared_bytes);
  }
}

}  // namespace torch_ops
