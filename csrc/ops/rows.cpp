#include "ops/rows.h"

#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#if TORCH_OPS_CUDA_KERNELS
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#endif

namespace torch_ops {

Table checked_table(const Tensor& weight, const OptionalTensor& bias, const Tensor& on_device_of) {
  const Dtype dtype = float_dtype("weight", weight);
  check_tensor("weight", weight, weight.scalar_type(), {-1, -1}, on_device_of);
  const int64_t rows = weight.size(0), features = weight.size(1), bias_shape[] = {rows, 1};
  if (bias)
    check_tensor("bias", *bias, weight.scalar_type(), {bias_shape, bias->dim() == 2 ? 2u : 1u}, weight);
  return {dtype,
          read_pointer(weight),
          bias ? read_pointer(*bias) : nullptr,
          rows,
          features,
          features ? weight.stride(0) : 0,
          features > 1 ? weight.stride(1) : 1,
          bias ? bias->stride(0) : 0};
}

Tensor checked_input(const Tensor& input, const Tensor& weight) {
  float_dtype("input", input);
  check_tensor("input", input, input.scalar_type(), {-1, weight.size(1)}, weight);
  const auto type = accumulator_type(weight);
  return (input.scalar_type() == type ? input : input.to(type)).contiguous();
}

std::tuple<Tensor, Tensor> table_gradient(const GradientTerms& terms, at::TensorList ids,
                                          GradientLayout layout) {
  TORCH_CHECK_VALUE(layout.table_rows >= 0 && layout.bias_dim >= 0 && layout.bias_dim <= 2,
                    "invalid table shape");
  const Tensor& here = ids[0];
#if TORCH_OPS_CUDA_KERNELS
  const Tensor all_ids = ids.size() == 1 ? here.flatten() : at::cat({here.flatten(), ids[1]});
  const auto [sorted_ids, order] = all_ids.sort(std::optional(true), 0);
  const int64_t count = all_ids.numel();
  Tensor ranks;
  if (layout.sparse && count) {
    ranks = sorted_ids.ne(at::constant_pad_nd(sorted_ids, {1, -1}, -1)).cumsum(0);
  }
  const int64_t touched = ranks.defined() ? ranks[count - 1].item<int64_t>() : 0;
  const Tensor scratch = allocate({ceil_div(count, kTermsPerWarp), 2, terms.features + 1},
                                  layout.type == at::kDouble ? at::kDouble : at::kFloat, here);
  const DeviceSortedTerms sorted{read_pointer<int64_t>(sorted_ids), read_pointer<int64_t>(order),
                                 read_pointer<int64_t>(ranks), count, write_pointer(scratch)};
#else
  const SortedTerms sorted = sort_terms(terms, layout.table_rows);
  const int64_t touched = sorted.starts.size() - 1;
#endif

  const int64_t slots = layout.sparse ? touched : layout.table_rows;
  const auto bias_shape = [&](int64_t rows) {
    return layout.bias_dim == 2 ? at::DimVector{rows, 1} : at::DimVector{layout.bias_dim ? rows : 0};
  };
  Tensor weight = allocate({slots, terms.features}, layout.type, here);
  Tensor bias = allocate(bias_shape(slots), layout.type, here);
  const Tensor indices = layout.sparse ? allocate({1, slots}, at::kLong, here) : Tensor();
  // The bias gets indices of its own, since PyTorch may add a later gradient to either in place.
  const Tensor bias_indices =
      layout.sparse && layout.bias_dim ? allocate({1, slots}, at::kLong, here) : Tensor();
  const GradientRows result{float_dtype("dtype", weight),    layout.table_rows,
                            write_pointer(weight),           layout.bias_dim ? write_pointer(bias) : nullptr,
                            write_pointer<int64_t>(indices), write_pointer<int64_t>(bias_indices)};
  if (TORCH_OPS_CUDA_KERNELS && !layout.sparse) weight.zero_(), bias.zero_();
  if (slots || !layout.sparse) sum_terms(terms, sorted, result);
  if (!layout.sparse) return {weight, bias};

  const auto coo = [](at::IntArrayRef shape, const Tensor& indices, const Tensor& values) {
    return at::_sparse_coo_tensor_with_dims_and_tensors(1, values.dim() - 1, shape, indices, values,
                                                        values.options().layout(at::kSparse),
                                                        /*is_coalesced=*/true);
  };
  return {coo({layout.table_rows, terms.features}, indices, weight),
          layout.bias_dim ? coo(bias_shape(layout.table_rows), bias_indices, bias) : bias};
}

namespace {

RowIds row_ids(const Tensor& ids) { return {read_pointer<int64_t>(ids), ids.size(0), ids.size(1)}; }

Tensor row_logits_op(const Tensor& input, const Tensor& ids, const Tensor& weight, const OptionalTensor& bias,
                     bool may_be_absent) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  const Tensor x = checked_input(input, weight),
               rows = checked_contiguous("ids", ids, at::kLong, {x.size(0), -1}, x);
  Tensor logits = allocate(rows.sizes(), x.scalar_type(), x);
  row_logits(table, row_ids(rows), may_be_absent, read_pointer(x), write_pointer(logits));
  return logits;
}

Tensor weighted_row_sums_op(const Tensor& weight, const Tensor& ids, const Tensor& weights) {
  const CallScope scope(weight);
  const Table table = checked_table(weight, std::nullopt, weight);
  const Tensor rows = checked_contiguous("ids", ids, at::kLong, {-1, -1}, weight);
  const Tensor factors =
      checked_contiguous("weights", weights, accumulator_type(weight), rows.sizes(), weight);
  Tensor sums = allocate({rows.size(0), table.features}, factors.scalar_type(), weight);
  weighted_row_sums(table, row_ids(rows), read_pointer(factors), write_pointer(sums));
  return sums;
}

std::tuple<Tensor, Tensor> table_gradient_op(const Tensor& sources, const Tensor& ids,
                                             const OptionalTensor& weights, int64_t table_rows,
                                             at::ScalarType type, int64_t bias_dim, bool sparse) {
  const CallScope scope(sources);
  const auto sum_type = type == at::kDouble ? at::kDouble : at::kFloat;
  check_tensor("sources", sources, sources.scalar_type(), {-1, -1}, sources);
  const Tensor x = sources.to(sum_type).contiguous();
  const Tensor rows = checked_contiguous("ids", ids, at::kLong, {x.size(0), -1}, x);
  const Tensor factors = checked_contiguous("weights", weights, sum_type, rows.sizes(), x);
  return table_gradient({row_ids(rows), read_pointer(factors), nullptr, read_pointer(x), x.size(1)}, {rows},
                        {table_rows, type, bias_dim, sparse});
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_row_logits", &row_logits_op);
  m.impl("_weighted_row_sums", &weighted_row_sums_op);
  m.impl("_table_gradient", &table_gradient_op);
}

}  // namespace torch_ops
