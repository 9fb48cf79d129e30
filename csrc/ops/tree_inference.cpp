// All of a tree's log-probabilities, and draws from them.
#include "common/topk.h"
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

#if !TORCH_OPS_CUDA_KERNELS
struct TopTensors {
  Tensor exclude, values, classes;
  TopRequest request;

  // `given` is (1, E) or (N, E).
  TopTensors(const Tensor& x, int64_t k, const OptionalTensor& given, int64_t class_count)
      : values(allocate({x.size(0), k}, x.scalar_type(), x)),
        classes(allocate({x.size(0), k}, at::kLong, x)) {
    request = {x.size(0), k, nullptr, 0, 0, write_pointer(values), write_pointer<int64_t>(classes)};
    if (!given) return;
    const bool is_shared = given->dim() == 2 && given->size(0) == 1;
    exclude = std::get<0>(
        checked_contiguous("exclude", given, at::kLong, {is_shared ? 1 : x.size(0), -1}, x).sort(1));
    request.exclude = read_pointer<int64_t>(exclude), request.excluded = exclude.size(1);
    request.exclude_stride = is_shared ? 0 : exclude.size(1);
    std::for_each_n(request.exclude, exclude.numel(), [&](int64_t id) {
      if (id != -1) check_id("exclude", id, class_count);
    });
  }
};

std::tuple<Tensor, Tensor> tree_topk_op(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                                        const Tensor& /*parent_edges*/, const Tensor& edge_vertices,
                                        int64_t k, const OptionalTensor& exclude) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  const Tensor x = checked_input(input, weight);
  const Tensor edges = checked_edges(edge_vertices, table, x);
  const TopTensors top(x, k, exclude, table.rows + 1);
  tree_topk(table, {read_pointer<int64_t>(edges), table.rows + 1}, read_pointer(x), top.request);
  return {top.values, top.classes};
}

#endif

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_tree_log_prob", &tree_log_prob_op);
  m.impl("_tree_sample", &tree_sample_op);
#if !TORCH_OPS_CUDA_KERNELS
  m.impl("_tree_topk", &tree_topk_op);
#endif
}

}  // namespace torch_ops
