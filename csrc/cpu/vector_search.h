// Searches one sorted list for a vector of values at once.
//
// The list is a complete binary tree in breadth-first order: node 1 is the root, and node i has children 2i
// and 2i + 1. A level is then a short contiguous table, which permutes read several times faster than a
// gather.
#pragma once

#include "vectors/simd.h"

namespace torch_ops::simd {

template <class K>
using Nodes = Vec<Bits<K>>;

// How many entries one permute chooses from, and how many permutes still beat a gather.
#if defined(__AVX512F__)
template <class K>
constexpr int kWindow = 2 * kLanes<K>;
constexpr int kMostWindows = 8;
#elif defined(__AVX2__)
template <class K>
constexpr int kWindow = kLanes<K>;
constexpr int kMostWindows = 4;
#else
template <class K>
constexpr int kWindow = 1;
constexpr int kMostWindows = 1;
#endif

// table[nodes % Count]
template <int Count, class K>
SIMD_INLINE Vec<K> permute(const K* table, Nodes<K> nodes) {
  if constexpr (Count > kWindow<K>) {
    const auto low = permute<Count / 2>(table, nodes), high = permute<Count / 2>(table + Count / 2, nodes);
    return (nodes & (Count / 2)) != 0 ? high : low;
  } else {
#if defined(__AVX512F__)
    const auto low = __m512i(load(table)), high = __m512i(load(table + kLanes<K>));
    return sizeof(K) == 4 ? Vec<K>(_mm512_permutex2var_epi32(low, __m512i(nodes), high))
                          : Vec<K>(_mm512_permutex2var_epi64(low, __m512i(nodes), high));
#elif defined(__AVX2__)
    if constexpr (sizeof(K) == 8) nodes = nodes << 1 | nodes << 33 | int64_t(1) << 32;  // Both of its words.
    return Vec<K>(_mm256_permutevar8x32_epi32(__m256i(load(table)), __m256i(nodes)));
#else
    return broadcast(*table);
#endif
  }
}

// table[nodes]
template <class K>
SIMD_INLINE Vec<K> gather(const K* table, Nodes<K> nodes) {
#if defined(__AVX512F__)
  return sizeof(K) == 4 ? Vec<K>(_mm512_i32gather_epi32(__m512i(nodes), table, 4))
                        : Vec<K>(_mm512_i64gather_epi64(__m512i(nodes), table, 8));
#else
  return [&]<size_t... I>(std::index_sequence<I...>)
             SIMD_LAMBDA { return Vec<K>{table[nodes[I]]...}; }(std::make_index_sequence<kLanes<K>>{});
#endif
}

// Moves each of Count vectors of values from node 1 down `depth` levels. NaN always goes right.
// The tree must be followed by kWindow<K> readable entries.
template <int Count, class K>
SIMD_INLINE void descend(const K* tree, int depth, const K* values, Nodes<K> (&nodes)[Count]) {
  int level = 0;
  const auto step = [&](auto boundary_at) SIMD_LAMBDA {
#pragma GCC unroll 8
    for (int v = 0; v < Count; ++v) {
      const Nodes<K> left = nodes[v] + nodes[v];
      nodes[v] = load(values + v * kLanes<K>) <= boundary_at(nodes[v]) ? left : left + 1;
    }
    ++level;
  };
  const auto step_over = [&]<int Windows>() SIMD_LAMBDA {
    if constexpr (Windows <= kMostWindows) {
      constexpr int kSize = Windows * kWindow<K>;
      if (level < depth) step([&](Nodes<K> at) SIMD_LAMBDA { return permute<kSize>(tree + kSize, at); });
    }
  };
#pragma GCC unroll 8
  for (int v = 0; v < Count; ++v) nodes[v] = Nodes<K>{} + 1;
  while (level < depth && 2 << level <= kWindow<K>) {
    step([&](Nodes<K> at) SIMD_LAMBDA { return permute<kWindow<K>>(tree, at); });
  }
  step_over.template operator()<1>();
  step_over.template operator()<2>();
  step_over.template operator()<4>();
  step_over.template operator()<8>();
  while (level < depth) step([&](Nodes<K> at) SIMD_LAMBDA { return gather(tree, at); });
}

}  // namespace torch_ops::simd
