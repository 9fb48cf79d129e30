// Works in tiles of rows and lists: transposes a tile so that a vector holds values of one column, searches
// that column's list, and transposes the buckets back.
#include "cpu/vector_search.h"

#include <bit>
#include <string>
#include <vector>

#include "cpu/batch_bucketize.h"
#include "cpu/parallel.h"
#include "vectors/transpose.h"

namespace torch_ops {
namespace {

constexpr int kTileRows = 64, kTileLists = 16;  // The lists fill a cache line of the result.

void check_lists(const Features& features, const BoundaryLists& lists, int64_t* starts) {
  int64_t sum = 0;
  for (int64_t f = 0; f < lists.count; ++f) {
    check_id("indices", lists.indices[f], features.columns);
    const int64_t length = lists.lengths[f];
    if (length < 0 || length > INT32_MAX) {
      raise_value_error(("lengths must be in [0, 2**31), got " + std::to_string(length)).c_str());
    }
    starts[f] = std::exchange(sum, sum + length);
  }
  if (sum == lists.total) return;
  const auto expected = "lengths must add up to the " + std::to_string(lists.total) + " boundaries, got ";
  raise_value_error((expected + std::to_string(sum)).c_str());
}

template <class B>
void check_sorted(const BoundaryLists& lists, const int64_t* starts) {
  parallel_for(lists.count, grain_for(lists.total / (lists.count + 1)), [&](int64_t begin, int64_t end) {
    for (int64_t f = begin; f < end; ++f) {
      const B* list = static_cast<const B*>(lists.boundaries) + starts[f];
      if (lists.lengths[f] == 0) continue;
      simd::Nodes<B> faults{};
      simd::for_each_vector<B>(lists.lengths[f] - 1, [&](int64_t i, int lanes) SIMD_LAMBDA {
        faults |= ~(simd::load(list + i, lanes) <= simd::load(list + i + 1, lanes));
      });
      if (simd::sum(faults) == 0 && list[0] == list[0]) continue;
      const auto which = "list " + std::to_string(f) + " is not";
      raise_value_error(("boundaries must be sorted and free of NaN, but " + which).c_str());
    }
  });
}

// The lists as search trees of keys, each padded to a whole number of levels.
template <class K>
class Forest {
 public:
  struct Tree {
    int64_t offset, column;
    int32_t depth, least, length;  // A bucket lies in [least, length].
  };

  template <class B>
  Forest(const BoundaryLists& lists, const B* boundaries, const int64_t* starts) : trees_(lists.count) {
    int64_t size = 0;
    for (int64_t f = 0; f < lists.count; ++f) {
      const int32_t length = lists.lengths[f], depth = std::bit_width(uint32_t(length));
      trees_[f] = {std::exchange(size, size + (1 << depth)), lists.indices[f], depth, 0, length};
    }
    using Limits = std::numeric_limits<K>;
    keys_.assign(size + simd::kWindow<K>, Limits::has_infinity ? Limits::infinity() : Limits::max());
    for (int64_t f = 0; f < lists.count; ++f) {
      Tree& tree = trees_[f];
      const B* list = boundaries + starts[f];
      K* nodes = keys_.data() + tree.offset;
      for (uint32_t rank = 1, leaves = 1 << tree.depth, length = tree.length; rank <= length; ++rank) {
        nodes[(leaves + rank) >> (std::countr_zero(rank) + 1)] = as_key<K>(list[rank - 1]);
        tree.least += is_below_all_keys<K>(list[rank - 1]);
      }
    }
  }

  int64_t size() const { return trees_.size(); }
  int64_t column(int64_t f) const { return trees_[f].column; }

  // Buckets in list f of `count` values. Both arrays have kTileRows entries.
  void search(int64_t f, const K* values, int count, int32_t* buckets) const {
    constexpr int kLanes = simd::kLanes<K>, kVectors = 4;  // Independent searches hide each other's latency.
    const Tree tree = trees_[f];
    const auto least = simd::Nodes<K>{} + tree.least, most = simd::Nodes<K>{} + tree.length;
    for (int row = 0; row < count; row += kVectors * kLanes) {
      simd::Nodes<K> nodes[kVectors];
      simd::descend(keys_.data() + tree.offset, tree.depth, values + row, nodes);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        auto bucket = nodes[v] - (1 << tree.depth);
        bucket = bucket < most ? bucket : most;
        if constexpr (std::is_integral_v<K>) bucket = bucket > least ? bucket : least;
        const auto narrow = __builtin_convertvector(bucket, simd::Vec<int32_t, kLanes>);
        std::memcpy(buckets + row + v * kLanes, &narrow, sizeof(narrow));
      }
    }
  }

 private:
  std::vector<Tree> trees_;
  std::vector<K> keys_;
};

// target[j, i] = source[i, j] for one square of vectors. Only `rows` by `columns` of the source are read, and
// only `lanes` by `columns` of the target written.
template <class T, class Out>
SIMD_INLINE void transpose_square(const T* source, int64_t source_stride, int rows, int columns, Out* target,
                                  int64_t target_stride, int lanes) {
  constexpr int kLanes = simd::kLanes<Out>;
  simd::Vec<Out> square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i)
    square[i] = simd::load(source + (i < rows ? i : 0) * source_stride, columns);
  simd::transpose(square);
#pragma GCC unroll 16
  for (int j = 0; j < kLanes; ++j) {
    if (j < columns) simd::store(target + j * target_stride, square[j], lanes);
  }
}

// target[j, i] = source[i, j], for i below `rows` and j below `columns`.
template <class T, class Out>
__attribute__((noinline)) void transpose_tile(const T* source, int64_t source_stride, int rows, int columns,
                                              Out* target, int64_t target_stride) {
  constexpr int kLanes = simd::kLanes<Out>;
  for (int i = 0; i < rows; i += kLanes) {
    for (int j = 0; j < columns; j += kLanes) {
      const T* from = source + i * source_stride + j;
      Out* to = target + j * target_stride + i;
      const int height = std::min(rows - i, kLanes), width = std::min(columns - j, kLanes);
      if (height == kLanes && width == kLanes) {
        transpose_square(from, source_stride, kLanes, kLanes, to, target_stride, kLanes);
      } else {
        transpose_square(from, source_stride, height, width, to, target_stride, height);
      }
    }
  }
}

// values[j, i] = features[row + i, the column of list f + j]
template <class K>
void load_tile(const Features& features, const Forest<K>& forest, int64_t row, int rows, int64_t f, int count,
               K* values) {
  features.visit<K>([&]<class T>(const T* source) {
    const int64_t stride = features.row_stride;
    source += row * stride;
    if constexpr (std::is_same_v<simd::Wide<T>, K>) {
      bool are_adjacent = features.column_stride == 1 && count > 2;
      for (int j = 1; j < count; ++j) are_adjacent &= forest.column(f + j) == forest.column(f) + j;
      if (are_adjacent)
        return transpose_tile(source + forest.column(f), stride, rows, count, values, kTileRows);
    }
    for (int j = 0; j < count; ++j) {
      const T* column = source + forest.column(f + j) * features.column_stride;
#pragma GCC unroll 4
      for (int i = 0; i < rows; ++i) values[j * kTileRows + i] = K(column[i * stride]);
    }
  });
}

template <class K>
void search_tiles(const Features& features, const Forest<K>& forest, int32_t* buckets) {
  const int64_t width = forest.size(), across = ceil_div(width, kTileLists);
  const int64_t tiles = ceil_div(features.rows, kTileRows) * across;
  parallel_for(tiles, grain_for(2 * kTileRows * kTileLists), [&](int64_t begin, int64_t end) {
    alignas(64) K values[kTileLists * kTileRows] = {};
    alignas(64) int32_t found[kTileLists * kTileRows];
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t row = tile / across * kTileRows, f = tile % across * kTileLists;
      const int rows = std::min<int64_t>(kTileRows, features.rows - row);
      const int count = std::min<int64_t>(kTileLists, width - f);
      load_tile(features, forest, row, rows, f, count, values);
      for (int j = 0; j < count; ++j)
        forest.search(f + j, values + j * kTileRows, rows, found + j * kTileRows);
      transpose_tile(found, kTileRows, count, rows, buckets + row * width + f, width);
    }
  });
}

// Searches the lists where they lie. A batch of searches takes each step together, so their loads overlap.
template <class K, class B>
void search_in_place(const Features& features, const BoundaryLists& lists, const int64_t* starts,
                     int32_t* buckets) {
  constexpr int kBatch = 32;
  const B* boundaries = static_cast<const B*>(lists.boundaries);
  parallel_for(features.rows * lists.count, grain_for(64), [&](int64_t begin, int64_t end) {
    Bisection<K, B> searches[kBatch];
    for (int64_t first = begin; first < end; first += kBatch) {
      const int count = std::min<int64_t>(kBatch, end - first);
      int32_t longest = 0;
      for_each_value<K>(features, lists, first, first + count, [&](int64_t item, int64_t f, K x) SIMD_LAMBDA {
        searches[item - first] = {x, boundaries + starts[f], int32_t(lists.lengths[f])};
        longest = std::max(longest, searches[item - first].length);
      });
      for (; longest > 1; longest -= longest / 2) {
        for (int i = 0; i < count; ++i) {
          if (searches[i].is_open()) searches[i].halve();
        }
      }
      for (int i = 0; i < count; ++i) buckets[first + i] = searches[i].finish();
    }
  });
}

}  // namespace

void batch_bucketize(Features features, BoundaryLists lists, bool check_order, int64_t* starts,
                     int32_t* buckets) {
  static thread_local std::vector<int64_t> own_starts;  // Allocating would take a tenth of a small call.
  if (!starts) {
    own_starts.resize(lists.count);
    starts = own_starts.data();
  }
  check_lists(features, lists, starts);
  dispatch_keys(features, lists, [&]<class K, class B>() {
    if (check_order) check_sorted<B>(lists, starts);
    const B* boundaries = static_cast<const B*>(lists.boundaries);
    // Trees take a pass over the boundaries, which a few rows do not repay.
    if (features.rows >= 8 && lists.total <= std::min<int64_t>(8 * features.rows * lists.count, 1 << 28)) {
      return search_tiles(features, Forest<K>(lists, boundaries, starts), buckets);
    }
    search_in_place<K, B>(features, lists, starts, buckets);
  });
}

}  // namespace torch_ops
