#include "common/losses.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

constexpr int kReduceThreads = 512, kReduceWarps = kReduceThreads / kWarp;

// One block, so that the order of the sum is fixed.
template <class A>
__global__ void reduce_losses_kernel(int64_t examples, Reduction reduction, const A* sample_weight, A* losses,
                                     A* grad_losses, A* total) {
  double sum = 0, counted = 0;
  for (int64_t n = threadIdx.x; n < examples; n += kReduceThreads) {
    counted += grad_losses[n];
    if (sample_weight && grad_losses[n] != 0) {
      grad_losses[n] = sample_weight[n];
      losses[n] *= sample_weight[n];
    }
    sum += losses[n];
  }
  if (reduction == Reduction::none) return;
  double* partial = shared_memory<double>();  // (2, kReduceWarps)
  const double warp_total = warp_sum(sum), warp_counted = warp_sum(counted);
  if (lane() == 0) {
    partial[threadIdx.x / kWarp] = warp_total;
    partial[kReduceWarps + threadIdx.x / kWarp] = warp_counted;
  }
  __syncthreads();
  sum = warp_sum(lane() < kReduceWarps ? partial[lane()] : 0.0);
  counted = warp_sum(lane() < kReduceWarps ? partial[kReduceWarps + lane()] : 0.0);
  const double factor = reduction == Reduction::mean && counted > 0 ? 1 / counted : 1;
  if (threadIdx.x == 0) *total = sum * factor;
  for (int64_t n = threadIdx.x; n < examples; n += kReduceThreads) grad_losses[n] *= A(factor);
}

template <class T, int N, class A = Acc<T>>
__global__ void scale_rows_kernel(Upstream upstream, int64_t features, const A* rows, T* scaled, A* scales) {
  const int64_t n = global_warp();
  if (n >= upstream.examples) return;
  const A scale = upstream.scale<A>(n);
  if (scales && lane() == 0) scales[n] = scale;
  for (int64_t at = n * features + lane() * N; at < (n + 1) * features; at += kWarp * N) {
    Pack<A, N> values{};
    if (scale != 0) add_scaled(values, scale, load_pack<N>(rows + at));
    store_pack(scaled + at, values);
  }
}

}  // namespace

void reduce_losses(Dtype dtype, int64_t examples, Reduction reduction, const void* sample_weight,
                   void* losses, void* grad_losses, void* total) {
  if (reduction == Reduction::none && !sample_weight) return;
  dispatch_accumulator(dtype, [&]<class A>() {
    launch(reduce_losses_kernel<A>, {1, kReduceThreads, 2 * kReduceWarps * sizeof(double)}, examples,
           reduction, static_cast<const A*>(sample_weight), static_cast<A*>(losses),
           static_cast<A*>(grad_losses), static_cast<A*>(total));
  });
}

void scale_rows(Dtype dtype, Upstream upstream, int64_t features, const void* rows, void* scaled,
                void* scales) {
  dispatch(dtype, [&]<class T>() {
    using A = Acc<T>;
    dispatch_pack<T>(features % kPack<T> == 0 && is_aligned(rows) && is_aligned(scaled), [&]<int N>() {
      launch(scale_rows_kernel<T, N>, warp_each(upstream.examples), upstream, features,
             static_cast<const A*>(rows), static_cast<T*>(scaled), static_cast<A*>(scales));
    });
  });
}

}  // namespace torch_ops
