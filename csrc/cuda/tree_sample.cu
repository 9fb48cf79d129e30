#include "common/tree.h"
#include "cuda/rows.cuh"

namespace torch_ops {
namespace {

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

void tree_sample(Table table, TreeDescent tree, const void* input, int64_t examples, int64_t draws,
                 const int64_t* seed, int64_t* classes) {
  dispatch(table.dtype, [&]<class T>() {
    launch(tree_sample_kernel<T>, warp_each(examples * draws), table, tree, static_cast<const Acc<T>*>(input),
           examples * draws, draws, seed, classes);
  });
}

}  // namespace torch_ops
