#include "common/optim.h"

#include "ops/rows.h"

namespace torch_ops {
namespace {

// `shape` with another number of rows.
at::DimVector with_rows(at::IntArrayRef shape, int64_t rows) {
  at::DimVector result(shape);
  result[0] = rows;
  return result;
}

int64_t row_size(const Tensor& tensor) {
  return tensor.dim() ? c10::multiply_integers(tensor.sizes().slice(1)) : 1;
}

std::vector<Tensor> sum_repeated_rows_op(const Tensor& values, const Tensor& indices, int64_t rows) {
  const CallScope scope(values);
  float_dtype("values", values);
  TORCH_CHECK_VALUE(values.dim() > 0 && rows >= 0, "a sparse gradient must have rows");
  check_tensor("values", values, values.scalar_type(), values.sizes(), values);
  const int64_t count = values.size(0), features = row_size(values);
  const Tensor ids = checked_contiguous("indices", indices, at::kLong, {1, count}, values);
  const int64_t* id = read_pointer<int64_t>(ids);
  if (count == 0) return {};
#if !TORCH_OPS_CUDA_KERNELS
  bool ascending = true;
  for (int64_t i = 0; i < count; ++i) {
    check_id("a sparse gradient's indices", id[i], rows);
    ascending &= i == 0 || id[i - 1] < id[i];
  }
  if (ascending) return {};
#endif
  const auto type = accumulator_type(values);
  const Tensor sources = values.to(type).contiguous();
  const GradientTerms terms{{id, count, 1}, nullptr, nullptr, read_pointer(sources), features};
#if TORCH_OPS_CUDA_KERNELS
  // To learn how many rows there are would be to wait for the device, so each entry gets a slot.
  const auto [sorted_ids, order] = ids.flatten().sort(std::optional(true), 0);
  Tensor ranks = sorted_ids.ne(sorted_ids.roll(1));
  ranks[0].fill_(true);
  ranks = ranks.cumsum(0);
  const Tensor scratch = allocate({ceil_div(count, kTermsPerWarp), 2, features + 1}, type, values);
  const DeviceSortedTerms sorted{read_pointer<int64_t>(sorted_ids), read_pointer<int64_t>(order),
                                 read_pointer<int64_t>(ranks), count, write_pointer(scratch)};
  const int64_t slots = count;
#else
  const SortedTerms sorted = sort_terms(terms, rows);
  const int64_t slots = sorted.starts.size() - 1;
#endif
  const Tensor sums = allocate(with_rows(values.sizes(), slots), type, values);
  const Tensor distinct = allocate({1, slots}, at::kLong, values);
  if (TORCH_OPS_CUDA_KERNELS) sums.zero_(), distinct.fill_(-1);
  sum_terms(
      terms, sorted,
      {float_dtype("values", sums), rows, write_pointer(sums), nullptr, write_pointer<int64_t>(distinct)});
  return {distinct, sums};
}

void update_rows_op(const Tensor& param, const OptionalTensor& indices, const Tensor& values, int64_t rule,
                    at::TensorList state, at::ArrayRef<double> options) {
  const CallScope scope(param);
  TORCH_CHECK_VALUE(rule >= 0 && rule <= int64_t(Rule::adamw) && options.size() == 5, "invalid rule");
  RowUpdate update{Rule(rule), float_dtype("param", param)};
  const auto wide = accumulator_type(param);
  check_tensor("param", param, param.scalar_type(), param.sizes(), param);
  update.rows = param.dim() ? param.size(0) : 1, update.features = row_size(param);

  TORCH_CHECK_VALUE(!indices || param.dim(), "a sparse gradient must have rows");
  const Tensor ids = checked_contiguous("indices", indices, at::kLong, {1, -1}, param);
  update.ids = read_pointer<int64_t>(ids), update.count = indices ? ids.size(1) : update.rows;
  float_dtype("values", values);
  check_tensor("values", values, values.scalar_type(),
               indices ? with_rows(param.sizes(), update.count) : param.sizes(), param);
  update.gradient_is_wide = values.scalar_type() != param.scalar_type();
  const Tensor gradient = (update.gradient_is_wide ? values.to(wide) : values).contiguous();
  update.gradient = read_pointer(gradient);

  size_t taken = 0;
  const auto take = [&](at::ScalarType type, at::IntArrayRef shape) {
    TORCH_CHECK_VALUE(taken < state.size(), "state has too few tensors");
    check_tensor("state", state[taken], type, shape, param);
    TORCH_CHECK_VALUE(state[taken].is_contiguous(), "state must be contiguous");
    return write_pointer(state[taken++]);
  };
  const at::IntArrayRef per_row = param.sizes().slice(0, param.dim() > 0);
  const bool is_adamw = update.rule == Rule::adamw;
  if (is_adamw || update.rule == Rule::momentum) update.mean = take(wide, param.sizes());
  if (is_adamw || update.rule == Rule::adagrad) update.squares = take(wide, param.sizes());
  if (update.rule == Rule::rowwise_adagrad) update.squares = take(wide, per_row);
  if (is_adamw) {
    update.row_step = static_cast<float*>(take(at::kFloat, per_row));
    update.step = static_cast<float*>(take(at::kFloat, {}));
  }
  if (wide != param.scalar_type()) update.remainder = static_cast<float*>(take(wide, param.sizes()));
  update.lr = options[0], update.weight_decay = options[1];
  update.beta1 = options[2], update.beta2 = options[3], update.eps = options[4];

  param.unsafeGetTensorImpl()->bump_version();
  for (const Tensor& tensor : state) tensor.unsafeGetTensorImpl()->bump_version();
  if (is_adamw && !indices) state[3].add_(1);
  if (update.count == 0 || update.features == 0) return;
  // Two strides describe any matrix, but not rows of several dimensions.
  const Tensor weight = param.dim() > 2 ? param.contiguous() : param;
  update.weight = write_pointer(weight);
  update.row_stride = weight.is_contiguous() ? update.features : weight.stride(0);
  update.column_stride = weight.dim() == 2 ? weight.stride(1) : 1;
  update_rows(update);
  if (!weight.is_same(param)) param.copy_(weight);
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_sum_repeated_rows", &sum_repeated_rows_op);
  m.impl("_update_rows_", &update_rows_op);
}

}  // namespace torch_ops
