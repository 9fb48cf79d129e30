// The row engine's inner loops on CUDA. A warp serves one example, up to 32 rows at a time: lane j owns row
// j's id and value, and all lanes share the columns, so that loads are coalesced.
#pragma once

#include "common/rows.h"
#include "cuda/launch.cuh"

namespace torch_ops {

template <class T>
__device__ Acc<T> warp_dot(const Table& table, int64_t id, const Acc<T>* x) {
  const T* row = table.row<T>(id);
  Acc<T> sum = 0;
#pragma unroll 4
  for (int64_t d = lane(); d < table.features; d += kWarp) sum += x[d] * Acc<T>(row[d * table.column_stride]);
  return warp_sum(sum);
}

// The logit of this lane's row, or 0 if its id is -1.
template <class T>
__device__ Acc<T> lane_logit(const Table& table, int64_t id, const Acc<T>* x) {
  Acc<T> logit = id < 0 ? Acc<T>(0) : table.bias_of<T>(id);
  for (unsigned owners = __ballot_sync(kAllLanes, id >= 0); owners; owners &= owners - 1) {
    const int owner = __ffs(owners) - 1;
    const Acc<T> dot = warp_dot<T>(table, __shfl_sync(kAllLanes, id, owner), x);
    if (lane() == owner) logit += dot;
  }
  return logit;
}

template <class A>
struct WeightedRow {
  int64_t id;
  A weight;
};

// The grid of a kernel that has a warp per example and calls add_lane_rows.
inline Grid row_grid(int64_t examples) {
  return {warp_each(examples).blocks, kBlock, kBlock * sizeof(WeightedRow<double>)};
}

// out = (is_first ? 0 : out) + the sum over the lanes of weight * row id
template <class T>
__device__ void add_lane_rows(const Table& table, int64_t id, Acc<T> weight, bool is_first, Acc<T>* out) {
  auto* rows = shared_memory<WeightedRow<Acc<T>>>() + (threadIdx.x - lane());
  const unsigned owners = __ballot_sync(kAllLanes, id >= 0);
  if (id >= 0) rows[__popc(owners & ((1u << lane()) - 1))] = {id, weight};
  __syncwarp();
  for (int64_t d = lane(); d < table.features; d += kWarp) {
    Acc<T> sum = is_first ? Acc<T>(0) : out[d];
#pragma unroll 4
    for (int j = 0; j < __popc(owners); ++j) {
      sum += rows[j].weight * Acc<T>(table.row<T>(rows[j].id)[d * table.column_stride]);
    }
    out[d] = sum;
  }
  __syncwarp();
}

}  // namespace torch_ops
