// Each bag gets 2**shift neighbouring lanes, which share its columns, 16 bytes each. So narrow rows share a
// warp, no index needs a division, and a sum needs no exchange between lanes.
#include "common/bag_sums.h"
#include "cuda/rows.cuh"

namespace torch_ops {
namespace {

template <class T, int N>
__global__ void sum_bags_kernel(BagSums sums, int shift) {
  using A = Acc<T>;
  const int64_t bag = global_thread() >> shift;
  if (bag >= sums.bags.count) return;
  const int64_t begin = sums.bags.begin(bag), end = sums.bags.end(bag);
  const A* weights = static_cast<const A*>(sums.weights);
  const A scale = sums.scales ? static_cast<const A*>(sums.scales)[bag] : A(1);
  for (int64_t d = (global_thread() - (bag << shift)) * N; d < sums.table.features; d += N << shift) {
    Pack<A, N> total{};
    for (int64_t first = begin; first < end; first += kRowsInFlight) {
      int64_t rows[kRowsInFlight];
      Pack<A, N> values[kRowsInFlight] = {};
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) rows[r] = first + r < end ? sums.rows[first + r] : -1;
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r) {
        if (rows[r] >= 0) values[r] = load_pack<N>(sums.table.row<T>(rows[r]) + d);
      }
#pragma unroll
      for (int r = 0; r < kRowsInFlight; ++r)
        add_scaled(total, weights && rows[r] >= 0 ? weights[first + r] : A(1), values[r]);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] *= scale;
    store_pack(static_cast<T*>(sums.output) + bag * sums.table.features + d, total);
  }
}

}  // namespace

void sum_bags(const BagSums& sums) {
  dispatch(sums.table.dtype, [&]<class T>() {
    dispatch_pack<T>(has_packs<T>(sums.table, sums.output), [&]<int N>() {
      const int shift = bits_for(lanes_for(sums.table.features / N));
      launch(sum_bags_kernel<T, N>, thread_each(sums.bags.count << shift), sums, shift);
    });
  });
}

}  // namespace torch_ops
