// Top-k and the passes over a whole table. On a GPU these run on ATen's matrix products instead.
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

Tensor all_logits_op(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  const CallScope scope(input);
  const Table table = checked_table(weight, std::nullopt, input);
  const Tensor x = checked_input(input, weight), shifts = checked_reals("bias", bias, {table.rows}, x);
  Tensor logits = allocate({x.size(0), table.rows}, x.scalar_type(), x);
  all_logits(table, read_pointer(shifts), read_pointer(x), x.size(0), write_pointer(logits), table.rows);
  return logits;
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

std::tuple<Tensor, Tensor, Tensor> log_sum_backward_op(const Tensor& grad, const Tensor& input,
                                                       const Tensor& weight, const OptionalTensor& bias,
                                                       const Tensor& skipped, const Tensor& log_sums,
                                                       bool needs_table) {
  const CallScope scope(grad);
  const Table table = checked_table(weight, std::nullopt, grad);
  const Tensor x = checked_input(input, weight), shifts = checked_reals("bias", bias, {table.rows}, x);
  const Tensor scales = checked_reals("grad", grad, {x.size(0)}, x),
               sums = checked_reals("log_sums", log_sums, {x.size(0)}, x);
  const Tensor skipped_ids = checked_contiguous("skipped", skipped, at::kLong, {x.size(0)}, x);
  const int64_t rows = needs_table ? table.rows : 0;
  const Tensor grad_input = allocate(x.sizes(), x.scalar_type(), x),
               grad_weight = allocate({rows, table.features}, x.scalar_type(), x),
               grad_bias = allocate({rows}, x.scalar_type(), x);
  log_sum_backward(
      table, read_pointer(shifts), read_pointer(x),
      {x.size(0), read_pointer<int64_t>(skipped_ids), read_pointer(sums), read_pointer(scales),
       write_pointer(grad_input), write_pointer(grad_weight), rows ? write_pointer(grad_bias) : nullptr});
  return {grad_input.to(input.scalar_type()), grad_weight.to(weight.scalar_type()), grad_bias};
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_all_logits", &all_logits_op);
  m.impl("_scan_logits", &scan_logits_op);
  m.impl("_log_sum_backward", &log_sum_backward_op);
  m.impl("_tree_topk", &tree_topk_op);
}

}  // namespace torch_ops

#endif
