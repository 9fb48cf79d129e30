// The passes over a table that have no gradient. On a GPU they run on ATen's operators instead.
#include "ops/logits.h"

#include "common/topk.h"

namespace torch_ops {

LogitTensors::LogitTensors(const Tensor& given_input, const Tensor& weight, const OptionalTensor& given_bias,
                           const OptionalTensor& given_scales, const OptionalTensor& given_exclude,
                           const OptionalTensor& given_rows, std::optional<double> softcap, bool unit_rows,
                           at::ScalarType operands)
    : real_type(operands == at::kDouble ? at::kDouble : at::kFloat), input(given_input) {
  const Dtype weight_dtype = float_dtype("weight", weight), operand = operand_dtype(operands);
  float_dtype("input", input);
  check_tensor("weight", weight, weight.scalar_type(), {-1, -1}, input);
  const int64_t classes = weight.size(0), features = weight.size(1);
  check_tensor("input", input, input.scalar_type(), {-1, features}, weight);
  const int64_t examples = input.size(0);
  bias = checked("bias", given_bias, {classes});
  scales = checked("scales", given_scales, {examples});
  TORCH_CHECK_VALUE(given_exclude.has_value() == given_rows.has_value(),
                    "exclude and exclude_rows go together");
  exclude = checked_contiguous("exclude", given_exclude, at::kLong, {-1, -1}, input);
  exclude_rows = checked_contiguous("exclude_rows", given_rows, at::kLong, {examples}, input);
  // A GPU's products are ATen's, so its kernels never read the input. Its rows of `exclude` cannot be checked
  // here.
  if (input.is_cpu()) {
    input = input.to(operands).to(product_type(operands)).contiguous();
    for (int64_t n = 0; given_rows && n < examples; ++n) {
      check_id("exclude_rows", read_pointer<int64_t>(exclude_rows)[n], exclude.size(0));
    }
  } else if (given_rows && exclude.size(0) > 0) {
    exclude_rows = exclude_rows.clamp(0, exclude.size(0) - 1);
  }
  logits = {.operands = operand,
            .examples = examples,
            .classes = classes,
            .features = features,
            .input = read_pointer(input),
            .weight = {weight_dtype, read_pointer(weight), features ? weight.stride(0) : 0,
                       features > 1 ? weight.stride(1) : 1},
            .bias = read_pointer(bias),
            .scales = read_pointer(scales),
            .softcap = softcap.value_or(0),
            .unit_rows = unit_rows,
            .exclude = read_pointer<int64_t>(exclude),
            .exclude_rows = read_pointer<int64_t>(exclude_rows),
            .excluded = given_exclude && exclude.size(0) > 0 ? exclude.size(1) : 0};
}

#if !TORCH_OPS_CUDA_KERNELS
namespace {

Tensor all_logits_op(const LogitTensors& z) {
  Tensor out = z.reals({z.logits.examples, z.logits.classes});
  all_logits(z.logits, write_pointer(out), z.logits.classes);
  return out;
}

std::tuple<Tensor, Tensor, Tensor> topk_logits_op(const LogitTensors& z, int64_t k, bool normalizer) {
  const Tensor values = z.reals({z.logits.examples, k}),
               classes = allocate(values.sizes(), at::kLong, z.input);
  const Tensor log_sums = z.reals({normalizer ? z.logits.examples : 0});
  topk_logits(z.logits, k, write_pointer(values), write_pointer<int64_t>(classes),
              normalizer ? write_pointer(log_sums) : nullptr);
  return {values, classes, log_sums};
}

std::tuple<Tensor, Tensor> search_codes_op(const LogitTensors& z, int64_t k, const Tensor& codes,
                                           const Tensor& bounds, const Tensor& centre,
                                           const Tensor& column_scales) {
  const Logits& logits = z.logits;
  TORCH_CHECK_VALUE(logits.operands == Dtype::float32 && logits.weight.dtype == Dtype::float32 &&
                        logits.features <= 1 << 16 && !logits.scales && logits.softcap == 0 &&
                        !logits.unit_rows,
                    "codes serve only the plain logits of a float32 table");
  const int64_t panels = ceil_div(logits.classes, kCodePanel), words = ceil_div(logits.features, 4);
  const Tensor bytes = checked_contiguous("codes", codes, at::kInt, {panels, words, kCodePanel}, z.input);
  const Tensor by_row =
      checked_contiguous("bounds", bounds, at::kBFloat16, {3, panels * kCodePanel}, z.input);
  const Tensor shifts = z.checked("centre", centre, {logits.features}),
               scales = z.checked("column_scales", column_scales, {logits.features});
  const TableCodes table{read_pointer<int32_t>(bytes), words, read_pointer<BFloat16>(by_row),
                         read_pointer<float>(shifts), read_pointer<float>(scales)};
  const Tensor values = z.reals({logits.examples, k}), classes = allocate(values.sizes(), at::kLong, z.input);
  topk_logits(logits, k, write_pointer(values), write_pointer<int64_t>(classes), nullptr, &table);
  return {values, classes};
}

std::tuple<Tensor, Tensor> rank_counts_op(const LogitTensors& z, const Tensor& target,
                                          const OptionalTensor& thresholds) {
  const int64_t examples = z.logits.examples;
  const Tensor ids = checked_contiguous("target", target, at::kLong, {examples}, z.input);
  const Tensor bars = z.checked("thresholds", thresholds, {examples});
  std::for_each_n(read_pointer<int64_t>(ids), examples, [&](int64_t id) {
    if (id != -1) check_id("target", id, z.logits.classes);
  });
  const Tensor counts = allocate({examples}, at::kLong, z.input), own = z.reals({examples});
  rank_counts(z.logits, read_pointer<int64_t>(ids), read_pointer(bars), write_pointer<int64_t>(counts),
              write_pointer(own));
  return {counts, own};
}

Tensor quantile_classes_op(const LogitTensors& z, const Tensor& points) {
  float_dtype("points", points);
  check_tensor("points", points, points.scalar_type(), {z.logits.examples, -1}, z.input);
  const auto [sorted, order] = points.to(at::kDouble).contiguous().sort(1);
  const Tensor classes = allocate(points.sizes(), at::kLong, z.input);
  quantile_classes(z.logits, read_pointer<double>(sorted), points.size(1), write_pointer<int64_t>(classes));
  return classes.scatter(1, order, classes);
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_all_logits", &OnLogits<&all_logits_op>::call);
  m.impl("_topk_logits", &OnLogits<&topk_logits_op>::call);
  m.impl("_search_codes", &OnLogits<&search_codes_op>::call);
  m.impl("_rank_counts", &OnLogits<&rank_counts_op>::call);
  m.impl("_quantile_classes", &OnLogits<&quantile_classes_op>::call);
}
#endif

}  // namespace torch_ops
