#include "common/update_rows.h"

#include "ops/binding.h"

namespace torch_ops {
namespace {

// The memory of a state tensor that the rule needs, and null for one that it does not.
template <class T = void>
T* checked_state(const char* name, const OptionalTensor& state, bool is_needed, at::ScalarType type,
                 at::IntArrayRef shape, const Tensor& param) {
  TORCH_CHECK_VALUE(state.has_value() == is_needed, name, is_needed ? " must be given" : " must be None");
  if (!state) return nullptr;
  check_tensor(name, *state, type, shape, param);
  TORCH_CHECK_VALUE(state->is_contiguous(), name, " must be contiguous");
  state->unsafeGetTensorImpl()->bump_version();
  return write_pointer<T>(*state);
}

void update_rows_op(const Tensor& param, const OptionalTensor& given_ids, const Tensor& values,
                    std::string_view rule_name, const OptionalTensor& mean, const OptionalTensor& squares,
                    const OptionalTensor& row_step, const OptionalTensor& step,
                    const OptionalTensor& remainder, double lr, double weight_decay, double beta1,
                    double beta2, double eps, const OptionalTensor& lr_tensor) {
  const CallScope scope(param);
  const Rule rule = choice<Rule>("rule", rule_name,
                                 {{"sgd", Rule::sgd},
                                  {"momentum", Rule::momentum},
                                  {"adagrad", Rule::adagrad},
                                  {"rowwise_adagrad", Rule::rowwise_adagrad},
                                  {"adamw", Rule::adamw}});
  const Dtype dtype = float_dtype("param", param);
  const auto wide = accumulator_type(param);
  const at::IntArrayRef shape = param.sizes(), per_row = shape.slice(0, param.dim() > 0);
  check_tensor("param", param, param.scalar_type(), shape, param);
  const int64_t rows = c10::multiply_integers(per_row),
                features = c10::multiply_integers(shape.slice(per_row.size()));

  TORCH_CHECK_VALUE(!given_ids || param.dim(), "a sparse gradient must have rows");
  const Tensor ids = checked_contiguous("ids", given_ids, at::kLong, {1, -1}, param);
  at::DimVector gradient_shape(shape);
  if (given_ids) gradient_shape[0] = ids.size(1);
  float_dtype("values", values);
  check_tensor("values", values, values.scalar_type(), gradient_shape, param);
  const bool gradient_is_wide = values.scalar_type() != param.scalar_type();
  const Tensor gradient = (gradient_is_wide ? values.to(wide) : values).contiguous();
  if (lr_tensor) check_tensor("lr_tensor", *lr_tensor, lr_tensor->scalar_type(), {}, param);
  const Tensor rate = lr_tensor ? lr_tensor->to(wide) : Tensor();

  // Two strides describe any matrix, but not rows of several dimensions.
  const Tensor weight = param.dim() > 2 ? param.contiguous() : param;
  const bool is_adamw = rule == Rule::adamw, is_rowwise = rule == Rule::rowwise_adagrad;
  const bool has_squares = is_adamw || is_rowwise || rule == Rule::adagrad;
  const RowUpdate update{
      .rule = rule,
      .dtype = dtype,
      .weight = write_pointer(weight),
      .rows = rows,
      .features = features,
      .row_stride = weight.is_contiguous() ? features : weight.stride(0),
      .column_stride = weight.dim() == 2 ? weight.stride(1) : 1,
      .ids = read_pointer<int64_t>(ids),
      .count = given_ids ? ids.size(1) : rows,
      .gradient = read_pointer(gradient),
      .gradient_is_wide = gradient_is_wide,
      .mean = checked_state("mean", mean, is_adamw || rule == Rule::momentum, wide, shape, param),
      .squares = checked_state("squares", squares, has_squares, wide, is_rowwise ? per_row : shape, param),
      .remainder =
          checked_state<float>("remainder", remainder, wide != param.scalar_type(), wide, shape, param),
      .row_step = checked_state<float>("row_step", row_step, is_adamw, at::kFloat, per_row, param),
      .step = checked_state<float>("step", step, is_adamw, at::kFloat, {}, param),
      .lr = lr,
      .weight_decay = weight_decay,
      .beta1 = beta1,
      .beta2 = beta2,
      .eps = eps,
      .lr_pointer = read_pointer(rate)};

  param.unsafeGetTensorImpl()->bump_version();
  if (is_adamw && !given_ids) step->add_(1);
  if (update.count && features) update_rows(update);
  if (!weight.is_same(param)) param.copy_(weight);
}

}  // namespace

TORCH_OPS_KERNELS(m) { m.impl("_update_rows_", &update_rows_op); }

}  // namespace torch_ops
