// The engine that passes over a whole table. Logits are made a tile at a time, and used while they are in
// cache.
#pragma once

#include "vectors/gemm.h"

#include <functional>
#include <vector>

#include "common/logits.h"
#include "cpu/parallel.h"

namespace torch_ops {

// The examples whose logits for a tile exist at once.
constexpr int64_t kChunkExamples = 8 * gemm::kTileRows;

// The classes in a tile: as many as keep it in the second-level cache, in an even number of strips.
constexpr int64_t kStripClasses = 96;
int64_t tile_width(const Logits& logits);

// One thread's work: some examples with some tiles. Example `first_example + i` has state number `slot + i`.
struct Part {
  int64_t first_example, examples, first_tile, end_tile, slot;
};

// Shares a pass among the threads, in waves of examples. Each example of a wave has one state for each range
// of tiles, and all states together stay within a fixed budget. It depends only on the sizes and thread
// count.
class Schedule {
 public:
  Schedule(int64_t examples, int64_t tiles, int64_t tile_work, int64_t state_bytes);
  Schedule(const Logits& logits, int64_t state_bytes);

  int64_t ranges() const { return ranges_; }
  // The most examples in a wave. An example's states are so far apart, and the first is its place in the
  // wave.
  int64_t wave() const { return groups_ * height_; }
  int64_t states() const { return ranges_ * wave(); }

  // For each wave, calls `scan` on its parts, and then `merge` on runs of its examples, which cost about
  // `merge_cost` each. Their Part has the first range's slots.
  using Step = std::function<void(const Part&)>;
  void run(const Step& scan, int64_t merge_cost, const Step& merge) const;

 private:
  int64_t examples_, tiles_, ranges_ = 1, groups_ = 1, height_ = 1;
};

// Walks through an example's sorted ids as the tiles go by.
struct IdCursor {
  const int64_t *next, *end;

  // Calls visit(pointer to id) for those in [first, first + count), and says whether there were any.
  template <class Visit>
  SIMD_INLINE bool advance(int64_t first, int64_t count, Visit visit) {
    bool found = false;
    for (; next < end && *next < first + count; ++next) {
      if (*next < first) continue;
      visit(next);
      found = true;
    }
    return found;
  }
};

// Loops over logits take so many vectors at a time, which divides a strip.
constexpr int kGroupVectors = 6;

// One example's logits for one tile, padded with -inf to whole groups of vectors.
template <class A>
struct LogitRow {
  A* values;
  int64_t first, count;
  A peak;  // the greatest, or NaN if any is

  template <class Body>
  SIMD_INLINE void for_each_vector(Body body) const {
    for (int64_t j = 0; j < count; j += simd::kLanes<A>) body(j, simd::load(values + j));
  }

  // Calls body(j, logits, gaps, powers), with gaps = logits - shift <= 0, and their exp if `needs_powers`.
  template <class Body>
  SIMD_INLINE void for_each_power(A shift, bool needs_powers, Body body) const {
    constexpr int kLanes = simd::kLanes<A>;
    const A* const logits = values;
    for (int64_t j = 0, end = count; j < end; j += kGroupVectors * kLanes) {
      simd::Vec<A> powers[kGroupVectors];
      SIMD_UNROLLED for (int v = 0; v < kGroupVectors; ++v) powers[v] =
          simd::load(logits + j + v * kLanes) - shift;
      if (needs_powers) math::exp_each(powers);
      SIMD_UNROLLED for (int v = 0; v < kGroupVectors; ++v) {
        const simd::Vec<A> own = simd::load(logits + j + v * kLanes);
        body(j + v * kLanes, own, own - shift, powers[v]);
      }
    }
  }

  // Sets the cursor's classes to -inf, after showing each id and logit to `visit`.
  template <class Visit>
  SIMD_INLINE void remove(IdCursor& cursor, Visit visit) {
    IdCursor again = cursor;  // An id may repeat, so all are shown first.
    if (!cursor.advance(first, count, [&](const int64_t* id) { visit(id, values[*id - first]); })) return;
    bool loses_peak = false;
    again.advance(first, count, [&](const int64_t* id) {
      loses_peak |= !(values[*id - first] < peak);
      values[*id - first] = -INFINITY;
    });
    if (loses_peak) find_peak();
  }
  SIMD_INLINE void remove(IdCursor& cursor) {
    remove(cursor, [](const int64_t*, A) {});
  }

  void find_peak();
};

// One thread's tiles. P is the type from gemm::dispatch_operands.
template <class P>
class Tiles {
 public:
  using A = Acc<P>;
  enum class Route {
    fastest,
    uniform,  // A logit comes out the same wherever its example and class stand.
    by_dots,  // For a tile that serves one example.
  };

  explicit Tiles(const Logits& logits, Route route = Route::fastest);

  // The classes of tile number `tile`, or any `count` classes, with class 0 for an id of -1.
  void load(int64_t tile);
  void load(const int64_t* ids, int64_t count);
  gemm::Matrix<P> rows() const { return rows_; }
  int64_t width() const { return width_; }

  // Makes the products of a chunk of examples, and then row(i) finishes those of the i-th.
  void multiply(int64_t first_example, int64_t examples, gemm::Prefetch* prefetch = nullptr);
  LogitRow<A> row(int64_t i);

  // Asks for piece number `piece` of `pieces` of a tile's rows.
  void add_rows(gemm::Prefetch& prefetch, int64_t tile, int64_t piece, int64_t pieces) const;

  // The excluded classes of each of the part's examples.
  std::vector<IdCursor> exclusions(const Part& part) const;

  // Calls visit(i, row) for the part's i-th example with each of its tiles, in the order of the classes.
  template <class Visit>
  void for_each_row(const Part& part, Visit visit) {
    const int64_t chunks = ceil_div(part.examples, kChunkExamples);
    for (int64_t tile = part.first_tile; tile < part.end_tile; ++tile) {
      load(tile);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const int64_t start = chunk * kChunkExamples, size = std::min(kChunkExamples, part.examples - start);
        gemm::Prefetch prefetch;
        add_rows(prefetch, tile + 1, chunk, chunks);
        multiply(part.first_example + start, size, &prefetch);
        for (int64_t i = 0; i < size; ++i) visit(start + i, row(i));
      }
    }
  }

 private:
  void prepare(const int64_t* ids);

  const Logits& logits_;
  const int64_t width_;
  const bool by_dots_, is_uniform_;
  int64_t first_ = 0, count_ = 0, first_example_ = 0;
  gemm::Matrix<P> rows_{};
  gemm::Factor<P> factor_;
  gemm::Buffer<P> copies_;
  gemm::Buffer<A> products_, biases_, lengths_;
};

}  // namespace torch_ops
