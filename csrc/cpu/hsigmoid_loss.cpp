#include "cpu/loss_block.h"

#include "common/tree.h"

namespace torch_ops {
namespace {

// The paths of a few runs of examples that have one target each. They are walked side by side, so that their
// cache misses overlap.
class Paths {
 public:
  // Takes as many runs from `begin` on as there is room for.
  void walk(const TreeBatch& batch, int64_t begin, int64_t end, int64_t longest_run) {
    int64_t current[kMostPaths];
    starts_[0] = begin;
    for (count_ = 0; count_ < kMostPaths && starts_[count_] < end; ++count_) {
      const int64_t first = starts_[count_], limit = std::min(first + longest_run, end);
      int64_t next = first + 1;
      while (next < limit && batch.target[next] == batch.target[first]) ++next;
      starts_[count_ + 1] = next;
      current[count_] = batch.first_edge(first);
      lengths_[count_] = 0;
    }
    for (int64_t step = 0, walking = count_; walking; ++step) {
      if (int64_t(edges_.size()) == step * kMostPaths) edges_.resize(2 * (step + 16) * kMostPaths);
      walking = 0;
      longest_ = step + 1;
      for (int i = 0, count = count_; i < count; ++i) {
        if (current[i] < 0) continue;
        edges_[step * kMostPaths + i] = current[i];
        ++lengths_[i];
        current[i] = batch.next_edge(current[i], step + 1);
        walking += current[i] >= 0;
      }
    }
  }

  int count() const { return count_; }
  // The first example of the i-th run, or the one after the last run.
  int64_t start(int i) const { return starts_[i]; }
  int64_t length(int i) const { return lengths_[i]; }
  int64_t longest() const { return longest_; }
  int64_t edge(int i, int64_t step) const { return edges_[step * kMostPaths + i]; }

 private:
  static constexpr int kMostPaths = 16;

  std::vector<int64_t> edges_;
  int64_t starts_[kMostPaths + 1], lengths_[kMostPaths], longest_;
  int count_ = 0;
};

// The examples of the runs [first, last).
template <class T>
void add_losses(LossBlock<T>& block, const TreeBatch& batch, const Paths& paths, int first, int last) {
  const int64_t begin = paths.start(first), examples = paths.start(last) - begin;
  block.start(begin, examples * paths.longest());
  for (int i = first; i < last; ++i) {
    for (int64_t step = 0, length = paths.length(i); step < length; ++step) {
      block.push(paths.edge(i, step) >> 1, edge_sign<Acc<T>>(paths.edge(i, step)));
    }
    block.end_example();
    for (int64_t n = paths.start(i) + 1; n < paths.start(i + 1); ++n) block.repeat_example();
  }
  block.score();
  block.apply([](auto logits, auto signs, int64_t, int) SIMD_LAMBDA { return logistic_loss(logits, signs); });
  for (int i = 0; i < examples; ++i) block.record(i, block.sum_of_terms(i), !batch.is_ignored(begin + i));
}

template <class T>
void hsigmoid_examples(Table table, TreeBatch batch, const Acc<T>* input, LossOutputs out, int64_t begin,
                       int64_t end) {
  Paths paths;
  LossBlock<T> block(table, input, out);
  const int paths_per_block = block.examples_for(table, 16);
  for (int64_t walked = begin; walked < end; walked = paths.start(paths.count())) {
    check_interrupt();
    paths.walk(batch, walked, end, block.kMostExamples);
    for (int first = 0, last; first < paths.count(); first = last) {
      last = std::min(first + paths_per_block, paths.count());
      while (paths.start(last) - paths.start(first) > block.kMostExamples) --last;
      for (int i = last; i < std::min(last + paths_per_block, paths.count()); ++i) {
        // Nodes near the root are in cache anyway.
        for (int64_t step = 0; step + 8 < paths.length(i); ++step)
          block.list.prefetch(paths.edge(i, step) >> 1);
      }
      add_losses(block, batch, paths, first, last);
    }
  }
}

}  // namespace

void hsigmoid_loss(Table table, TreeBatch batch, const void* input, LossOutputs out) {
  dispatch(table.dtype, [&]<class T>() {
    parallel_for(batch.examples, row_grain(table, 16), [&](int64_t begin, int64_t end) {
      hsigmoid_examples<T>(table, batch, static_cast<const Acc<T>*>(input), out, begin, end);
    });
  });
}

bool find_cut_paths(RowIds recorded, int64_t* any_cut) {
  *any_cut = 0;
  for (int64_t n = 0; n < recorded.examples; ++n) *any_cut |= recorded.ids[(n + 1) * recorded.width - 1] >= 0;
  return *any_cut;
}

// Each node belongs to one thread, which visits the examples in order.
void add_unrecorded_steps(Table table, TreeBatch batch, const void* input, const void* scales,
                          RowIds recorded, GradientRows result) {
  const int64_t threads = thread_count();
  dispatch(table.dtype, [&]<class T>() {
    using A = Acc<T>;
    parallel_for(threads, 1, [&](int64_t begin, int64_t end) {
      RowList<T> list(table, 1);
      for (int64_t n = 0; n < batch.examples; ++n) {
        const A* x = static_cast<const A*>(input) + n * table.features;
        for (int64_t step = recorded.width, edge = batch.first_unrecorded_edge(recorded, n); edge >= 0;
             edge = batch.next_edge(edge, ++step)) {
          const int64_t node = edge >> 1, owner = node / 16 % threads;
          if (owner < begin || owner >= end) continue;
          list.clear();
          list.push(node);
          list.score(x);
          const A grad_logit = logistic_loss(list.values()[0], edge_sign<A>(edge)).grad_logit;
          const A weights[] = {1, grad_logit * static_cast<const A*>(scales)[n]};
          if (result.bias) static_cast<A*>(result.bias)[node] += weights[1];
          if (!result.weight) continue;
          A* const row = static_cast<A*>(result.weight) + node * table.features;
          const A* const terms[] = {row, x};
          combine_rows(terms, weights, 2, table.features, row);
        }
      }
    });
  });
}

}  // namespace torch_ops
