// One block takes the whole batch, so that barriers order the passes. Copies of a class store the same
// decayed count, and then add to it as integers, so the result does not depend on their order.
#include "common/count_classes.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

__device__ void add_atomically(uint64_t* sum, uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(sum), static_cast<unsigned long long>(value));
}

__global__ void __launch_bounds__(1024) count_classes_kernel(ClassCounts counts, CountedBatch batch) {
  const auto for_each_target = [&](auto body) {
    for (int64_t i = threadIdx.x; i < batch.size; i += blockDim.x) {
      if (batch.is_counted(i)) body(i, batch.target[i]);
    }
  };
  const uint64_t step = *counts.steps + 1;
  for_each_target([&](int64_t i, int64_t id) {
    check_id("target", id, counts.classes);
    batch.scratch[i] = counts.count_at(id, step);
  });
  __syncthreads();

  if (threadIdx.x == 0) {
    *counts.steps = step;
    *counts.total = counts.decayed(*counts.total, 1);
  }
  for_each_target([&](int64_t i, int64_t id) {
    counts.counts[id] = batch.scratch[i];
    counts.last_steps[id] = step;
  });
  __syncthreads();

  int64_t counted = 0;
  for_each_target([&](int64_t, int64_t id) {
    add_atomically(counts.counts + id, ClassCounts::kOne);
    ++counted;
  });
  counted = warp_sum(counted);
  if (lane() == 0) add_atomically(counts.total, counted * ClassCounts::kOne);
  __syncthreads();

  for (int64_t i = threadIdx.x; i < batch.size; i += blockDim.x)
    batch.log_frequencies[i] = batch.is_counted(i) ? counts.log_frequency(batch.target[i]) : 0;
}

}  // namespace

void count_classes(ClassCounts counts, CountedBatch batch) {
  launch(count_classes_kernel, {1, batch.size > kBlock ? 1024 : kBlock}, counts, batch);
}

}  // namespace torch_ops
