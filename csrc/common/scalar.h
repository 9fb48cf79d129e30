// The element types that kernels see. Nothing here needs PyTorch's tensors.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#define HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace torch_ops {

// Both convert to float implicitly, and from it explicitly, rounding to nearest even.
#ifdef __CUDACC__
using Half = __half;
using BFloat16 = __nv_bfloat16;
#else
using Half = c10::Half;
using BFloat16 = c10::BFloat16;
#endif

enum class Dtype { float32, float64, bfloat16, float16 };

// The type in which values of type T are summed.
template <class T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body.template operator()<T>()`, as in dispatch(dtype, [&]<class T>() { ... }).
template <class Body>
void dispatch(Dtype dtype, Body&& body) {
  switch (dtype) {
    case Dtype::float32:
      return body.template operator()<float>();
    case Dtype::float64:
      return body.template operator()<double>();
    case Dtype::bfloat16:
      return body.template operator()<BFloat16>();
    case Dtype::float16:
      return body.template operator()<Half>();
  }
}

// The same with Acc<T>, for kernels that never see a half.
template <class Body>
void dispatch_accumulator(Dtype dtype, Body&& body) {
  if (dtype == Dtype::float64) return body.template operator()<double>();
  return body.template operator()<float>();
}

HOST_DEVICE constexpr int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

}  // namespace torch_ops
