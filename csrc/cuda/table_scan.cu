// All that a loss does to a chunk of products, between ATen's matrix products. A block has one example.
#include "common/table_scan.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

constexpr int kMostThreads = 512, kMostWarps = kMostThreads / kWarp;

// All threads of the block must call this, and all get the same result.
template <class A, class Combine>
__device__ A block_reduce(A value, Combine combine) {
  A* partial = shared_memory<A>();  // (kMostWarps,)
  value = warp_reduce(value, combine);
  __syncthreads();
  if (lane() == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = partial[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, partial[warp]);
  return value;
}

// Threads take the products N at a time.
template <class W, int N, class A = Acc<W>>
__global__ void __launch_bounds__(kMostThreads)
    chunk_sums_kernel(Logits logits, SumRequest request, Chunk chunk) {
  const int64_t n = blockIdx.x, first = chunk.first, count = chunk.count;
  A* const products = static_cast<A*>(chunk.products) + n * count;
  const A *biases = static_cast<const A*>(logits.bias),
          *class_weights = static_cast<const A*>(request.class_weights);
  const A scale = logits.scale_of<A>(n), softcap = logits.softcap, gain = chunk.gain;
  const auto logit_of = [&](int64_t j, A product) {
    const A bias = biases ? biases[first + j] : A(0), logit = product * scale + bias;
    if (product == -INFINITY) return product;  // It was removed.
    return softcap == 0 ? logit : capped(logit, bias, softcap);
  };
  const auto is_here = [&](int64_t id) { return id >= first && id < first + count; };

  const int64_t* ids = request.ids + n * request.width;
  for (int64_t i = threadIdx.x; i < request.width; i += blockDim.x) {
    static_cast<A*>(request.picked)[n * request.width + i] =
        is_here(ids[i]) ? logit_of(ids[i] - first, products[ids[i] - first]) : A(0);
  }
  __syncthreads();
  for (int64_t i = threadIdx.x; i < request.width + logits.excluded; i += blockDim.x) {
    const int64_t id = i < request.width ? ids[i] : logits.excluded_by(n)[i - request.width];
    if (is_here(id)) products[id - first] = -INFINITY;
  }
  __syncthreads();

  const Wanted wanted = request.wanted, summed = request.upstream ? Wanted{} : wanted;
  const int64_t begin = threadIdx.x * N, step = blockDim.x * N;
  UpstreamSums<A> upstream{};
  if (request.upstream) upstream = static_cast<const UpstreamSums<A>*>(request.upstream)[n];
  A peak = request.upstream ? 0 : A(kInside);
  if (summed.log_sum) {
    for (int64_t j = begin; j < count; j += step) {
      const Pack<A, N> pack = load_pack<N>(products + j);
#pragma unroll
      for (int i = 0; i < N; ++i) peak = std::fmax(peak, logit_of(j + i, pack[i]));
    }
    peak = block_reduce(peak, [](A a, A b) { return a > b ? a : b; });
  }
  W* const weights = chunk.weights ? static_cast<W*>(chunk.weights) + n * chunk.weights_stride : nullptr;
  RunningSums<A> own, total;
  for (int64_t j = begin; j < count; j += step) {
    Pack<A, N> pack = load_pack<N>(products + j);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const A logit = logit_of(j + i, pack[i]),
              class_weight = class_weights ? class_weights[first + j + i] : A(1);
      const A gap = logit - (request.upstream ? upstream.log_sum : peak), power = math::exp(gap);
      own.add(logit, gap, power, class_weight, summed);
      const A weight =
          request.upstream ? upstream.grad_logit(logit, gap, power, class_weight, wanted) : power;
      pack[i] = gain * (softcap == 0 ? weight : weight * cap_slope(logit, softcap));
    }
    if (weights) store_pack(weights + j, pack);
  }
  total.merge(own, summed, [](A value) { return block_reduce(value, [](A a, A b) { return a + b; }); });
  if (threadIdx.x != 0) return;
  static_cast<TableSums<A>*>(request.sums)[n] = total.results(peak, summed);
  static_cast<A*>(chunk.peaks)[n] = peak;
}

}  // namespace

void chunk_sums(const Logits& logits, const SumRequest& request, Chunk chunk) {
  const int threads = kWarp * std::clamp<int64_t>(chunk.count / (16 * kWarp), 1, kMostWarps);
  dispatch(chunk.weights_dtype, [&]<class W>() {
    constexpr int kWide = kPack<Acc<W>>;
    const bool is_wide = chunk.count % kWide == 0 && chunk.weights_stride % kWide == 0 &&
                         is_aligned(chunk.products) && is_aligned(chunk.weights);
    dispatch_pack<Acc<W>>(is_wide, [&]<int N>() {
      launch(chunk_sums_kernel<W, N>, {logits.examples, threads, kMostWarps * sizeof(Acc<W>)}, logits,
             request, chunk);
    });
  });
}

}  // namespace torch_ops
