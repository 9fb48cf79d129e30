#include "ops/rows.h"

#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>

#include "ops/rows_memory.h"

namespace torch_ops {
namespace {

// Sorts, and returns the workspace that `sorted` points to.
Tensor sort_in_workspace(const GradientTerms& terms, SortedTerms& sorted, at::ScalarType type,
                         const Tensor& here) {
  const Dtype sum_dtype = type == at::kDouble ? Dtype::float64 : Dtype::float32;
  Tensor workspace = allocate_recycled({sorting_workspace(terms, sum_dtype)}, at::kLong, here);
  sorted.workspace = write_pointer<int64_t>(workspace);
  sort_terms(terms, sorted);
  return workspace;
}

}  // namespace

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

std::tuple<Tensor, Tensor> table_gradient(const GradientTerms& terms, const Tensor& here,
                                          GradientLayout layout) {
  TORCH_CHECK_VALUE(layout.table_rows >= 0 && layout.bias_dim >= 0 && layout.bias_dim <= 2,
                    "invalid table shape");
  SortedTerms sorted(terms, layout.table_rows, layout.sparse);
  const Tensor workspace = sort_in_workspace(terms, sorted, layout.type, here);
  int64_t slots = layout.sparse ? touched_rows_if_known(sorted) : layout.table_rows;
  if (slots < 0) slots = workspace[0].item<int64_t>();

  const auto bias_shape = [&](int64_t rows) {
    return layout.bias_dim == 2 ? at::DimVector{rows, 1} : at::DimVector{layout.bias_dim ? rows : 0};
  };
  const auto allocate_values = layout.sparse ? allocate_own : allocate;
  Tensor weight = allocate_values({slots, terms.features}, layout.type, here);
  Tensor bias = allocate_values(bias_shape(slots), layout.type, here);
  const Tensor indices = layout.sparse ? allocate_own({1, slots}, at::kLong, here) : Tensor();
  // The bias gets indices of its own, since PyTorch may add a later gradient to either in place.
  const Tensor bias_indices =
      layout.sparse && layout.bias_dim ? allocate_own({1, slots}, at::kLong, here) : Tensor();
  sum_terms(terms, sorted,
            {.dtype = float_dtype("dtype", weight),
             .table_rows = layout.table_rows,
             .weight = write_pointer(weight),
             .bias = layout.bias_dim ? write_pointer(bias) : nullptr,
             .ids = write_pointer<int64_t>(indices),
             .bias_ids = write_pointer<int64_t>(bias_indices),
             .slots = slots});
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

Tensor checked_sources(const Tensor& sources, at::ScalarType table_type) {
  check_tensor("sources", sources, sources.scalar_type(), {-1, -1}, sources);
  return sources.to(table_type == at::kDouble ? at::kDouble : at::kFloat).contiguous();
}

std::tuple<Tensor, Tensor> table_gradient_op(const Tensor& sources, const Tensor& ids,
                                             const OptionalTensor& weights, int64_t table_rows,
                                             at::ScalarType type, int64_t bias_dim, bool sparse) {
  const CallScope scope(sources);
  const Tensor x = checked_sources(sources, type);
  const Tensor rows = checked_contiguous("ids", ids, at::kLong, {x.size(0), -1}, x);
  const Tensor factors = checked_contiguous("weights", weights, x.scalar_type(), rows.sizes(), x);
  const GradientTerms terms{.rows = row_ids(rows),
                            .weights = read_pointer(factors),
                            .sources = read_pointer(x),
                            .features = x.size(1)};
  return table_gradient(terms, x, {table_rows, type, bias_dim, sparse});
}

Tensor ragged_table_gradient_op(const Tensor& sources, const Tensor& ids, const Tensor& source_rows,
                                const OptionalTensor& weights, int64_t table_rows, at::ScalarType type,
                                bool sparse) {
  const CallScope scope(sources);
  const Tensor x = checked_sources(sources, type);
  const Tensor rows = checked_contiguous("ids", ids, at::kLong, {-1}, x);
  const Tensor owners = checked_contiguous("source_rows", source_rows, at::kLong, rows.sizes(), x);
  const Tensor factors = checked_contiguous("weights", weights, x.scalar_type(), rows.sizes(), x);
  const GradientTerms terms{.rows = {read_pointer<int64_t>(rows), rows.size(0), 1},
                            .weights = read_pointer(factors),
                            .sources = read_pointer(x),
                            .features = x.size(1),
                            .source_rows = read_pointer<int64_t>(owners),
                            .source_count = x.size(0)};
  return std::get<0>(table_gradient(terms, x, {table_rows, type, /*bias_dim=*/0, sparse}));
}

std::vector<Tensor> summed_rows_op(const Tensor& values, const Tensor& indices, int64_t table_rows,
                                   bool is_coalesced) {
  const CallScope scope(values);
  float_dtype("values", values);
  TORCH_CHECK_VALUE(values.dim() > 0 && table_rows >= 0, "a sparse gradient must have rows");
  check_tensor("values", values, values.scalar_type(), values.sizes(), values);
  const int64_t count = values.size(0);
  const Tensor ids = checked_contiguous("indices", indices, at::kLong, {1, count}, values);
  const bool is_promised = is_coalesced || is_own(ids);
  if (count == 0 || ascend_strictly(read_pointer<int64_t>(ids), count, table_rows, is_promised)) return {};

  const auto type = accumulator_type(values);
  const Tensor sources = values.to(type).contiguous();
  const GradientTerms terms{.rows = {read_pointer<int64_t>(ids), count, 1},
                            .sources = read_pointer(sources),
                            .features = values.numel() / count,
                            .ids_may_be_absent = false};
  SortedTerms sorted(terms, table_rows, /*is_sparse=*/true);
  const Tensor workspace = sort_in_workspace(terms, sorted, type, values);
  at::DimVector shape(values.sizes());
  if (const int64_t touched = touched_rows_if_known(sorted); touched >= 0) shape[0] = touched;
  const Tensor sums = allocate_own(shape, type, values),
               summed_ids = allocate_own({1, shape[0]}, at::kLong, values);
  sum_terms(terms, sorted,
            {.dtype = float_dtype("values", sums),
             .table_rows = table_rows,
             .weight = write_pointer(sums),
             .ids = write_pointer<int64_t>(summed_ids),
             .slots = shape[0]});
  return {summed_ids, sums};
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_row_logits", &row_logits_op);
  m.impl("_weighted_row_sums", &weighted_row_sums_op);
  m.impl("_table_gradient", &table_gradient_op);
  m.impl("_ragged_table_gradient", &ragged_table_gradient_op);
  m.impl("_summed_rows", &summed_rows_op);
}

}  // namespace torch_ops
