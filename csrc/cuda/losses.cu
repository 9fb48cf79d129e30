#include "common/losses.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

constexpr int kReduceThreads = 512, kReduceWarps = kReduceThreads / kWarp;

// One block, so that the order of the sum is fixed.
template <class A>
__global__ void reduce_losses_kernel(int64_t examples, Reduction reduction, const A* sample_weight, A* losses,
                                     A* shares, A* total) {
  double sum = 0, counted = 0;
  for (int64_t n = threadIdx.x; n < examples; n += kReduceThreads) {
    counted += shares[n];
    if (sample_weight && shares[n] != 0) losses[n] *= shares[n] = sample_weight[n];
    sum += losses[n];
  }
  if (reduction == Reduction::none) return;
  double* partial = shared_memory<double>();  // (2, kReduceWarps)
  sum = warp_sum(sum), counted = warp_sum(counted);
  if (lane() == 0) partial[threadIdx.x / kWarp] = sum, partial[kReduceWarps + threadIdx.x / kWarp] = counted;
  __syncthreads();
  sum = counted = 0;
  for (int warp = 0; warp < kReduceWarps; ++warp)
    sum += partial[warp], counted += partial[kReduceWarps + warp];
  const double factor = reduction == Reduction::mean && counted > 0 ? 1 / counted : 1;
  if (threadIdx.x == 0) *total = sum * factor;
  for (int64_t n = threadIdx.x; n < examples; n += kReduceThreads) shares[n] *= A(factor);
}

template <class A>
__global__ void scale_rows_kernel(Upstream upstream, int64_t features, const A* rows, A* scaled, A* scales) {
  const int64_t n = global_warp();
  if (n >= upstream.examples) return;
  const A scale = upstream.scale<A>(n);
  if (lane() == 0) scales[n] = scale;
  for (int64_t at = n * features + lane(); at < (n + 1) * features; at += kWarp) {
    scaled[at] = scale == 0 ? A(0) : scale * rows[at];
  }
}

}  // namespace

void reduce_losses(Dtype dtype, int64_t examples, Reduction reduction, const void* sample_weight,
                   void* losses, void* shares, void* total) {
  if (reduction == Reduction::none && !sample_weight) return;
  dispatch_accumulator(dtype, [&]<class A>() {
    launch(reduce_losses_kernel<A>, {1, kReduceThreads, 2 * kReduceWarps * sizeof(double)}, examples,
           reduction, static_cast<const A*>(sample_weight), static_cast<A*>(losses), static_cast<A*>(shares),
           static_cast<A*>(total));
  });
}

void scale_rows(Dtype dtype, Upstream upstream, int64_t features, const void* rows, void* scaled,
                void* scales) {
  dispatch_accumulator(dtype, [&]<class A>() {
    launch(scale_rows_kernel<A>, warp_each(upstream.examples), upstream, features,
           static_cast<const A*>(rows), static_cast<A*>(scaled), static_cast<A*>(scales));
  });
}

}  // namespace torch_ops
