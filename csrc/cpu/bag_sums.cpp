// A bag's sum stays in registers, while the rows of later terms are on their way from memory.
#include "cpu/bag_sums.h"

#include "vectors/simd.h"

#include <array>

namespace torch_ops {
namespace {

constexpr int kLinesAhead = 64;
constexpr int64_t kCachedBytes = 1 << 19;  // Such a table needs no prefetching.

// The columns from `offset` on, in Vectors registers, of which the last has `lanes` in use.
template <class T, int Vectors>
void sum_columns(const BagSums sums, int64_t begin, int64_t end, int64_t offset, int lanes) {
  using A = Acc<T>;
  constexpr int kLanes = simd::kLanes<A>;
  constexpr int kLines = (Vectors * kLanes * sizeof(T) + 63) / 64, kAhead = kLinesAhead / kLines;
  const T* table = sums.table.row<T>(0) + offset;
  const int64_t stride = sums.table.row_stride, last_column = (Vectors - 1) * kLanes + lanes - 1;
  const A *weights = static_cast<const A*>(sums.weights), *scales = static_cast<const A*>(sums.scales);
  const bool is_cached = sums.table.rows * stride * int64_t(sizeof(T)) <= kCachedBytes;
  const bool straddles = (reinterpret_cast<uintptr_t>(table) | stride * sizeof(T)) % 64;
  const int64_t last_to_prefetch = is_cached ? 0 : sums.bags.end(end - 1) - kAhead;

  T* output = static_cast<T*>(sums.output) + begin * sums.table.features + offset;
  int64_t term = sums.bags.begin(begin);
  for (int64_t bag = begin; bag < end; ++bag, output += sums.table.features) {
    simd::Vec<A> totals[Vectors] = {};
    for (const int64_t bag_end = sums.bags.end(bag); term < bag_end; ++term) {
      if (term < last_to_prefetch) {
        const T* later = table + std::max<int64_t>(sums.rows[term + kAhead], 0) * stride;
#pragma GCC unroll 8
        for (int line = 0; line < kLines; ++line) __builtin_prefetch(later + line * (64 / sizeof(T)));
        if (straddles) __builtin_prefetch(later + last_column);
      }
      if (sums.rows[term] < 0) continue;
      const T* row = table + sums.rows[term] * stride;
      const A weight = weights ? weights[term] : A(1);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v)
        totals[v] += weight * simd::load(row + v * kLanes, v + 1 < Vectors ? kLanes : lanes);
    }
    const A scale = scales ? scales[bag] : A(1);
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v)
      simd::store(output + v * kLanes, scale * totals[v], v + 1 < Vectors ? kLanes : lanes);
  }
}

template <class T, int... Extra>
void sum_all_columns(const BagSums& sums, int64_t begin, int64_t end, std::integer_sequence<int, Extra...>) {
  constexpr int kLanes = simd::kLanes<Acc<T>>, kMostColumns = sizeof...(Extra) * kLanes;
  constexpr std::array kByVectors{&sum_columns<T, Extra + 1>...};
  for (int64_t offset = 0; offset < sums.table.features; offset += kMostColumns) {
    const int last = std::min<int64_t>(sums.table.features - offset, kMostColumns) - 1;
    kByVectors[last / kLanes](sums, begin, end, offset, last % kLanes + 1);
  }
}

}  // namespace

void sum_bag_range(const BagSums& sums, int64_t begin, int64_t end) {
  if (begin == end) return;
  dispatch(sums.table.dtype,
           [&]<class T>() { sum_all_columns<T>(sums, begin, end, std::make_integer_sequence<int, 8>()); });
}

void sum_bags(const BagSums& sums) {
  parallel_for(sums.bags.count, bag_grain(sums),
               [&](int64_t begin, int64_t end) { sum_bag_range(sums, begin, end); });
}

}  // namespace torch_ops
