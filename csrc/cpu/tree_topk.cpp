#include "cpu/rows.h"

#include "cpu/best_classes.h"

namespace torch_ops {
namespace {

// Nearly best-first search for one example. In place of a heap it has a bar, which it lowers in steps: all
// nodes over the bar are opened in batches, which fills the vector lanes and overlaps the cache misses.
template <class T>
class ExampleSearch {
  using A = Acc<T>;
  static constexpr int kLanes = simd::kLanes<A>, kBatch = 32;
  static constexpr A kBarStep = 1;
  struct Node {
    int64_t id;
    A score;
  };

 public:
  ExampleSearch(const Table& table, TreeDescent tree) : tree_(tree), list_(table, kBatch) {}

  // False if it gives up after opening `budget` nodes.
  bool run(const A* x, BestClasses<A>& best, int64_t budget) {
    open_.clear();
    waiting_.clear();
    bar_ = -kBarStep;
    reach(tree_.root(), 0, best);
    for (int64_t opened = 0; !open_.empty() || lower_bar(best.floor());) {
      if (opened > budget) return false;
      opened += open_batch(x, best);
      check_value(opened < tree_.classes, kDamagedTree);
    }
    return true;
  }

 private:
  SIMD_INLINE void reach(int64_t vertex, A score, BestClasses<A>& best) {
    if (score <= best.floor()) return;
    if (tree_.class_of(vertex) >= 0 || score != score) return best.offer(score, tree_.class_of(vertex));
    list_.prefetch(vertex);
    __builtin_prefetch(tree_.edge_vertices + 2 * vertex);
    std::vector<Node>& nodes = score >= bar_ ? open_ : waiting_;
    nodes.push_back({vertex, score});
  }

  bool lower_bar(A floor) {
    A highest = -INFINITY;
    for (const Node& node : waiting_) highest = std::max(highest, node.score);
    if (highest <= floor) return false;
    bar_ = std::max(highest - kBarStep, floor);
    open_.resize(waiting_.size());
    size_t opened = 0, kept = 0;
    for (const Node node : waiting_) {
      open_[opened] = node;
      waiting_[kept] = node;
      opened += node.score >= bar_;
      kept += (node.score < bar_) & (node.score > floor);
    }
    open_.resize(opened);
    waiting_.resize(kept);
    return true;
  }

  int open_batch(const A* x, BestClasses<A>& best) {
    int64_t ids[kBatch];
    A scores[kBatch], children[2][kBatch];
    for (list_.clear(); !open_.empty() && list_.size() < kBatch; open_.pop_back()) {
      if (open_.back().score <= best.floor()) continue;
      ids[list_.size()] = open_.back().id;
      scores[list_.size()] = open_.back().score;
      list_.push(open_.back().id);
    }
    list_.score(x);
    for (int i = 0; i < list_.size(); i += kLanes) {
      simd::Vec<A> pair[2];
      child_log_probs(simd::load(list_.values() + i),
                      simd::load(scores + i, std::min<int>(kLanes, list_.size() - i)), pair);
      simd::store(children[0] + i, pair[0]);
      simd::store(children[1] + i, pair[1]);
    }
    for (int i = 0; i < list_.size(); ++i) {
      for (const int bit : {0, 1}) reach(tree_.vertex_at(2 * ids[i] + bit), children[bit][i], best);
    }
    return list_.size();
  }

  const TreeDescent tree_;
  RowList<T> list_;
  std::vector<Node> open_, waiting_;
  A bar_;
};

// Depth-first search for several examples, one in each vector lane. When a model is flat, little can be
// skipped, and this reads each row once for all the lanes.
template <class T>
void search_in_lanes(const Table& table, TreeDescent tree, const Acc<T>* input, const TopRequest& request,
                     const int64_t* examples, int count) {
  using A = Acc<T>;
  using V = simd::Vec<A>;
  std::vector<V> columns(table.features);
  std::vector<A> row(table.features);
  BestClasses<A> best[simd::kLanes<A>];
  V floors = simd::broadcast<A>(INFINITY);
  for (int i = 0; i < count; ++i) {
    for (int64_t d = 0; d < table.features; ++d) columns[d][i] = input[examples[i] * table.features + d];
    best[i].start(request, examples[i]);
    floors[i] = best[i].floor();
  }
  // NaN counts as promising, so that it reaches a class and spoils its example.
  const auto lead = [&](V scores) SIMD_LAMBDA {
    return simd::max(simd::keep_first(scores == scores ? scores - floors : V{} + 1, count));
  };

  struct Node {
    V scores;
    int64_t vertex;
  };
  std::vector<Node> stack{{V{}, tree.root()}};
  RowList<T> list(table, 1);
  list.values()[0] = 1;
  for (int64_t opened = 0; !stack.empty();) {
    const Node node = stack.back();
    stack.pop_back();
    if (lead(node.scores) <= 0) continue;
    if (const int64_t id = tree.class_of(node.vertex); id >= 0) {
      for (int i = 0; i < count; ++i) {
        best[i].offer(node.scores[i], id);
        floors[i] = best[i].floor();
      }
      continue;
    }
    check_value(++opened < tree.classes, kDamagedTree);
    const int64_t below[2] = {tree.vertex_at(2 * node.vertex), tree.vertex_at(2 * node.vertex + 1)};
    list.prefetch(below[0]);
    list.prefetch(below[1]);
    list.clear();
    list.push(node.vertex);
    list.combine(row.data());
    V sums[4] = {simd::broadcast(table.bias_of<T>(node.vertex))};
    int64_t d = 0;
    for (; d + 4 <= table.features; d += 4) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) sums[j] += row[d + j] * columns[d + j];
    }
    for (; d < table.features; ++d) sums[0] += row[d] * columns[d];
    V children[2];
    child_log_probs((sums[0] + sums[1]) + (sums[2] + sums[3]), node.scores, children);
    for (const int bit : {1, 0}) stack.push_back({children[bit], below[bit]});
  }
  for (int i = 0; i < count; ++i) best[i].finish();
}

}  // namespace

// It never gives up, since a search in lanes is as fast as scoring all classes.
void tree_topk(Table table, TreeDescent tree, const void* input, TopRequest request, bool* gave_up) {
  std::fill_n(gave_up, request.examples, false);
  dispatch(table.dtype, [&]<class T>() {
    using A = Acc<T>;
    const A* const x = static_cast<const A*>(input);
    parallel_for(request.examples, row_grain(table, 256), [&](int64_t begin, int64_t end) {
      ExampleSearch<T> search(table, tree);
      BestClasses<A> best;
      // A search in lanes costs about what 1/8 of the nodes cost one by one, if the lanes are full.
      const int64_t budget = end - begin < simd::kLanes<A> / 2 ? tree.classes : tree.classes / 16 + 64;
      std::vector<int64_t> hard;
      for (int64_t n = begin; n < end; ++n) {
        check_interrupt();
        best.start(request, n);
        // Once nearly all examples have been hard, the rest are likely to be.
        const bool is_hopeless = hard.size() >= 4 && int64_t(hard.size()) * 8 >= (n - begin) * 7;
        if (!is_hopeless && search.run(x + n * table.features, best, budget)) {
          best.finish();
        } else {
          hard.push_back(n);
        }
      }
      for (size_t i = 0; i < hard.size(); i += simd::kLanes<A>) {
        check_interrupt();
        search_in_lanes<T>(table, tree, x, request, &hard[i],
                           std::min<size_t>(simd::kLanes<A>, hard.size() - i));
      }
    });
  });
}

}  // namespace torch_ops
