// Turns each row of products into log-probabilities in place, from the root down.
#include "cpu/rows.h"

#include <memory>

#include "common/tree.h"

namespace torch_ops {
namespace {

// The inner nodes, each after its parent. Every vertex must be reached exactly once.
std::vector<int64_t> nodes_from_root(TreeDescent tree) {
  std::vector<int64_t> order(tree.classes + 1);
  std::vector<uint8_t> reached(2 * tree.classes - 1);
  int64_t count = 0;
  const auto reach = [&](int64_t vertex) {
    check_value(!reached[vertex]++, kDamagedTree);
    order[count] = vertex;
    count += tree.class_of(vertex) < 0;
  };
  reach(tree.root());
  for (int64_t i = 0; i < count; ++i) {
    for (const int bit : {0, 1}) reach(tree.vertex_at(2 * order[i] + bit));
  }
  check_value(count == tree.classes - 1, kDamagedTree);
  order.resize(count);
  return order;
}

}  // namespace

int64_t leaf_scratch_width(int64_t) { return 0; }

void leaf_log_probs(const LeafLogProbs& request) {
  const TreeDescent tree = request.descent;
  const int64_t examples = request.ascent.examples, classes = tree.classes, nodes = classes - 1;
  if (examples == 0) return;
  const std::vector<int64_t> order = nodes_from_root(tree);
  dispatch_accumulator(request.dtype, [&]<class A>() {
    const A* const bias = static_cast<const A*>(request.bias);
    parallel_for(examples, grain_for(16 * classes), [&](int64_t begin, int64_t end) {
      const std::unique_ptr<A[]> scratch(new A[4 * classes]);
      A* const steps = scratch.get();     // (2, nodes): the log-probability of each edge
      A* const sums = steps + 2 * nodes;  // (vertices,)
      for (int64_t n = begin; n < end; ++n) {
        check_interrupt();
        A* const row = static_cast<A*>(request.values) + n * classes;
        simd::for_each_vector<A>(nodes, [&](int64_t node, int lanes) SIMD_LAMBDA {
          simd::Vec<A> logits = simd::load(row + node, lanes), children[2];
          if (bias) logits += simd::load(bias + node, lanes);
          child_log_probs(logits, simd::Vec<A>{}, children);
          simd::store(steps + node, children[0], lanes);
          simd::store(steps + nodes + node, children[1], lanes);
        });
        sums[tree.root()] = 0;
        for (const int64_t node : order) {
          const A sum = sums[node];
          sums[tree.edge_vertices[2 * node]] = sum + steps[node];
          sums[tree.edge_vertices[2 * node + 1]] = sum + steps[nodes + node];
        }
        std::copy_n(sums + nodes, classes, row);
      }
    });
  });
}

}  // namespace torch_ops
