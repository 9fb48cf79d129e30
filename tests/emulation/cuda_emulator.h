// Lets a C++ compiler build csrc/cuda/ and run it on the CPU, with each CUDA thread as a fiber.
//
// A warp runs as far ahead as barriers allow before the next one starts, and so does a lane within its
// warp. TORCH_OPS_LANE_ORDER (forward, reverse or shuffled) says who goes first, so a missing barrier gives
// a wrong result in at least one order. Shared memory is a heap block of the exact size, filled with NaN.
// If TORCH_OPS_LAUNCH_LOG names a file, each launch adds a line to it: the kernel's address, blocks and
// threads.
#pragma once

#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <cstdio>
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

using Context = void* [5];  // for __builtin_setjmp

struct Fiber {
  static constexpr size_t kStackBytes = 64 << 10;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Context context;
  bool is_parked = false;  // whether it has ended a kernel, and waits for the next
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
  Context scheduler;
  Stack scheduler_stack;
};

inline Block& block() {
  static thread_local Block instance;
  return instance;
}

#ifndef __SANITIZE_ADDRESS__
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

// The compiler's own jumps save no signal mask, so a switch costs no system call.
[[gnu::noinline, gnu::no_sanitize_address]] inline void jump(Context& to, ucontext_t* first_time) {
  if (first_time) setcontext(first_time);
  __builtin_longjmp(to, 1);
}

// AddressSanitizer must be told when the stack changes.
[[gnu::noinline, gnu::no_sanitize_address]] inline void switch_context(Context& from, Context& to,
                                                                       Stack stack,
                                                                       ucontext_t* first_time = nullptr) {
  if (!__builtin_setjmp(from)) {
    __sanitizer_start_switch_fiber(nullptr, stack.bottom, stack.size);
    jump(to, first_time);
  }
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

inline void wait(State state) {
  Block& own = block();
  Fiber& fiber = own.fibers[threadIdx.x];
  fiber.state = state;
  switch_context(fiber.context, own.scheduler, own.scheduler_stack);
}

inline void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &block().scheduler_stack.bottom, &block().scheduler_stack.size);
  for (;;) {
    block().fibers[threadIdx.x].is_parked = true;
    wait(State::done);
    block().fibers[threadIdx.x].is_parked = false;
    try {
      block().body(block().argument);
    } catch (...) {  // Stands for a device-side assert.
      block().error = std::current_exception();
    }
  }
}

// For a new fiber, and one that an error left in the middle of a kernel.
inline void park(Fiber& fiber) {
  ASAN_UNPOISON_MEMORY_REGION(fiber.stack.get(), Fiber::kStackBytes);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack.get(), 0, Fiber::kStackBytes};
  start.uc_link = nullptr;
  makecontext(&start, fiber_main, 0);
  switch_context(block().scheduler, fiber.context, {fiber.stack.get(), Fiber::kStackBytes}, &start);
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
      switch_context(block().scheduler, lanes[lane].context, {lanes[lane].stack.get(), Fiber::kStackBytes});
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
    threadIdx.x = fiber - first;
    if (!fiber->is_parked) park(*fiber);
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

// The address is the offset into the library, as its symbol table has it. It is 0 for a memset.
inline void log_launch(void* kernel, int64_t blocks, int threads) {
  const char* path = std::getenv("TORCH_OPS_LAUNCH_LOG");
  if (!path) return;
  Dl_info library{};
  if (kernel) dladdr(kernel, &library);
  FILE* log = std::fopen(path, "a");
  std::fprintf(log, "%tx %ld %d\n", static_cast<char*>(kernel) - static_cast<char*>(library.dli_fbase),
               long(blocks), threads);
  std::fclose(log);
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::State::at_block_barrier); }
inline void __syncwarp() { emulator::wait(emulator::State::at_warp_barrier); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }

// Integers only: the order of a floating-point sum must not depend on the order of threads.
template <std::integral T>
T atomicAdd(T* target, T value) {
  return std::exchange(*target, *target + value);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return emulator::exchange(mask, value)(lane);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

// The lanes that posted `wanted`.
template <class T>
unsigned lanes_with(unsigned mask, T value, T wanted) {
  const auto value_of = emulator::exchange(mask, value);
  unsigned lanes = 0;
  for (unsigned lane = 0; lane < 32; ++lane) lanes |= unsigned(value_of(lane) == wanted) << lane;
  return lanes;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) { return lanes_with(mask, vote, true); }
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline unsigned __match_any_sync(unsigned mask, unsigned value) { return lanes_with(mask, value, value); }

namespace torch_ops {

inline size_t max_shared_bytes() { return 163 << 10; }  // An A100's.
inline int multiprocessor_count() { return 4; }

inline void zero_bytes(void* target, size_t bytes) {
  if (!bytes) return;
  emulator::log_launch(nullptr, 0, 0);
  std::memset(target, 0, bytes);
}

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
  if (grid.blocks) emulator::log_launch(reinterpret_cast<void*>(kernel), grid.blocks, grid.threads);
  gridDim.x = grid.blocks;
  blockDim.x = grid.threads;
  for (unsigned i = 0; i < gridDim.x; ++i) {
    blockIdx.x = emulator::in_order(i, gridDim.x);
    emulator::run_block(grid.shared_bytes);
  }
}

}  // namespace torch_ops
