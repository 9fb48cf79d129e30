#include "common/in_batch_candidates.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

constexpr int kMaskRows = 16;  // that one thread writes a column of

// One block.
__global__ void count_targets_kernel(InBatch batch) {
  int64_t targets = 0, examples = 0;
  for (int64_t n = threadIdx.x; n < batch.examples; n += kBlock) {
    const int64_t count = batch.counted_targets(n);
    targets += count;
    examples += count > 0;
  }
  int64_t* by_warp = shared_memory<int64_t>();  // (warps, 2)
  targets = warp_sum(targets);
  examples = warp_sum(examples);
  if (lane() == 0) {
    by_warp[threadIdx.x / kWarp * 2] = targets;
    by_warp[threadIdx.x / kWarp * 2 + 1] = examples;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kBlock / kWarp; ++warp) {
    targets += by_warp[2 * warp];
    examples += by_warp[2 * warp + 1];
  }
  batch.set_log_others(targets, examples);
}

__global__ void in_batch_candidates_kernel(InBatch batch) {
  const int64_t first = global_thread() / batch.width() * kMaskRows, j = global_thread() % batch.width();
  const bool is_negative = batch.is_negative(j);
  for (int64_t n = first; n < first + kMaskRows; ++n) {
    if (n < batch.lists) batch.fill(n, j);
    const bool is_own = j >= n * batch.slots && j < (n + 1) * batch.slots;
    if (n < batch.examples) batch.mask[n * batch.width() + j] = is_negative && !is_own;
  }
}

}  // namespace

void in_batch_candidates(const InBatch& batch) {
  launch(count_targets_kernel, {1, kBlock, kBlock / kWarp * 2 * sizeof(int64_t)}, batch);
  const int64_t groups = ceil_div(std::max(batch.examples, batch.lists), kMaskRows);
  launch(in_batch_candidates_kernel, thread_each(groups * batch.width()), batch);
}

}  // namespace torch_ops
