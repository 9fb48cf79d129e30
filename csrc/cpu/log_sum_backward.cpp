// With shares[n, c] = grad[n] * exp(logit[n, c] - log_sums[n]), the input's gradient is shares . weight, and
// the weight's is shares^T . input. The shares are made a tile at a time, and used while they are in cache.
#include "cpu/tile_logits.h"

#include "common/topk.h"

namespace torch_ops {
namespace {

// The depth of the weight's product, so more than kTileExamples.
constexpr int64_t kBlockExamples = 192;

// Turns example n's logits for `count` classes from `first` into shares.
template <class A>
void make_shares(A* logits, const A* shifts, int64_t first, int64_t count, const LogSumGradients& gradients,
                 int64_t n) {
  const A log_sum = std::max(static_cast<const A*>(gradients.log_sums)[n], std::numeric_limits<A>::lowest());
  const A scale = static_cast<const A*>(gradients.grad)[n];
  simd::for_each_vector<A>(count, [&](int64_t j, int lanes) SIMD_LAMBDA {
    simd::Vec<A> values = simd::load(logits + j, lanes);
    if (shifts) values += simd::load(shifts + first + j, lanes);
    simd::store(logits + j, scale * math::exp(values - log_sum), lanes);
  });
  if (const int64_t skipped = gradients.skipped[n]; skipped >= first && skipped < first + count)
    logits[skipped - first] = 0;
}

// Writes the table's gradient for tiles [begin, end), and their part of the input's to `grad_input`.
template <class T, class A = Acc<T>>
void backward_tiles(const Table& table, const A* shifts, const A* input, const LogSumGradients& gradients,
                    int64_t begin, int64_t end, A* grad_input) {
  const int64_t examples = gradients.examples, features = table.features;
  A *const grad_weight = static_cast<A*>(gradients.weight), *const grad_bias =
                                                                static_cast<A*>(gradients.bias);
  TileLogits<T> product(table, examples);
  gemm::Buffer<A> buffer;
  A* const shares = buffer.reserve(kBlockExamples * kTileClasses);
  const gemm::Matrix<A> matrix{shares, kTileClasses};
  std::fill_n(grad_input, examples * features, A(0));
  for (int64_t first = begin * kTileClasses; first < end * kTileClasses; first += kTileClasses) {
    const int64_t count = std::min(kTileClasses, table.rows - first);
    const gemm::Matrix<A> rows = product.load_classes(first, count, true);
    if (grad_bias) std::fill_n(grad_bias + first, count, A(0));
    for (int64_t start = 0; start == 0 || start < examples; start += kBlockExamples) {
      const int64_t size = std::min(kBlockExamples, examples - start);
      const A* x = input + start * features;
      product.multiply(x, size, shares, kTileClasses);
      for (int64_t i = 0; i < size; ++i) {
        make_shares(shares + i * kTileClasses, shifts, first, count, gradients, start + i);
        if (grad_bias) add_to(grad_bias + first, shares + i * kTileClasses, count);
      }
      gemm::multiply(size, features, count, matrix, rows, grad_input + start * features, features, true);
      if (grad_bias)
        gemm::multiply<A>(count, features, size, matrix.transposed(), {x, features},
                          grad_weight + first * features, features, start > 0);
    }
  }
}

}  // namespace

void log_sum_backward(Table table, const void* shifts, const void* input, LogSumGradients gradients) {
  dispatch(table.dtype, [&]<class T>() {
    using A = Acc<T>;
    const int64_t tiles = ceil_div(table.rows, kTileClasses), size = gradients.examples * table.features;
    // Each part has its own N x D sums, and together they should stay far below N x V.
    const int64_t most_parts = std::min(thread_count(), 4 + table.rows / (16 * table.features + 1));
    const int64_t parts = std::clamp<int64_t>(tiles / tile_grain(table, gradients.examples), 1, most_parts);
    gemm::Buffer<A> buffer;
    A *const total = static_cast<A*>(gradients.input), *const others = buffer.reserve((parts - 1) * size);
    parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        backward_tiles<T>(table, static_cast<const A*>(shifts), static_cast<const A*>(input), gradients,
                          tiles * part / parts, tiles * (part + 1) / parts,
                          part ? others + (part - 1) * size : total);
      }
    });
    parallel_for(size, grain_for(parts), [&](int64_t begin, int64_t end) {
      for (int64_t part = 1; part < parts; ++part)
        add_to(total + begin, others + (part - 1) * size + begin, end - begin);
    });
  });
}

}  // namespace torch_ops
