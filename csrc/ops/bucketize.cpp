#include "common/bucketize.h"

#include "ops/binding.h"

namespace torch_ops {
namespace {

Number number_type(const char* name, const Tensor& tensor) {
  constexpr at::ScalarType kTypes[] = {at::kFloat, at::kDouble, at::kLong, at::kBFloat16, at::kHalf,
                                       at::kInt,   at::kShort,  at::kChar, at::kByte};  // As in Number.
  const auto* found = std::find(std::begin(kTypes), std::end(kTypes), tensor.scalar_type());
  TORCH_CHECK_TYPE(found != std::end(kTypes), name, " must hold real numbers, got ", tensor.scalar_type());
  return Number(found - kTypes);
}

// Checks the arguments, searches, and keeps the tensors alive that the kernels' views point into.
class BucketSearch {
 public:
  BucketSearch(const Tensor& feature, const Tensor& indices, const Tensor& boundaries, const Tensor& lengths,
               bool check_order) {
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
    if (number_type("boundaries", boundaries) > Number::int64) {
      boundaries_ = boundaries_.to(boundaries.is_floating_point() ? at::kFloat : at::kLong);
    }
    const auto integers = [&](const char* name, const Tensor& tensor, int64_t size, Tensor& kept) {
      const bool is_wide = tensor.scalar_type() != at::kInt;
      kept = checked_contiguous(name, tensor, is_wide ? at::kLong : at::kInt, {size}, feature);
      return Integers{read_pointer(kept), is_wide};
    };
    const int64_t count = shape.back() = indices.numel();
    lists = {number_type("boundaries", boundaries_),
             read_pointer(boundaries_),
             integers("indices", indices, count, indices_),
             integers("lengths", lengths, count, lengths_),
             count,
             boundaries.numel()};

    if (TORCH_OPS_CUDA_KERNELS) {
      starts = write_pointer<int64_t>(device_starts_ = allocate({count}, at::kLong, feature));
    } else {
      host_starts_.resize_for_overwrite(count), starts = host_starts_.data();
    }
    buckets = allocate(shape, at::kInt, feature);
    batch_bucketize(features, lists, check_order, starts, write_pointer<int32_t>(buckets));
  }

  Features features;
  BoundaryLists lists;
  int64_t* starts;
  Tensor buckets;

 private:
  Tensor matrix_, boundaries_, indices_, lengths_, device_starts_;
  c10::SmallVector<int64_t, 256> host_starts_;  // A tensor would take a tenth of a small call.
};

Tensor batch_bucketize_op(const Tensor& feature, const Tensor& indices, const Tensor& boundaries,
                          const Tensor& lengths, bool check_order) {
  const CallScope scope(feature);
  return BucketSearch(feature, indices, boundaries, lengths, check_order).buckets;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> bucket_embedding_op(const Tensor& feature, const Tensor& indices,
                                                               const Tensor& boundaries,
                                                               const Tensor& lengths, const Tensor& weight,
                                                               bool interpolate) {
  const CallScope scope(feature);
  const Dtype dtype = float_dtype("weight", weight);
  const Tensor table = checked_contiguous("weight", weight, weight.scalar_type(), {-1, -1}, feature);
  const BucketSearch search(feature, indices, boundaries, lengths, false);
  const int64_t table_rows = search.lists.total + (interpolate ? 1 : 2) * search.lists.count;
  TORCH_CHECK_VALUE(table.size(0) == table_rows, "weight must have ", table_rows, " rows, got ",
                    table.size(0));

  const int64_t items = search.buckets.numel(), mixed = interpolate ? items : 0;
  const auto sum_type = accumulator_type(weight);
  const Tensor ids = allocate({items, interpolate ? 2 : 1}, at::kLong, feature);
  const Tensor weights = allocate({mixed, 2}, sum_type, feature),
               slopes = allocate({mixed}, sum_type, feature);
  const BucketRows rows{dtype, interpolate, write_pointer<int64_t>(ids), write_pointer(weights),
                        write_pointer(slopes)};
  bucket_rows(search.features, search.lists, search.starts, read_pointer<int32_t>(search.buckets), rows);

  at::DimVector shape(search.buckets.sizes());
  shape.push_back(table.size(1));
  const Tensor output = allocate(shape, table.scalar_type(), feature);
  blend_rows(rows, items, read_pointer(table), table.size(1), write_pointer(output));
  return {output, ids, weights, slopes};
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_batch_bucketize", &batch_bucketize_op);
  m.impl("_bucket_embedding", &bucket_embedding_op);
}

}  // namespace torch_ops
