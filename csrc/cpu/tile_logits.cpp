#include "cpu/tile_logits.h"

#include "vectors/transpose.h"

namespace torch_ops {
namespace {

// The greatest of some vectors' lanes, or NaN if any is.
template <class A>
struct Peak {
  simd::Vec<A> greatest = simd::broadcast<A>(-INFINITY), positive_sum{};  // Only a NaN makes that sum NaN.

  SIMD_INLINE void add(simd::Vec<A> values) {
    greatest = simd::maximum(greatest, values);
    positive_sum += simd::maximum(simd::Vec<A>{}, values);
  }
  SIMD_INLINE A result() const {
    return simd::lane_bits(positive_sum != positive_sum) ? A(NAN) : simd::max(greatest);
  }
};

}  // namespace

int64_t tile_width(const Logits& logits) {
  const int64_t size = gemm::size_of(product_dtype(logits.operands));
  const int64_t class_bytes = logits.features * size + kChunkExamples * (size + 4);
  int64_t width = 8 * kStripClasses;
  while (width > 2 * kStripClasses && width * class_bytes > 440 << 10) width /= 2;
  return width;
}

Schedule::Schedule(const Logits& logits, int64_t state_bytes)
    : Schedule(logits.examples, ceil_div(logits.classes, tile_width(logits)),
               std::min(logits.classes, tile_width(logits)) * (logits.features + 16), state_bytes) {}

Schedule::Schedule(int64_t examples, int64_t tiles, int64_t tile_work, int64_t state_bytes)
    : examples_(examples), tiles_(tiles) {
  constexpr int64_t kBudget = 16 << 20;
  constexpr int64_t kLoadCost = 16;  // Bringing a tile in costs as much as so many examples.
  const double work = double(examples + kLoadCost) * tiles * tile_work;
  const int64_t threads = std::clamp<double>(work / (1 << 20), 1, thread_count());
  const int64_t tallest = std::clamp<int64_t>(kBudget / threads / (state_bytes + 1), kChunkExamples, 1024);
  double least_cost = INFINITY;
  for (int64_t ranges = 1; examples > 0 && ranges <= std::clamp<int64_t>(tiles, 1, threads); ++ranges) {
    const int64_t groups = std::min(threads / ranges, examples), waves = ceil_div(examples, groups * tallest);
    const int64_t height = ceil_div(examples, waves * groups);
    const double cost = double(waves) * ceil_div(tiles, ranges) * (height + kLoadCost);
    if (cost >= least_cost) continue;
    least_cost = cost;
    ranges_ = ranges;
    groups_ = groups;
    height_ = height;
  }
}

void Schedule::run(const Step& scan, int64_t merge_cost, const Step& merge) const {
  for (int64_t first = 0; first < examples_; first += wave()) {
    const int64_t count = std::min(wave(), examples_ - first);
    parallel_for(ceil_div(count, height_) * ranges_, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        const int64_t offset = part / ranges_ * height_, range = part % ranges_;
        scan({first + offset, std::min(height_, count - offset), tiles_ * range / ranges_,
              tiles_ * (range + 1) / ranges_, range * wave() + offset});
      }
    });
    if (!merge) continue;
    parallel_for(count, grain_for(merge_cost),
                 [&](int64_t begin, int64_t end) { merge({first + begin, end - begin, 0, tiles_, begin}); });
  }
}

template <class A>
void LogitRow<A>::find_peak() {
  Peak<A> peaks;
  for_each_vector([&](int64_t, simd::Vec<A> logits) SIMD_LAMBDA { peaks.add(logits); });
  peak = peaks.result();
}

template <class P>
Tiles<P>::Tiles(const Logits& logits, Route route)
    : logits_(logits),
      width_(tile_width(logits)),
      by_dots_(route == Route::by_dots || logits.examples <= gemm::kTileRows),
      is_uniform_(route == Route::uniform) {
  products_.reserve((kChunkExamples + 1) * width_);
  biases_.reserve(width_);
  lengths_.reserve(width_);
}

template <class P>
void Tiles<P>::load(int64_t tile) {
  first_ = tile * width_;
  count_ = std::min(width_, logits_.classes - first_);
  prepare(nullptr);
}

template <class P>
void Tiles<P>::load(const int64_t* ids, int64_t count) {
  first_ = 0;
  count_ = count;
  prepare(ids);
}

template <class P>
void Tiles<P>::prepare(const int64_t* ids) {
  check_interrupt();
  const Operand& weight = logits_.weight;
  const int64_t features = logits_.features;
  const auto class_of = [&](int64_t j) { return ids ? std::max<int64_t>(ids[j], 0) : first_ + j; };
  if (!ids && weight.dtype == gemm::kDtype<P> && weight.dtype == logits_.operands &&
      weight.column_stride == 1) {
    rows_ = {static_cast<const P*>(weight.data) + first_ * weight.row_stride, weight.row_stride};
  } else {
    P* copies = copies_.reserve(width_ * features);
    for (int64_t j = 0; j < count_; ++j) {
      const char* row = static_cast<const char*>(weight.data) +
                        class_of(j) * weight.row_stride * gemm::size_of(weight.dtype);
      gemm::convert(weight.dtype, row, weight.column_stride, features, logits_.operands,
                    copies + j * features);
    }
    rows_ = {copies, features};
  }
  if (!by_dots_) factor_.set(rows_.transposed(), features, count_, /*may_use_library=*/!is_uniform_);

  const A* bias = static_cast<const A*>(logits_.bias);
  A* const biases = biases_.data();
  if (!bias) {
    std::fill_n(biases, count_, A(0));
  } else if (!ids) {
    std::copy_n(bias + first_, count_, biases);
  } else {
    for (int64_t j = 0; j < count_; ++j) biases[j] = bias[class_of(j)];
  }
  std::fill(biases + count_, biases + ceil_div(count_, kStripClasses) * kStripClasses, A(-INFINITY));

  for (int64_t j = 0; logits_.unit_rows && j < count_; j += simd::kLanes<A>) {
    simd::Vec<A> squares[simd::kLanes<A>] = {};
    for (int64_t i = 0; i < std::min<int64_t>(simd::kLanes<A>, count_ - j); ++i) {
      simd::for_each_vector<P>(features, [&](int64_t d, int lanes) SIMD_LAMBDA {
        const simd::Vec<A> values = simd::load(rows_.from(j + i, d).data, lanes);
        squares[i] += values * values;
      });
    }
    const simd::Vec<A> sums = simd::sum_each(squares), least = simd::broadcast(A(1e-24));
    simd::store(lengths_.data() + j, 1 / math::sqrt(least > sums ? least : sums));
  }
}

template <class P>
void Tiles<P>::multiply(int64_t first_example, int64_t examples, gemm::Prefetch* prefetch) {
  const int64_t features = logits_.features;
  const P* input = static_cast<const P*>(logits_.input) + first_example * features;
  first_example_ = first_example;
  if (by_dots_) {
    gemm::multiply_by_dots<P>(examples, count_, features, {input, features}, rows_.transposed(),
                              products_.data(), width_);
  } else if (examples == 1 && !(sizeof(P) == 2 && has_matrix_unit())) {
    // Our kernel sums a lone row in another order.
    factor_.multiply(2, {input, 0}, products_.data(), width_);
  } else {
    factor_.multiply(examples, {input, features}, products_.data(), width_, /*add=*/false, prefetch);
  }
}

template <class P>
LogitRow<Acc<P>> Tiles<P>::row(int64_t i) {
  A* const values = products_.data() + i * width_;
  const A *biases = biases_.data(), *lengths = logits_.unit_rows ? lengths_.data() : nullptr;
  const A scale = logits_.scale_of<A>(first_example_ + i), softcap = logits_.softcap;
  constexpr int kLanes = simd::kLanes<A>, kGroup = kGroupVectors * kLanes;
  const int64_t padded = ceil_div(count_, kGroup) * kGroup;
  if (count_ < padded) std::fill(values + count_, values + padded, A(0));
  if (lengths) {
    for (int64_t j = 0; j < count_; j += kLanes)
      simd::store(values + j, simd::load(values + j) * simd::load(lengths + j));
  }
  Peak<A> peaks;
  for (int64_t group = 0; group < padded; group += kGroup) {
    Peak<A> own;
    SIMD_UNROLLED for (int v = 0; v < kGroupVectors; ++v) {
      const int64_t j = group + v * kLanes;
      const simd::Vec<A> bias = simd::load(biases + j);
      simd::Vec<A> logits = simd::load(values + j) * scale + bias;
      if (softcap != 0) [[unlikely]]
        logits = capped(logits, bias, softcap);
      own.add(logits);
      simd::store(values + j, logits);
    }
    peaks.greatest = simd::maximum(peaks.greatest, own.greatest);
    peaks.positive_sum += own.positive_sum;
  }
  return {values, first_, count_, peaks.result()};
}

template <class P>
void Tiles<P>::add_rows(gemm::Prefetch& prefetch, int64_t tile, int64_t piece, int64_t pieces) const {
  const Operand& weight = logits_.weight;
  const int64_t count = std::min(width_, logits_.classes - tile * width_);
  if (count <= 0 || weight.column_stride != 1 || weight.row_stride > 2 * logits_.features) return;
  const int64_t row_bytes = weight.row_stride * gemm::size_of(weight.dtype),
                bytes = count * row_bytes / pieces;
  prefetch.add(static_cast<const char*>(weight.data) + tile * width_ * row_bytes + piece * bytes, bytes);
}

template <class P>
std::vector<IdCursor> Tiles<P>::exclusions(const Part& part) const {
  std::vector<IdCursor> cursors(part.examples);
  for (int64_t i = 0; i < part.examples; ++i) {
    const int64_t* ids = logits_.excluded_by(part.first_example + i);
    cursors[i] = {ids, ids + logits_.excluded};
  }
  return cursors;
}

template struct LogitRow<float>;
template struct LogitRow<double>;
template class Tiles<float>;
template class Tiles<double>;
#ifdef __AVX512F__
template class Tiles<BFloat16>;
#endif

void all_logits(const Logits& logits, void* out, int64_t stride) {
  gemm::dispatch_operands(logits.operands, [&]<class P>() {
    using A = Acc<P>;
    const auto scan = [&](const Part& part) {
      Tiles<P> tiles(logits);
      std::vector<IdCursor> exclusions = tiles.exclusions(part);
      tiles.for_each_row(part, [&](int64_t i, LogitRow<A> row) {
        row.remove(exclusions[i]);
        std::copy_n(row.values, row.count,
                    static_cast<A*>(out) + (part.first_example + i) * stride + row.first);
      });
    };
    Schedule(logits, 0).run(scan, 0, nullptr);
  });
}

}  // namespace torch_ops
