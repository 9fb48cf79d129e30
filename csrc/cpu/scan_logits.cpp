// One pass over a whole table for the best logits and their log-sum-exp. Logits are made a tile at a time
// and used while they are in cache. Threads share out the classes, and their results are merged in order.
#include "cpu/tile_logits.h"

#include "cpu/best_classes.h"

namespace torch_ops {
namespace {

// What one thread has seen of one example. The sum of exponentials is sum * exp(peak).
template <class A>
struct Tally {
  BestClasses<A> best;
  A peak = std::numeric_limits<A>::lowest();
  double sum = 0;

  void raise_peak(A value) {
    if (value > peak) sum *= std::exp(double(peak) - value), peak = value;
  }

  // `logits` has room for whole vectors.
  void add(A* logits, const A* shifts, int64_t first, int64_t count, bool needs_sum) {
    using V = simd::Vec<A>;
    V peaks = simd::broadcast<A>(-INFINITY), nans{};
    simd::for_each_vector<A>(count, [&](int64_t j, int lanes) SIMD_LAMBDA {
      V values = simd::load(logits + j, lanes);
      if (shifts) values += simd::load(shifts + first + j, lanes);
      values = simd::keep_first(values, lanes, -INFINITY);
      peaks = values > peaks ? values : peaks, nans = values == values ? nans : values;
      simd::store(logits + j, values);
    });
    best.offer(std::isnan(simd::sum(nans)) ? NAN : -INFINITY, -1);
    const A highest = simd::max(peaks);
    for (int64_t j = 0; j < count && highest > best.floor(); j += simd::kLanes<A>) {
      if (simd::max(simd::load(logits + j)) <= best.floor()) continue;
      for (int64_t i = j; i < j + simd::kLanes<A>; ++i) best.offer(logits[i], first + i);
    }
    if (!needs_sum) return;
    raise_peak(highest);
    V powers{};
    for (int64_t j = 0; j < count; j += simd::kLanes<A>) powers += math::exp(simd::load(logits + j) - peak);
    sum += simd::sum(powers);
  }
};

}  // namespace

void all_logits(Table table, const void* shifts, const void* input, int64_t examples, void* out,
                int64_t stride) {
  dispatch(table.dtype, [&]<class T>() {
    using A = Acc<T>;
    parallel_for(
        ceil_div(table.rows, kTileClasses), tile_grain(table, examples), [&](int64_t begin, int64_t end) {
          TileLogits<T> product(table, examples);
          for (int64_t first = begin * kTileClasses; first < end * kTileClasses; first += kTileClasses) {
            const int64_t count = std::min(kTileClasses, table.rows - first);
            product.load_classes(first, count);
            for (int64_t start = 0; start < examples; start += kTileExamples) {
              const int64_t size = std::min(kTileExamples, examples - start);
              A* const logits = static_cast<A*>(out) + start * stride + first;
              product.multiply(static_cast<const A*>(input) + start * table.features, size, logits, stride);
              for (int64_t n = 0; shifts && n < size; ++n)
                add_to(logits + n * stride, static_cast<const A*>(shifts) + first, count);
            }
          }
        });
  });
}

void scan_logits(Table table, const void* shifts, const void* input, TopRequest request,
                 const int64_t* skipped, void* log_sums) {
  dispatch(table.dtype, [&]<class T>() {
    using A = Acc<T>;
    const int64_t examples = request.examples, tiles = ceil_div(table.rows, kTileClasses);
    const int64_t parts = std::clamp<int64_t>(tiles / tile_grain(table, examples), 1, thread_count());
    std::vector<Tally<A>> tallies(parts * examples);
    const auto scan_part = [&](int64_t part) {
      Tally<A>* const tally = tallies.data() + part * examples;
      for (int64_t n = 0; n < examples; ++n) tally[n].best.start(request, n);
      TileLogits<T> product(table, examples);
      gemm::Buffer<A> buffer;
      for (int64_t tile = tiles * part / parts; tile < tiles * (part + 1) / parts; ++tile) {
        const int64_t first = tile * kTileClasses, count = std::min(kTileClasses, table.rows - first);
        product.load_classes(first, count);
        for (int64_t begin = 0; begin < examples; begin += kTileExamples) {
          const int64_t end = std::min(begin + kTileExamples, examples);
          A* logits = buffer.reserve(kTileExamples * kTileClasses);
          product.multiply(static_cast<const A*>(input) + begin * table.features, end - begin, logits,
                           kTileClasses);
          for (int64_t n = begin; n < end; ++n, logits += kTileClasses) {
            if (skipped && skipped[n] >= first && skipped[n] < first + count)
              logits[skipped[n] - first] = -INFINITY;
            tally[n].add(logits, static_cast<const A*>(shifts), first, count, log_sums);
          }
        }
      }
    };
    parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) scan_part(part);
    });

    parallel_for(examples, grain_for(256 * (request.k + 1)), [&](int64_t begin, int64_t end) {
      for (int64_t n = begin; n < end; ++n) {
        Tally<A>& total = tallies[n];
        for (int64_t part = 1; part < parts; ++part) {
          const Tally<A>& other = tallies[part * examples + n];
          total.best.merge(other.best), total.raise_peak(other.peak);
          total.sum += other.sum * std::exp(double(other.peak) - total.peak);
        }
        total.best.finish();
        if (log_sums) static_cast<A*>(log_sums)[n] = total.peak + std::log(total.sum);
      }
    });
  });
}

}  // namespace torch_ops
