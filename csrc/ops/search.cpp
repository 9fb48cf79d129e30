// Top-k, sampling and the passes over a whole table. On a GPU these run on ATen's matrix products instead.
#include "common/topk.h"
#include "ops/rows.h"

#if !TORCH_OPS_CUDA_KERNELS

namespace torch_ops {
namespace {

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

Tensor checked_edges(const Tensor& edge_vertices, const Table& table, const Tensor& x) {
  return checked_contiguous("tree", edge_vertices, at::kLong, {2 * table.rows + 1}, x);
}

std::tuple<Tensor, Tensor> tree_topk_op(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                                        const Tensor& /*parent_edges*/, const Tensor& edge_vertices,
                                        int64_t k, const OptionalTensor& exclude) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  const Tensor x = checked_input(input, weight), edges = checked_edges(edge_vertices, table, x);
  const TopTensors top(x, k, exclude, table.rows + 1);
  tree_topk(table, {read_pointer<int64_t>(edges), table.rows + 1}, read_pointer(x), top.request);
  return {top.values, top.classes};
}

Tensor tree_log_prob_op(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                        const Tensor& /*parent_edges*/, const Tensor& edge_vertices) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  const Tensor x = checked_input(input, weight), edges = checked_edges(edge_vertices, table, x);
  const Tensor biases = bias ? checked_reals("bias", bias, bias->sizes(), x) : Tensor();
  Tensor out = allocate({x.size(0), table.rows + 1}, x.scalar_type(), x);
  tree_log_prob(table, {read_pointer<int64_t>(edges), table.rows + 1}, read_pointer(biases), read_pointer(x),
                x.size(0), write_pointer(out));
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
              *read_pointer<int64_t>(seed), write_pointer<int64_t>(classes));
  return classes;
}

std::tuple<Tensor, Tensor, Tensor> scan_logits_op(const Tensor& input, const Tensor& weight,
                                                  const OptionalTensor& bias, int64_t k,
                                                  const OptionalTensor& exclude,
                                                  const OptionalTensor& skipped, bool needs_log_sums) {
  const CallScope scope(input);
  const Table table = checked_table(weight, std::nullopt, input);
  const Tensor x = checked_input(input, weight), shifts = checked_reals("bias", bias, {table.rows}, x);
  const Tensor skipped_ids = checked_contiguous("skipped", skipped, at::kLong, {x.size(0)}, x);
  const TopTensors top(x, k, exclude, table.rows);
  Tensor log_sums = allocate({needs_log_sums ? x.size(0) : 0}, x.scalar_type(), x);
  scan_logits(table, read_pointer(shifts), read_pointer(x), top.request, read_pointer<int64_t>(skipped_ids),
              needs_log_sums ? write_pointer(log_sums) : nullptr);
  return {top.values, top.classes, log_sums};
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_scan_logits", &scan_logits_op);
  m.impl("_tree_log_prob", &tree_log_prob_op);
  m.impl("_tree_topk", &tree_topk_op);
  m.impl("_tree_sample", &tree_sample_op);
}

}  // namespace torch_ops

#endif
