// All of a tree's log-probabilities, and draws from them.
#include "common/tree.h"
#include "ops/rows.h"

namespace torch_ops {
namespace {

Tensor tree_log_prob_op(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                        [[maybe_unused]] const Tensor& parent_edges,
                        [[maybe_unused]] const Tensor& edge_vertices) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  const Tensor x = checked_input(input, weight);
  const Tensor biases = bias ? checked_reals("bias", bias, bias->sizes(), x) : Tensor();
  Tensor out = allocate({x.size(0), table.rows + 1}, x.scalar_type(), x);
#if TORCH_OPS_CUDA_KERNELS
  const Tensor edges = checked_edges(parent_edges, table, x), rows = weight.to(x.scalar_type()).t();
  const Tensor logits = (bias ? biases.flatten().addmm(x, rows) : x.mm(rows)).contiguous();
  leaf_log_probs(float_dtype("input", x),
                 {read_pointer<int64_t>(edges), table.rows + 1, nullptr, x.size(0), 0}, read_pointer(logits),
                 write_pointer(out));
#else
  const Tensor edges = checked_edges(edge_vertices, table, x);
  tree_log_prob(table, {read_pointer<int64_t>(edges), table.rows + 1}, read_pointer(biases), read_pointer(x),
                x.size(0), write_pointer(out));
#endif
  return out;
}

Tensor tree_sample_op(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                      const Tensor& edge_vertices, const Tensor& seed, int64_t draws) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  const Tensor x = checked_input(input, weight), edges = checked_edges(edge_vertices, table, x);
  check_tensor("seed", seed, at::kLong, {}, x);
  Tensor classes = allocate({x.size(0), draws}, at::kLong, x);
  tree_sample(table, {read_pointer<int64_t>(edges), table.rows + 1}, read_pointer(x), x.size(0), draws,
              read_pointer<int64_t>(seed), write_pointer<int64_t>(classes));
  return classes;
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_tree_log_prob", &tree_log_prob_op);
  m.impl("_tree_sample", &tree_sample_op);
}

}  // namespace torch_ops
