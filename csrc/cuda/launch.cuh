// Launches, shared memory and warp reductions.
//
// Kernels use these in place of <<< >>> and __shared__, so that the tests can run the same source on the
// CPU: there, tests/emulation/cuda_emulator.h stands in for the parts under __CUDACC__.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "common/math.h"
#include "common/runtime.h"

namespace torch_ops {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFu;
constexpr int kBlock = 256;

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

#ifdef __CUDACC__

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// The most dynamic shared memory that one block may ask for on the current device.
inline size_t max_shared_bytes() {
  int device, bytes;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return bytes;
}

// Runs on PyTorch's current stream. An empty grid does nothing.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Arguments... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::length_error("torch_ops: the input is too large for one CUDA grid");
  if (grid.shared_bytes > 48 * 1024) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes()));
  }
  kernel<<<grid.blocks, grid.threads, grid.shared_bytes, cudaStream_t(current_stream())>>>(arguments...);
  check_cuda(cudaGetLastError());
}

// The block's Grid::shared_bytes, aligned to 16.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return reinterpret_cast<T*>(bytes);
}

#else

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Arguments... arguments) {
  emulate(kernel, grid, arguments...);
}

#endif

// One thread, or one warp, for each of `count` items. The last block has some to spare.
inline Grid thread_each(int64_t count) { return {ceil_div(count, kBlock), kBlock}; }
inline Grid warp_each(int64_t count) { return thread_each(count * kWarp); }

__device__ __forceinline__ int64_t global_thread() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ __forceinline__ int64_t global_warp() { return global_thread() / kWarp; }
__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }

// All 32 lanes must call these, and all get the same result.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

template <class T>
__device__ __forceinline__ T warp_max(T value) {
  return warp_reduce(value, [](T a, T b) { return a > b || a != a ? a : b; });
}

}  // namespace torch_ops
