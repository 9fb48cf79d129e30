// A tree's log-probabilities, its likeliest classes, and draws from it.
#include "common/topk.h"
#include "ops/product.h"
#include "ops/rows.h"

namespace torch_ops {
namespace {

Tensor tree_log_prob_op(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                        const Tensor& parent_edges, const Tensor& edge_vertices, at::ScalarType operands) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  float_dtype("input", input);
  check_tensor("input", input, input.scalar_type(), {-1, table.features}, weight);
  const Tensor parents = checked_edges(parent_edges, table, input);
  const Tensor vertices = checked_edges(edge_vertices, table, input);
  const int64_t examples = input.size(0), classes = table.rows + 1;
  const Tensor values = allocate({examples, classes}, accumulator_type(weight), input);
  const Tensor scratch = allocate({examples, leaf_scratch_width(classes)}, values.scalar_type(), input);
  const Tensor biases = bias ? checked_reals("bias", bias, bias->sizes(), values) : Tensor();
  multiply_into(values.narrow(1, 0, table.rows), input, weight.t(), operands);
  leaf_log_probs(
      {.dtype = table.dtype,
       .ascent = {.parent_edges = read_pointer<int64_t>(parents), .classes = classes, .examples = examples},
       .descent = {read_pointer<int64_t>(vertices), classes},
       .bias = read_pointer(biases),
       .values = write_pointer(values),
       .scratch = write_pointer(scratch)});
  return values;
}

// The values, the classes, and the examples for which the search gave up. `exclude` is (1, E) or (N, E).
std::tuple<Tensor, Tensor, Tensor> tree_search_op(const Tensor& input, const Tensor& weight,
                                                  const OptionalTensor& bias, const Tensor& edge_vertices,
                                                  int64_t k, const OptionalTensor& exclude) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  const Tensor x = checked_input(input, weight), edges = checked_edges(edge_vertices, table, x);
  const int64_t examples = x.size(0);
  const bool is_shared = exclude && exclude->dim() == 2 && exclude->size(0) == 1;
  Tensor excluded = checked_contiguous("exclude", exclude, at::kLong, {is_shared ? 1 : examples, -1}, x);
  if (exclude) excluded = std::get<0>(excluded.sort(1));
  const int64_t width = exclude ? excluded.size(1) : 0;
  const Tensor values = allocate({examples, k}, x.scalar_type(), x);
  const Tensor classes = allocate({examples, k}, at::kLong, x);
  const Tensor gave_up = allocate({examples}, at::kBool, x);
  const TopRequest request{.examples = examples,
                           .k = k,
                           .exclude = read_pointer<int64_t>(excluded),
                           .excluded = width,
                           .exclude_stride = is_shared ? 0 : width,
                           .values = write_pointer(values),
                           .classes = write_pointer<int64_t>(classes)};
  tree_topk(table, {read_pointer<int64_t>(edges), table.rows + 1}, read_pointer(x), request,
            write_pointer<bool>(gave_up));
  return {values, classes, gave_up.nonzero()};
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
  m.impl("_tree_search", &tree_search_op);
  m.impl("_tree_sample", &tree_sample_op);
}

}  // namespace torch_ops
