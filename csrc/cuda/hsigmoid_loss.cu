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

// Each node belongs to one warp, which visits the examples in order. So no two warps write one row.
template <class T>
__global__ void unrecorded_steps_kernel(Table table, TreeBatch batch, const Acc<T>* input,
                                        const Acc<T>* scales, int64_t width, const int64_t* any_cut,
                                        GradientRows result) {
  using A = Acc<T>;
  if (!*any_cut) return;
  const int64_t warps = int64_t(gridDim.x) * blockDim.x / kWarp;
  for (int64_t n = 0; n < batch.examples; ++n) {
    const A* x = input + n * table.features;
    for (int64_t step = 0, edge = batch.first_edge(n); edge >= 0; edge = batch.next_edge(edge, ++step)) {
      const int64_t node = edge >> 1;
      if (step < width || node % warps != global_warp()) continue;
      const A logit = warp_dot<T>(table, node, x) + table.bias_of<T>(node);
      const A weight = logistic_loss(logit, edge_sign<A>(edge)).grad_logit * scales[n];
      for (int64_t d = lane(); result.weight && d < table.features; d += kWarp) {
        static_cast<A*>(result.weight)[node * table.features + d] += weight * x[d];
      }
      if (result.bias && lane() == 0) static_cast<A*>(result.bias)[node] += weight;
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

void add_unrecorded_steps(Table table, TreeBatch batch, const void* input, const void* scales, int64_t width,
                          const int64_t* any_cut, GradientRows result) {
  dispatch(table.dtype, [&]<class T>() {
    launch(unrecorded_steps_kernel<T>, warp_each(std::min<int64_t>(table.rows, 256)), table, batch,
           static_cast<const Acc<T>*>(input), static_cast<const Acc<T>*>(scales), width, any_cut, result);
  });
}

}  // namespace torch_ops
