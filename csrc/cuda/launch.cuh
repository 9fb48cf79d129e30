// Launches, shared memory, wide loads and warp reductions.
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

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// The most dynamic shared memory that one block may ask for on the current device.
inline size_t max_shared_bytes() { return device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin); }
inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

inline void zero_bytes(void* target, size_t bytes) {
  if (bytes) check_cuda(cudaMemsetAsync(target, 0, bytes, cudaStream_t(current_stream())));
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

// A thread reaches the memory's bandwidth only by loading 16 bytes at a time, as a pack of kPack<T> elements.
// Kernels take the pack's length N as a template argument, which is 1 where strides or alignment rule that
// out.
template <class T>
constexpr int kPack = 16 / sizeof(T);

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T values[N];

  HOST_DEVICE T& operator[](int i) { return values[i]; }
  HOST_DEVICE const T& operator[](int i) const { return values[i]; }
};

HOST_DEVICE bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

// Calls `body.template operator()<N>()`.
template <class T, class Body>
void dispatch_pack(bool is_wide, Body&& body) {
  if (is_wide) return body.template operator()<kPack<T>>();
  return body.template operator()<1>();
}

template <int N, class T>
HOST_DEVICE Pack<Acc<T>, N> load_pack(const T* source) {
  const Pack<T, N> narrow = *reinterpret_cast<const Pack<T, N>*>(source);
  Pack<Acc<T>, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack[i] = Acc<T>(narrow[i]);
  return pack;
}

template <class T, int N>
HOST_DEVICE void store_pack(T* target, const Pack<Acc<T>, N>& pack) {
  Pack<T, N> narrow;
#pragma unroll
  for (int i = 0; i < N; ++i) narrow[i] = T(pack[i]);
  *reinterpret_cast<Pack<T, N>*>(target) = narrow;
}

// sum += weight * pack
template <class A, int N>
HOST_DEVICE void add_scaled(Pack<A, N>& sum, A weight, const Pack<A, N>& pack) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum[i] += weight * pack[i];
}

// How many neighbouring lanes share a row of so many packs: a power of two, and at most a warp.
HOST_DEVICE int lanes_for(int64_t packs) {
  int lanes = 1;
  while (lanes < kWarp && lanes < packs) lanes *= 2;
  return lanes;
}

// All 32 lanes must call these. Each group of `lanes` neighbours gets one result.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine, int lanes = kWarp) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <class T>
__device__ __forceinline__ T group_sum(T value, int lanes) {
  return warp_reduce(value, [](T a, T b) { return a + b; }, lanes);
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
  return group_sum(value, kWarp);
}

template <class T>
__device__ __forceinline__ T warp_max(T value) {
  return warp_reduce(value, [](T a, T b) { return a > b || a != a ? a : b; });
}

}  // namespace torch_ops
