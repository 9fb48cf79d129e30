// All of a tree's log-probabilities, and draws from them.
#include "common/tree.h"
#include "cuda/rows.cuh"

namespace torch_ops {
namespace {

// A thread per example and class. Threads of one example share the nodes near the root through the cache.
template <class A>
__global__ void leaf_log_probs_kernel(TreeBatch batch, const A* logits, A* out) {
  const int64_t i = global_thread();
  if (i >= batch.examples * batch.classes) return;
  const A* own_logits = logits + i / batch.classes * (batch.classes - 1);
  A sum = 0;
  for (int64_t step = 0, edge = batch.first_edge_of_class(i % batch.classes); edge >= 0;
       edge = batch.next_edge(edge, ++step)) {
    sum -= logistic_loss(own_logits[edge >> 1], edge_sign<A>(edge)).value;
  }
  out[i] = sum;
}

// A warp per draw. All its lanes get the same logit, and so take the same path.
template <class T>
__global__ void tree_sample_kernel(Table table, TreeDescent tree, const Acc<T>* input, int64_t count,
                                   int64_t draws, const int64_t* seed, int64_t* classes) {
  const int64_t i = global_warp();
  if (i >= count) return;
  const Acc<T>* x = input + i / draws * table.features;
  const int64_t drawn = tree.draw(
      *seed, i, count, [&](int64_t node) { return warp_dot<T>(table, node, x) + table.bias_of<T>(node); });
  if (lane() == 0) classes[i] = drawn;
}

}  // namespace

void leaf_log_probs(Dtype dtype, TreeBatch batch, const void* logits, void* out) {
  dispatch_accumulator(dtype, [&]<class A>() {
    launch(leaf_log_probs_kernel<A>, thread_each(batch.examples * batch.classes), batch,
           static_cast<const A*>(logits), static_cast<A*>(out));
  });
}

void tree_sample(Table table, TreeDescent tree, const void* input, int64_t examples, int64_t draws,
                 const int64_t* seed, int64_t* classes) {
  dispatch(table.dtype, [&]<class T>() {
    launch(tree_sample_kernel<T>, warp_each(examples * draws), table, tree, static_cast<const Acc<T>*>(input),
           examples * draws, draws, seed, classes);
  });
}

}  // namespace torch_ops
