// Each edge's log-probability is taken once, and each class then adds up those on its path.
#include "common/tree.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

constexpr int kExamplesPerWalk = 8;

// A thread per example and node. The scratch is (N, 2V - 2), by edge.
template <class A>
__global__ void edge_log_probs_kernel(LeafLogProbs request) {
  const int64_t i = global_thread(), nodes = request.ascent.classes - 1;
  if (i >= request.ascent.examples * nodes) return;
  const int64_t n = i / nodes, node = i % nodes;
  A logit = static_cast<const A*>(request.values)[n * (nodes + 1) + node];
  if (request.bias) logit += static_cast<const A*>(request.bias)[node];
  A children[2];
  child_log_probs(logit, A(0), children);
  for (int bit = 0; bit < 2; ++bit) static_cast<A*>(request.scratch)[2 * i + bit] = children[bit];
}

// A thread per class and a few examples, which share its walk. Edges near the root come from the cache.
template <class A>
__global__ void leaf_log_probs_kernel(LeafLogProbs request) {
  const TreeBatch& tree = request.ascent;
  const int64_t id = global_thread() % tree.classes,
                first = global_thread() / tree.classes * kExamplesPerWalk;
  if (first >= tree.examples) return;
  const int64_t edges = 2 * tree.classes - 2, count = tree.examples - first;
  const A* const steps = static_cast<const A*>(request.scratch) + first * edges;
  A sums[kExamplesPerWalk] = {};
  for (int64_t step = 0, edge = tree.first_edge_of_class(id); edge >= 0;
       edge = tree.next_edge(edge, ++step)) {
#pragma unroll
    for (int i = 0; i < kExamplesPerWalk; ++i) {
      if (i < count) sums[i] += steps[i * edges + edge];
    }
  }
#pragma unroll
  for (int i = 0; i < kExamplesPerWalk; ++i) {
    if (i < count) static_cast<A*>(request.values)[(first + i) * tree.classes + id] = sums[i];
  }
}

}  // namespace

int64_t leaf_scratch_width(int64_t classes) { return 2 * classes - 2; }

void leaf_log_probs(const LeafLogProbs& request) {
  const int64_t examples = request.ascent.examples, classes = request.ascent.classes;
  dispatch_accumulator(request.dtype, [&]<class A>() {
    launch(edge_log_probs_kernel<A>, thread_each(examples * (classes - 1)), request);
    launch(leaf_log_probs_kernel<A>, thread_each(ceil_div(examples, kExamplesPerWalk) * classes), request);
  });
}

}  // namespace torch_ops
