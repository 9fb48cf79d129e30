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

}  // namespace

void tree_topk(Table table, TreeDescent tree, const void* input, TopRequest request, bool* gave_up) {
  // Scoring all classes costs an example about what a 16th of the nodes cost here, if others share the
  // product.
  const int64_t budget = request.examples < 16 ? tree.classes : tree.classes / 16 + 64;
  dispatch(table.dtype, [&]<class T>() {
    using A = Acc<T>;
    parallel_for(request.examples, row_grain(table, 256), [&](int64_t begin, int64_t end) {
      ExampleSearch<T> search(table, tree);
      BestClasses<A> best;
      for (int64_t n = begin, failures = 0; n < end; ++n) {
        check_interrupt();
        best.start(request, n);
        // Once nearly all examples have been too hard, the rest are likely to be.
        const bool is_hopeless = failures >= 4 && failures * 8 >= (n - begin) * 7;
        gave_up[n] =
            is_hopeless || !search.run(static_cast<const A*>(input) + n * table.features, best, budget);
        failures += gave_up[n];
        if (!gave_up[n]) best.finish();
      }
    });
  });
}

}  // namespace torch_ops
