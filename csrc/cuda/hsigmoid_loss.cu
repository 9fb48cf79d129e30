#include "common/tree.h"
#include "cuda/rows.cuh"

namespace torch_ops {
namespace {

// A warp per example. All lanes walk the path together, and lane j keeps every 32nd edge from the j-th.
template <class T>
__global__ void hsigmoid_kernel(Table table, TreeBatch batch, const Acc<T>* input, LossOutputs out) {
  using A = Acc<T>;
  const int64_t n = global_warp();
  if (n >= batch.examples) return;
  A loss = 0;
  int64_t edge = batch.first_edge(n);
  for (int64_t first = 0; first == 0 || edge >= 0 || first < out.width; first += kWarp) {
    int64_t own_edge = -1;
    for (int j = 0; j < kWarp && edge >= 0; ++j) {
      if (j == lane()) own_edge = edge;
      edge = batch.next_edge(edge, first + j + 1);
    }
    const int64_t node = own_edge >> 1, step = first + lane();
    const auto term =
        logistic_loss(lane_logit<T>(table, node, input + n * table.features), edge_sign<A>(own_edge));
    const A grad_logit = node < 0 ? A(0) : term.grad_logit;
    if (node >= 0) loss += term.value;
    if (step < out.width) {
      out.rows[n * out.width + step] = node;
      static_cast<A*>(out.grad_logits)[n * out.width + step] = grad_logit;
    }
    if (out.grad_input) {
      A* const grad_input = static_cast<A*>(out.grad_input) + n * table.features;
      add_lane_rows<T>(table, node, grad_logit, first == 0, grad_input);
    }
  }
  loss = warp_sum(loss);
  if (lane() == 0) out.set_loss(n, loss, !batch.is_ignored(n));
}

// One block. Threads that find such a path all write the same value.
__global__ void find_cut_paths_kernel(RowIds recorded, int64_t* any_cut) {
  if (threadIdx.x == 0) *any_cut = 0;
  __syncthreads();
  for (int64_t n = threadIdx.x; n < recorded.examples; n += blockDim.x) {
    if (recorded.ids[(n + 1) * recorded.width - 1] >= 0) *any_cut = 1;
  }
}

// Adds the steps of one example's path, from `edge` on, whose nodes belong to this warp.
template <class T, class A = Acc<T>>
__device__ void add_own_steps(const Table& table, const TreeBatch& batch, const A* x, A scale, int64_t edge,
                              int64_t step, const GradientRows& result) {
  const int64_t warps = int64_t(gridDim.x) * blockDim.x / kWarp;
  for (; edge >= 0; edge = batch.next_edge(edge, ++step)) {
    const int64_t node = edge >> 1;
    if (node % warps != global_warp()) continue;
    const A logit = warp_dot<T>(table, node, x) + table.bias_of<T>(node);
    const A grad_logit = logistic_loss(logit, edge_sign<A>(edge)).grad_logit * scale;
    for (int64_t d = lane(); result.weight && d < table.features; d += kWarp) {
      static_cast<A*>(result.weight)[node * table.features + d] += grad_logit * x[d];
    }
    if (result.bias && lane() == 0) static_cast<A*>(result.bias)[node] += grad_logit;
  }
}

// Each node belongs to one warp, so no two write one row. A warp looks at 32 examples at once, and walks
// only the paths that were cut, from where they were cut.
template <class T>
__global__ void unrecorded_steps_kernel(Table table, TreeBatch batch, const Acc<T>* input,
                                        const Acc<T>* scales, RowIds recorded, GradientRows result) {
  for (int64_t first = 0; first < batch.examples; first += kWarp) {
    const int64_t own = first + lane();
    const int64_t edge = own < batch.examples ? batch.first_unrecorded_edge(recorded, own) : -1;
    for (unsigned cut = __ballot_sync(kAllLanes, edge >= 0); cut; cut &= cut - 1) {
      const int owner = __ffs(cut) - 1;
      add_own_steps<T>(table, batch, input + (first + owner) * table.features, scales[first + owner],
                       __shfl_sync(kAllLanes, edge, owner), recorded.width, result);
    }
  }
}

}  // namespace

void hsigmoid_loss(Table table, TreeBatch batch, const void* input, LossOutputs out) {
  dispatch(table.dtype, [&]<class T>() {
    launch(hsigmoid_kernel<T>, row_grid(batch.examples), table, batch, static_cast<const Acc<T>*>(input),
           out);
  });
}

bool find_cut_paths(RowIds recorded, int64_t* any_cut) {
  launch(find_cut_paths_kernel, {1, kBlock}, recorded, any_cut);
  return true;
}

void add_unrecorded_steps(Table table, TreeBatch batch, const void* input, const void* scales,
                          RowIds recorded, GradientRows result) {
  dispatch(table.dtype, [&]<class T>() {
    launch(unrecorded_steps_kernel<T>, warp_each(std::min<int64_t>(table.rows, 64)), table, batch,
           static_cast<const Acc<T>*>(input), static_cast<const Acc<T>*>(scales), recorded, result);
  });
}

}  // namespace torch_ops
