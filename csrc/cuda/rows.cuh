// The row engine's inner loops on CUDA. A warp serves one example, up to 32 rows at a time: lane j owns row
// j's id and value. A group of lanes shares a row's columns, 16 bytes each, so that loads are coalesced. If
// rows are short, the warp's groups take different ones, and each group has several rows in flight.
#pragma once

#include "common/rows.h"
#include "cuda/launch.cuh"

namespace torch_ops {

constexpr int kRowsInFlight = 4;

// Whether the table's rows, and `other`, which is as long as one, can be read in packs.
template <class T>
HOST_DEVICE bool has_packs(const Table& table, const void* other) {
  return table.column_stride == 1 && table.features % kPack<T> == 0 && table.row_stride % kPack<T> == 0 &&
         is_aligned(table.weight) && is_aligned(other);
}

template <int N, class T>
__device__ __forceinline__ Pack<Acc<T>, N> load_columns(const Table& table, const T* row, int64_t d) {
  return load_pack<N>(row + (N > 1 ? d : d * table.column_stride));
}

// x . this lane's row. It is undefined if the id is -1.
template <class T, int N>
__device__ Acc<T> lane_dot(const Table& table, int64_t id, const Acc<T>* x) {
  using A = Acc<T>;
  const unsigned owners = __ballot_sync(kAllLanes, id >= 0);
  if (!owners) return 0;
  // A lane without a row borrows one, so that no load hangs on a branch.
  const int64_t stand_in = __shfl_sync(kAllLanes, id, __ffs(owners) - 1);
  const int64_t own_row = id < 0 ? stand_in : id;
  const int lanes = lanes_for(table.features / N), groups = kWarp / lanes, end = kWarp - __clz(owners);
  A dot = 0;
  for (int first = 0; first < end; first += kRowsInFlight * groups) {
    const T* rows[kRowsInFlight];
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r)
      rows[r] = table.row<T>(__shfl_sync(kAllLanes, own_row, (first + r * groups + lane() / lanes) % kWarp));
    A sums[kRowsInFlight] = {};
#pragma unroll 1
    for (int64_t d = lane() % lanes * N; d < table.features; d += lanes * N) {
      const Pack<A, N> inputs = load_pack<N>(x + d);
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        const Pack<A, N> values = load_columns<N>(table, rows[r], d);
#pragma unroll
        for (int i = 0; i < N; ++i) sums[r] += inputs[i] * values[i];
      }
    }
#pragma unroll
    for (int r = 0; r < kRowsInFlight; ++r) {
      if (first + r * groups >= end) break;
      const A sum = __shfl_sync(kAllLanes, group_sum(sums[r], lanes), lane() % groups * lanes);
      if (lane() - lane() % groups == first + r * groups) dot = sum;
    }
  }
  return dot;
}

// The logit of this lane's row, or 0 if its id is -1.
template <class T>
__device__ Acc<T> lane_logit(const Table& table, int64_t id, const Acc<T>* x) {
  const Acc<T> bias = id < 0 ? Acc<T>(0) : table.bias_of<T>(id);
  const Acc<T> dot =
      has_packs<T>(table, x) ? lane_dot<T, kPack<T>>(table, id, x) : lane_dot<T, 1>(table, id, x);
  return id < 0 ? Acc<T>(0) : bias + dot;
}

// x . one row, for all lanes.
template <class T>
__device__ Acc<T> warp_dot(const Table& table, int64_t id, const Acc<T>* x) {
  const T* row = table.row<T>(id);
  Acc<T> sum = 0;
#pragma unroll 4
  for (int64_t d = lane(); d < table.features; d += kWarp) sum += x[d] * Acc<T>(row[d * table.column_stride]);
  return warp_sum(sum);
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

template <class T, int N>
__device__ void add_rows(const Table& table, const WeightedRow<Acc<T>>* rows, int count, bool is_first,
                         Acc<T>* out) {
  const int lanes = lanes_for(table.features / N), groups = kWarp / lanes, group = lane() / lanes;
  for (int64_t first = 0; first < table.features; first += lanes * N) {
    const int64_t d = first + lane() % lanes * N;
    const bool has_columns = d < table.features;
    Pack<Acc<T>, N> sum{};
    if (has_columns && group == 0 && !is_first) sum = load_pack<N>(out + d);
#pragma unroll kRowsInFlight
    for (int j = has_columns ? group : count; j < count; j += groups)
      add_scaled(sum, rows[j].weight, load_columns<N>(table, table.row<T>(rows[j].id), d));
    for (int distance = lanes; distance < kWarp && distance / lanes < count; distance *= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) sum[i] += __shfl_xor_sync(kAllLanes, sum[i], distance);
    }
    if (has_columns && group == 0) store_pack(out + d, sum);
  }
}

// out = (is_first ? 0 : out) + the sum over the lanes of weight * row id
template <class T>
__device__ void add_lane_rows(const Table& table, int64_t id, Acc<T> weight, bool is_first, Acc<T>* out) {
  auto* rows = shared_memory<WeightedRow<Acc<T>>>() + (threadIdx.x - lane());
  const unsigned owners = __ballot_sync(kAllLanes, id >= 0);
  if (id >= 0) rows[__popc(owners & ((1u << lane()) - 1))] = {id, weight};
  __syncwarp();
  if (has_packs<T>(table, out)) {
    add_rows<T, kPack<T>>(table, rows, __popc(owners), is_first, out);
  } else {
    add_rows<T, 1>(table, rows, __popc(owners), is_first, out);
  }
  __syncwarp();
}

}  // namespace torch_ops
