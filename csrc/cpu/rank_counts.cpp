#include "cpu/tile_logits.h"

namespace torch_ops {
namespace {

// The targets' rows go through the product as a tile of their own, whose diagonal has their logits.
template <class P>
void own_logits(const Logits& logits, const int64_t* target, Acc<P>* own) {
  std::fill_n(own, logits.examples, 0);
  if (logits.classes == 0) return;
  const int64_t grain = grain_for(kChunkExamples * kChunkExamples * logits.features / 16);
  parallel_for(ceil_div(logits.examples, kChunkExamples), grain, [&](int64_t begin, int64_t end) {
    Tiles<P> tiles(logits, Tiles<P>::Route::uniform);
    for (int64_t first = begin * kChunkExamples; first < end * kChunkExamples; first += kChunkExamples) {
      const int64_t count = std::min(kChunkExamples, logits.examples - first);
      tiles.load(target + first, count);
      tiles.multiply(first, count);
      for (int64_t i = 0; i < count; ++i) {
        if (target[first + i] >= 0) own[first + i] = tiles.row(i).values[i];
      }
    }
  });
}

// A NaN on either side counts.
template <class A>
SIMD_INLINE int64_t count_not_below(const LogitRow<A>& row, A threshold) {
  if (row.peak < threshold) return 0;
  simd::Vec<simd::Bits<A>> below{};
  simd::for_each_vector<A>(row.count, [&](int64_t j, int lanes) SIMD_LAMBDA {
    below = simd::keep_first(simd::load(row.values + j), lanes, INFINITY) < threshold ? below + 1 : below;
  });
  return row.count - simd::sum(below);
}

}  // namespace

void rank_counts(const Logits& logits, const int64_t* target, const void* thresholds, int64_t* counts,
                 void* own) {
  gemm::dispatch_operands(logits.operands, [&]<class P>() {
    using A = Acc<P>;
    own_logits<P>(logits, target, static_cast<A*>(own));
    const Schedule schedule(logits, 64);
    std::vector<int64_t> partial(schedule.states());
    const auto scan = [&](const Part& part) {
      Tiles<P> tiles(logits, Tiles<P>::Route::uniform);
      std::vector<IdCursor> exclusions = tiles.exclusions(part);
      std::vector<int64_t> found(part.examples);
      tiles.for_each_row(part, [&](int64_t i, const LogitRow<A>& row) {
        const int64_t n = part.first_example + i;
        const A threshold = static_cast<const A*>(thresholds ? thresholds : own)[n];
        const auto counts_at = [&](int64_t id) { return !(row.values[id - row.first] < threshold); };
        found[i] += count_not_below(row, threshold);
        if (target[n] >= row.first && target[n] < row.first + row.count) found[i] -= counts_at(target[n]);
        int64_t previous = -1;
        exclusions[i].advance(row.first, row.count, [&](const int64_t* id) {
          if (*id != previous && *id != target[n]) found[i] -= counts_at(*id);
          previous = *id;
        });
      });
      std::copy(found.begin(), found.end(), partial.begin() + part.slot);
    };
    const auto merge = [&](const Part& part) {
      for (int64_t i = 0; i < part.examples; ++i) {
        int64_t count = 0;
        for (int64_t slot = part.slot + i; slot < schedule.states(); slot += schedule.wave())
          count += partial[slot];
        counts[part.first_example + i] = count;
      }
    };
    schedule.run(scan, schedule.ranges(), merge);
  });
}

}  // namespace torch_ops
