// Completes a block's gradients, once scan_table's normalisers have given the loss's gradient.
#include "cpu/tile_logits.h"

#include "common/table_scan.h"

namespace torch_ops {
namespace {

// total = keep * total + factor * values
template <class A, class T>
SIMD_INLINE void add_scaled(A* total, A keep, A factor, const T* values, int64_t count) {
  simd::for_each_vector<A>(count, [&](int64_t j, int lanes) SIMD_LAMBDA {
    simd::store(total + j, keep * simd::load(total + j, lanes) + factor * simd::load(values + j, lanes),
                lanes);
  });
}

// Turns one strip of kept weights into the gradient in its products, and sums that in its logits for the
// bias.
template <class P, class A = Acc<P>>
SIMD_INLINE void scale_strip(const Logits& logits, const P* kept, int64_t count, const A* factors,
                             P* grad_products, A* grad_bias) {
  constexpr int kLanes = simd::kLanes<A>, kVectors = kStripClasses / kLanes;
  constexpr int64_t kRun = 16;  // Summing by runs of examples limits the rounding.
  std::fill_n(grad_bias, kStripClasses, A(0));
  const int64_t examples = logits.examples;
  const A* scales = static_cast<const A*>(logits.scales);
  for (int64_t start = 0; start < examples; start += kRun) {
    simd::Vec<A> sums[kVectors] = {};
    for (int64_t n = start; n < std::min(start + kRun, examples); ++n) {
      const A factor = factors[n], scale = scales ? scales[n] : 1;
      SIMD_UNROLLED for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes >= count) continue;
        const simd::Vec<A> grad =
            factor * simd::load(kept + n * count + v * kLanes, std::min<int64_t>(count - v * kLanes, kLanes));
        sums[v] += grad;
        gemm::store_operand(grad_products + n * kStripClasses + v * kLanes, grad * scale);
      }
    }
    SIMD_UNROLLED for (int v = 0; v < kVectors; ++v)
        simd::store(grad_bias + v * kLanes, simd::load(grad_bias + v * kLanes) + sums[v]);
  }
}

// The kept weights' share of the table's gradient, for the classes [begin, end) of whole strips.
template <class P, class A = Acc<P>>
void add_kept(const Logits& logits, const BlockGradients& block, const gemm::Factor<P>& input, int64_t begin,
              int64_t end) {
  const int64_t examples = logits.examples, features = logits.features;
  const int64_t width = tile_width(logits), tiles = tile_count(logits);
  const A* grad_log_sum = static_cast<const A*>(block.grad_log_sum);
  gemm::Buffer<P> buffer;
  P* const grad_products = buffer.reserve(examples * kStripClasses);
  std::vector<A> factors(examples);
  for (int64_t first = begin; first < end; first += kStripClasses) {
    check_interrupt();
    for (int64_t n = 0; (first == begin || first % width == 0) && n < examples; ++n) {
      factors[n] = static_cast<const A*>(block.factors)[n * tiles + first / width] *
                   (grad_log_sum ? grad_log_sum[n] : 1);
    }
    const int64_t count = std::min(kStripClasses, end - first);
    const P* strip = static_cast<const P*>(block.kept) + first * examples;
    A bias_sums[kStripClasses];
    if (count == kStripClasses) {
      scale_strip(logits, strip, kStripClasses, factors.data(), grad_products, bias_sums);
    } else {
      scale_strip(logits, strip, count, factors.data(), grad_products, bias_sums);
    }
    for (int64_t j = 0; block.grad_bias && j < count; ++j) {
      A& sum = static_cast<A*>(block.grad_bias)[first + j];
      sum = block.add ? sum + bias_sums[j] : bias_sums[j];
    }
    if (!block.grad_weight) continue;
    A* const rows = static_cast<A*>(block.grad_weight) + first * features;
    const int64_t next = std::min(kStripClasses, end - first - count);
    gemm::Prefetch prefetch;
    prefetch.add(strip + count * examples, next * examples * sizeof(P));
    prefetch.add(rows + count * features, next * features * sizeof(A));
    input.multiply(count, {grad_products, 1, kStripClasses}, rows, features, block.add, &prefetch);
  }
}

// The picked logits' share of it.
template <class P, class A = Acc<P>>
void add_picked(const Logits& logits, const BlockGradients& block, int64_t begin, int64_t end) {
  for (int64_t n = 0, features = logits.features; n < logits.examples; ++n) {
    for (int64_t at = n * block.width; at < (n + 1) * block.width; ++at) {
      const int64_t id = block.ids[at];
      if (id < begin || id >= end) continue;
      const A grad = static_cast<const A*>(block.grad_picked)[at];
      if (block.grad_bias) static_cast<A*>(block.grad_bias)[id] += grad;
      if (!block.grad_weight) continue;
      add_scaled<A>(static_cast<A*>(block.grad_weight) + id * features, 1, grad * logits.scale_of<A>(n),
                    static_cast<const P*>(logits.input) + n * features, features);
    }
  }
}

template <class A>
void complete_weighted_rows(const Logits& logits, const BlockGradients& block, int64_t begin, int64_t end) {
  const Operand& weight = logits.weight;
  const int64_t features = logits.features, row_bytes = weight.row_stride * gemm::size_of(weight.dtype);
  std::vector<A> row(features);
  for (int64_t n = begin; n < end; ++n) {
    A* const total = static_cast<A*>(block.weighted_rows) + n * features;
    if (block.grad_log_sum)
      add_scaled<A>(total, static_cast<const A*>(block.grad_log_sum)[n], 0, total, features);
    for (int64_t at = n * block.width; at < (n + 1) * block.width; ++at) {
      const int64_t id = block.ids[at];
      if (id < 0 || id >= logits.classes) continue;
      gemm::convert(weight.dtype, static_cast<const char*>(weight.data) + id * row_bytes,
                    weight.column_stride, features, gemm::kDtype<A>, row.data());
      add_scaled<A>(total, 1, static_cast<const A*>(block.grad_picked)[at], row.data(), features);
    }
  }
}

}  // namespace

void add_gradients(const Logits& logits, const BlockGradients& block) {
  const int64_t examples = logits.examples, features = logits.features;
  gemm::dispatch_operands(logits.operands, [&]<class P>() {
    parallel_for(
        block.weighted_rows ? examples : 0, grain_for((features + 32) * block.width),
        [&](int64_t begin, int64_t end) { complete_weighted_rows<Acc<P>>(logits, block, begin, end); });
    if (!block.kept) return;
    gemm::Factor<P> input;
    if (block.grad_weight) input.set({static_cast<const P*>(logits.input), features}, examples, features);
    const int64_t grain = grain_for(kStripClasses * examples * (features + 16) / 16);
    parallel_for(ceil_div(logits.classes, kStripClasses), grain, [&](int64_t begin, int64_t end) {
      const int64_t first = begin * kStripClasses, last = std::min(end * kStripClasses, logits.classes);
      add_kept<P>(logits, block, input, first, last);
      add_picked<P>(logits, block, first, last);
    });
  });
}

}  // namespace torch_ops
