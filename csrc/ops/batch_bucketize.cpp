#include "ops/batch_bucketize.h"

namespace torch_ops {
namespace {

Number number_type(const char* name, const Tensor& tensor) {
  constexpr std::pair<at::ScalarType, Number> kNumbers[] = {
      {at::kFloat, Number::float32},     {at::kDouble, Number::float64}, {at::kLong, Number::int64},
      {at::kBFloat16, Number::bfloat16}, {at::kHalf, Number::float16},   {at::kInt, Number::int32},
      {at::kShort, Number::int16},       {at::kChar, Number::int8},      {at::kByte, Number::uint8}};
  for (const auto& [type, number] : kNumbers) {
    if (type == tensor.scalar_type()) return number;
  }
  C10_THROW_ERROR(TypeError, c10::str(name, " must hold real numbers, got ", tensor.scalar_type()));
}

Tensor batch_bucketize_op(const Tensor& feature, const Tensor& indices, const Tensor& boundaries,
                          const Tensor& lengths, bool checks_order) {
  const CallScope scope(feature);
  const BucketSearch search(feature, indices, boundaries, lengths);
  batch_bucketize(search.features, search.lists, checks_order, /*starts=*/nullptr,
                  write_pointer<int32_t>(search.buckets));
  return search.buckets;
}

}  // namespace

BucketSearch::BucketSearch(const Tensor& feature, const Tensor& indices, const Tensor& boundaries,
                           const Tensor& lengths) {
  check_tensor("feature", feature, feature.scalar_type(), feature.sizes(), feature);
  TORCH_CHECK_VALUE(feature.dim() > 0, "feature must have shape (*, columns)");
  at::DimVector shape(feature.sizes());
  const int64_t columns = shape.back(), rows = c10::multiply_integers(shape.begin(), shape.end() - 1);
  matrix_ = feature.dim() == 2 ? feature : feature.reshape({rows, columns});
  features = {number_type("feature", feature),
              read_pointer(matrix_),
              rows,
              columns,
              matrix_.stride(0),
              matrix_.stride(1)};

  boundaries_ = checked_contiguous("boundaries", boundaries, boundaries.scalar_type(), {-1}, feature);
  const Number given = number_type("boundaries", boundaries);
  if (given != Number::float32 && given != Number::float64 && given != Number::int64) {
    boundaries_ = boundaries_.to(boundaries.is_floating_point() ? at::kFloat : at::kLong);
  }
  const auto integers = [&](const char* name, const Tensor& tensor, int64_t size, Tensor& kept) {
    const bool is_wide = tensor.scalar_type() != at::kInt;
    kept = checked_contiguous(name, tensor, is_wide ? at::kLong : at::kInt, {size}, feature);
    return Integers{read_pointer(kept), is_wide};
  };
  const int64_t count = indices.numel();
  lists = {number_type("boundaries", boundaries_),
           read_pointer(boundaries_),
           integers("indices", indices, count, indices_),
           integers("lengths", lengths, count, lengths_),
           count,
           boundaries.numel()};

  shape.back() = count;
  buckets = allocate(shape, at::kInt, feature);
}

TORCH_OPS_KERNELS(m) { m.impl("_batch_bucketize", &batch_bucketize_op); }

}  // namespace torch_ops
