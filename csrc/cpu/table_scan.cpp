// The weights are exp(z - peak), with the greatest logit so far as the peak, so the input's gradient can be
// summed as the tiles go by. The table's has to wait for the normaliser, and reads the weights back from
// `kept`.
//
// `kept` holds strips of kStripClasses classes one after the other, each as (examples, its classes).
#include "cpu/running_total.h"

namespace torch_ops {
namespace {

template <class A>
SIMD_INLINE void scale(A* values, int64_t count, A factor) {
  simd::for_each_vector<A>(count, [&](int64_t j, int lanes) SIMD_LAMBDA {
    simd::store(values + j, simd::load(values + j, lanes) * factor, lanes);
  });
}

// Calls visit(offset in the tile, classes, place in `kept`) for an example's values in each strip of a tile.
template <class Visit>
SIMD_INLINE void for_each_strip(int64_t examples, int64_t example, int64_t first, int64_t count,
                                Visit visit) {
  for (int64_t j = 0; j < count; j += kStripClasses) {
    const int64_t size = std::min(kStripClasses, count - j);
    visit(j, size, (first + j) * examples + example * size);
  }
}

template <class P>
class Scan {
  using A = Acc<P>;
  using X = simd::Vec<A>;

 public:
  Scan(const Logits& logits, const SumRequest& request, ScanWeights weights)
      : logits_(logits),
        request_(request),
        out_(weights),
        row_size_(weights.weighted_rows ? logits.features : 0),
        tiles_(tile_count(logits)),
        schedule_(logits, 128 + row_size_ * sizeof(A)),
        totals_(schedule_.states()) {
    partial_rows_.reserve((schedule_.states() - schedule_.wave()) * row_size_);
  }

  void run() {
    std::fill_n(static_cast<A*>(request_.picked), logits_.examples * request_.width, A(0));
    schedule_.run([&](const Part& part) { scan(part); }, schedule_.ranges() * (row_size_ + 64) + tiles_,
                  [&](const Part& part) { merge(part); });
  }

 private:
  // The first range of tiles sums into the result itself.
  A* weighted_row(int64_t example, int64_t slot) const {
    return slot < schedule_.wave() ? static_cast<A*>(out_.weighted_rows) + example * row_size_
                                   : partial_rows_.data() + (slot - schedule_.wave()) * row_size_;
  }

  void scan(const Part& part) {
    Tiles<P> tiles(logits_);
    const int64_t width = tiles.width(), chunks = ceil_div(part.examples, kChunkExamples);
    std::vector<IdCursor> exclusions = tiles.exclusions(part), picks(part.examples);
    for (int64_t i = 0; i < part.examples; ++i) {
      const int64_t* ids = request_.ids + (part.first_example + i) * request_.width;
      picks[i] = {ids, ids + request_.width};
      totals_[part.slot + i] = {};
    }
    A* const weighted_rows = weighted_row(part.first_example, part.slot);
    std::fill_n(weighted_rows, part.examples * row_size_, A(0));
    gemm::Buffer<P> buffer;
    P* const weights = out_.weighted_rows || out_.kept ? buffer.reserve(kChunkExamples * width) : nullptr;
    P* const kept = static_cast<P*>(out_.kept);
    gemm::Factor<P> rows;
    const bool packs_rows = row_size_ && part.examples > gemm::kTileRows;

    for (int64_t tile = part.first_tile; tile < part.end_tile; ++tile) {
      const int64_t first = tile * width, count = std::min(width, logits_.classes - first);
      tiles.load(tile);
      if (packs_rows) rows.set(tiles.rows(), count, row_size_);
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const int64_t start = chunk * kChunkExamples, size = std::min(kChunkExamples, part.examples - start);
        gemm::Prefetch before_logits, before_rows;
        if (kept) {
          for_each_strip(logits_.examples, part.first_example + start, first, count,
                         [&](int64_t, int64_t classes, int64_t place) {
                           before_logits.add(kept + place, size * classes * sizeof(P));
                         });
        }
        // In a tall part, these have left the second-level cache since the last tile.
        const int64_t next = chunk + 1 < chunks ? start + size : 0,
                      input_bytes = logits_.features * sizeof(P);
        before_logits.add(weighted_rows + start * row_size_, size * row_size_ * sizeof(A));
        before_rows.add(static_cast<const char*>(logits_.input) + (part.first_example + next) * input_bytes,
                        std::min(kChunkExamples, part.examples - next) * input_bytes);
        tiles.add_rows(row_size_ ? before_rows : before_logits, tile + 1, chunk, chunks);
        tiles.multiply(part.first_example + start, size, &before_logits);
        for (int64_t i = start; i < start + size; ++i) {
          const int64_t n = part.first_example + i;
          LogitRow<A> row = tiles.row(i - start);
          row.remove(picks[i], [&](const int64_t* id, A logit) {
            static_cast<A*>(request_.picked)[id - request_.ids] = logit;
          });
          row.remove(exclusions[i]);
          P* const own = weights ? weights + (i - start) * width : nullptr;
          RunningTotal<A>& total = totals_[part.slot + i];
          if (request_.upstream) {
            if (own) weigh_by_gradient(row, static_cast<const UpstreamSums<A>*>(request_.upstream)[n], own);
          } else {
            if (row.peak > total.peak)
              scale<A>(weighted_rows + i * row_size_, row_size_, total.raise_peak(row.peak));
            add_row(row, total, own);
          }
          if (!kept) continue;
          static_cast<A*>(out_.factors)[n * tiles_ + tile] = total.peak;
          for_each_strip(logits_.examples, n, first, count,
                         [&](int64_t j, int64_t classes, int64_t place) SIMD_LAMBDA {
                           if (classes == kStripClasses)
                             return simd::copy<kStripClasses>(own + j, kept + place);
                           std::copy_n(own + j, classes, kept + place);
                         });
        }
        A* const totals = weighted_rows + start * row_size_;
        if (packs_rows) {
          rows.multiply(size, {weights, width}, totals, row_size_, /*add=*/true, &before_rows);
        } else if (row_size_) {
          gemm::multiply<P>(size, row_size_, count, {weights, width}, tiles.rows(), totals, row_size_,
                            /*add=*/true);
        }
      }
    }
  }

  // Writes weight(logits, gaps, powers, class weights) times the cap's slope to `weights`, unless that is
  // null.
  template <class Weight>
  SIMD_INLINE void weigh(const LogitRow<A>& row, A shift, Wanted wanted, A softcap, P* weights,
                         Weight weight) const {
    const A* class_weights = wanted.logit_sum ? static_cast<const A*>(request_.class_weights) : nullptr;
    const int64_t first = row.first, count = row.count;
    row.for_each_power(shift, wanted.log_sum, [&](int64_t j, X logits, X gaps, X powers) SIMD_LAMBDA {
      X by_class = simd::broadcast(A(1));
      if (class_weights && j < count)
        by_class = simd::load(class_weights + first + j, std::min<int64_t>(count - j, simd::kLanes<A>));
      const X values = weight(logits, gaps, powers, by_class);
      if (weights)
        gemm::store_operand(weights + j, softcap == 0 ? values : values * cap_slope(logits, softcap));
    });
  }

  void add_row(const LogitRow<A>& row, RunningTotal<A>& total, P* weights) const {
    const auto add = [&](Wanted wanted, A softcap) SIMD_LAMBDA {
      RunningSums<X> lanes;
      weigh(row, total.peak, wanted, softcap, weights,
            [&](X logits, X gaps, X powers, X by_class) SIMD_LAMBDA {
              lanes.add(logits, gaps, powers, by_class, wanted);
              return powers;
            });
      total.add(lanes, wanted);
    };
    // The plain loss gets a loop without the others' branches.
    const Wanted wanted = request_.wanted;
    const bool is_plain = wanted.log_sum && !wanted.entropy && !wanted.logit_sum && !wanted.softplus_sum;
    if (is_plain && logits_.softcap == 0) return add({.log_sum = true}, 0);
    add(wanted, logits_.softcap);
  }

  void weigh_by_gradient(const LogitRow<A>& row, UpstreamSums<A> upstream, P* weights) const {
    const Wanted wanted = request_.wanted;
    weigh(row, upstream.log_sum, wanted, logits_.softcap, weights,
          [&](X logits, X gaps, X powers, X by_class)
              SIMD_LAMBDA { return upstream.grad_logit(logits, gaps, powers, by_class, wanted); });
  }

  void merge(const Part& part) {
    const Wanted wanted = request_.upstream ? Wanted{} : request_.wanted;
    for (int64_t n = part.first_example, slot = part.slot; slot < part.slot + part.examples; ++n, ++slot) {
      RunningTotal<A> total;
      for (int64_t other = slot; other < schedule_.states(); other += schedule_.wave())
        total.merge(totals_[other], wanted);
      static_cast<TableSums<A>*>(request_.sums)[n] = total.sums.results(total.peak, wanted);
      // With `upstream` no peak was raised, and the weights are final.
      const double normalizer = total.sums.powers == 0 ? 1 : 1 / total.sums.powers;
      A* const result = weighted_row(n, slot);
      for (int64_t other = slot; row_size_ && other < schedule_.states(); other += schedule_.wave()) {
        const A factor = normalizer * std::exp(double(totals_[other].peak) - total.peak);
        const A* partial = weighted_row(n, other);
        simd::for_each_vector<A>(row_size_, [&](int64_t d, int lanes) SIMD_LAMBDA {
          const X sum = other == slot ? X{} : simd::load(result + d, lanes);
          simd::store(result + d, sum + factor * simd::load(partial + d, lanes), lanes);
        });
      }
      if (!out_.kept) continue;
      A* const factors = static_cast<A*>(out_.factors) + n * tiles_;
      simd::for_each_vector<A>(tiles_, [&](int64_t tile, int lanes) SIMD_LAMBDA {
        simd::store(factors + tile, A(normalizer) * math::exp(simd::load(factors + tile, lanes) - total.peak),
                    lanes);
      });
    }
  }

  const Logits& logits_;
  const SumRequest& request_;
  const ScanWeights out_;
  const int64_t row_size_, tiles_;
  const Schedule schedule_;
  std::vector<RunningTotal<A>> totals_;
  gemm::Buffer<A> partial_rows_;
};

}  // namespace

int64_t tile_count(const Logits& logits) { return ceil_div(logits.classes, tile_width(logits)); }

void scan_table(const Logits& logits, const SumRequest& request, ScanWeights weights) {
  gemm::dispatch_operands(logits.operands, [&]<class P>() { Scan<P>(logits, request, weights).run(); });
}

}  // namespace torch_ops
