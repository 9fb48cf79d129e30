// The logits of all nodes go into the output, and each row is then turned into log-probabilities in place.
#include "cpu/tile_logits.h"

#include "common/topk.h"

namespace torch_ops {
namespace {

// The inner nodes, each after its parent. Every vertex must be reached exactly once.
std::vector<int64_t> nodes_from_root(TreeDescent tree) {
  std::vector<int64_t> order(tree.classes + 1);
  std::vector<uint8_t> reached(2 * tree.classes - 1);
  int64_t count = 0;
  const auto reach = [&](int64_t vertex) {
    check_value(!reached[vertex]++, kDamagedTree);
    order[count] = vertex, count += tree.class_of(vertex) < 0;
  };
  reach(tree.root());
  for (int64_t i = 0; i < count; ++i)
    reach(tree.vertex_at(2 * order[i])), reach(tree.vertex_at(2 * order[i] + 1));
  check_value(count == tree.classes - 1, kDamagedTree);
  order.resize(count);
  return order;
}

}  // namespace

void tree_log_prob(Table table, TreeDescent tree, const void* biases, const void* input, int64_t examples,
                   void* out) {
  if (examples == 0) return;
  const int64_t nodes = table.rows, classes = tree.classes;
  const std::vector<int64_t> order = nodes_from_root(tree);
  const Logits logits{.operands = table.dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32,
                      .examples = examples,
                      .classes = nodes,
                      .features = table.features,
                      .input = input,
                      .weight = {table.dtype, table.weight, table.row_stride, table.column_stride},
                      .bias = biases};
  all_logits(logits, out, classes);
  dispatch_accumulator(table.dtype, [&]<class A>() {
    parallel_for(examples, grain_for(16 * classes), [&](int64_t begin, int64_t end) {
      gemm::Buffer<A> scratch;
      A *const steps = scratch.reserve(4 * classes), *const sums =
                                                         steps + 2 * nodes;  // (2, nodes), (vertices,)
      for (A* row = static_cast<A*>(out) + begin * classes; row < static_cast<A*>(out) + end * classes;
           row += classes) {
        simd::for_each_vector<A>(nodes, [&](int64_t node, int lanes) SIMD_LAMBDA {
          simd::Vec<A> logits = simd::load(row + node, lanes), children[2];
          child_log_probs(logits, simd::Vec<A>{}, children);
          simd::store(steps + node, children[0], lanes),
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
