#include "cpu/rows.h"

#include "common/tree.h"

namespace torch_ops {
namespace {

// The paths of a few examples. They are walked side by side, so that their cache misses overlap.
class Paths {
 public:
  static constexpr int kExamples = 16;

  void walk(const TreeBatch& batch, int64_t first, int count) {
    int64_t current[kExamples];
    for (int i = 0; i < count; ++i) current[i] = batch.first_edge(first + i), lengths_[i] = 0;
    for (int64_t step = 0, walking = count; walking; ++step) {
      if (int64_t(edges_.size()) == step * kExamples) edges_.resize(2 * (step + 16) * kExamples);
      walking = 0;
      for (int i = 0; i < count; ++i) {
        if (current[i] < 0) continue;
        edges_[step * kExamples + i] = current[i], ++lengths_[i];
        current[i] = batch.next_edge(current[i], step + 1);
        walking += current[i] >= 0;
      }
    }
  }

  int64_t length(int i) const { return lengths_[i]; }
  int64_t edge(int i, int64_t step) const { return edges_[step * kExamples + i]; }

 private:
  std::vector<int64_t> edges_;
  int64_t lengths_[kExamples];
};

template <class T>
void hsigmoid_examples(Table table, TreeBatch batch, const Acc<T>* input, LossOutputs out, int64_t begin,
                       int64_t end) {
  using A = Acc<T>;
  Paths paths;
  RowList<T> list(table, out.width);
  std::vector<A> signs;
  for (int64_t n = begin; n < end; ++n) {
    const int i = (n - begin) % Paths::kExamples;
    if (i == 0) paths.walk(batch, n, std::min<int64_t>(Paths::kExamples, end - n));
    if (i + 1 < Paths::kExamples && n + 1 < end) {  // The nodes near the root are in cache anyway.
      for (int64_t step = 0; step + 8 < paths.length(i + 1); ++step)
        list.prefetch(paths.edge(i + 1, step) >> 1);
    }
    const int64_t length = paths.length(i), recorded = std::min(length, out.width);
    list.clear(), list.reserve(length);
    if (length > int64_t(signs.size())) signs.resize(2 * length);
    int64_t* const rows = out.rows + n * out.width;
    for (int64_t step = 0; step < length; ++step) {
      const int64_t edge = paths.edge(i, step);
      list.push(edge >> 1), signs[step] = edge_sign<A>(edge);
      if (step < recorded) rows[step] = edge >> 1;
    }
    list.score(input + n * table.features);

    simd::Vec<A> loss{};
    simd::for_each_vector<A>(length, [&](int64_t j, int lanes) SIMD_LAMBDA {
      const auto term = logistic_loss(simd::load(list.values() + j), simd::load(signs.data() + j, lanes));
      loss += simd::keep_first(term.value, lanes);
      simd::store(list.values() + j, term.slope);
    });
    static_cast<A*>(out.losses)[n] = simd::sum(loss);
    static_cast<A*>(out.shares)[n] = !batch.is_ignored(n);
    if (out.direction) list.combine(static_cast<A*>(out.direction) + n * table.features);

    A* const slopes = static_cast<A*>(out.slopes) + n * out.width;
    std::fill(std::copy_n(list.values(), recorded, slopes), slopes + out.width, A(0));
    std::fill(rows + recorded, rows + out.width, -1);
  }
}

}  // namespace

void hsigmoid_loss(Table table, TreeBatch batch, const void* input, LossOutputs out) {
  dispatch(table.dtype, [&]<class T> {
    parallel_for(batch.examples, row_grain(table, 16), [&](int64_t begin, int64_t end) {
      hsigmoid_examples<T>(table, batch, static_cast<const Acc<T>*>(input), out, begin, end);
    });
  });
}

}  // namespace torch_ops
