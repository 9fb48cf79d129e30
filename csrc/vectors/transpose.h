// Moves lanes between vectors.
#pragma once

#include "vectors/simd.h"

namespace torch_ops::simd {

// Lane i of the result is lane Pick... of a and b laid end to end.
template <int... Pick, class V>
SIMD_INLINE V pick_lanes(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick...});
#endif
}

// Swaps the odd blocks of `a` with the even blocks of `b`, for blocks of so many lanes.
template <int Block, class V>
SIMD_INLINE void swap_blocks(V& a, V& b) {
  constexpr int kSize = sizeof(V) / sizeof(Element<V>);
  [&]<int... I>(std::integer_sequence<int, I...>) SIMD_LAMBDA {
    const V even = pick_lanes<(I & Block ? kSize + I - Block : I)...>(a, b);
    b = pick_lanes<(I & Block ? kSize + I : I + Block)...>(a, b);
    a = even;
  }(std::make_integer_sequence<int, kSize>{});
}

// Transposes a square of vectors, by swapping ever smaller blocks across the diagonal.
template <class V, int Size, int Block = Size / 2>
SIMD_INLINE void transpose(V (&square)[Size]) {
#pragma GCC unroll 16
  for (int row = 0; row < Size; ++row) {
    if (!(row & Block)) swap_blocks<Block>(square[row], square[row | Block]);
  }
  if constexpr (Block > 1) transpose<V, Size, Block / 2>(square);
}

// The result has `Size` equal groups of lanes, and the i-th holds the sum of rows[i]. The rows are spoiled.
template <class V, int Size, int Left = Size, int Block = sizeof(V) / sizeof(Element<V>) / 2>
SIMD_INLINE V sum_each(V (&rows)[Size]) {
  constexpr int kPairs = std::max(Left / 2, 1);
#pragma GCC unroll 16
  for (int row = 0; row < kPairs; ++row) {
    V other = rows[row + Left / 2];
    swap_blocks<Block>(rows[row], other);
    rows[row] += other;
  }
  if constexpr (Block > 1) return sum_each<V, Size, kPairs, Block / 2>(rows);
  return rows[0];
}

}  // namespace torch_ops::simd
