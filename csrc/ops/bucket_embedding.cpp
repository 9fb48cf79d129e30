#include "common/bucket_embedding.h"

#include "ops/bag_sums.h"
#include "ops/batch_bucketize.h"

namespace torch_ops {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor> bucket_embedding_op(const Tensor& feature, const Tensor& indices,
                                                               const Tensor& boundaries,
                                                               const Tensor& lengths, const Tensor& weight,
                                                               bool interpolate) {
  const CallScope scope(feature);
  const GatheredTable table(weight, feature);
  const BucketSearch search(feature, indices, boundaries, lengths);
  const int64_t table_rows = search.lists.total + (interpolate ? 1 : 2) * search.lists.count;
  TORCH_CHECK_VALUE(weight.size(0) == table_rows, "weight must have ", table_rows, " rows, got ",
                    weight.size(0));
  const Tensor starts = allocate({search.lists.count}, at::kLong, feature);
  batch_bucketize(search.features, search.lists, /*check_order=*/false, write_pointer<int64_t>(starts),
                  write_pointer<int32_t>(search.buckets));

  const int64_t items = search.buckets.numel(), width = interpolate ? 2 : 1, mixed = interpolate ? items : 0;
  const Tensor ids = allocate({items, width}, at::kLong, feature);
  const Tensor weights = allocate({mixed, 2}, accumulator_type(weight), feature);
  const Tensor derivatives = allocate({mixed}, accumulator_type(weight), feature);
  const BucketRows rows{table.table.dtype, interpolate, write_pointer<int64_t>(ids),
                        interpolate ? write_pointer(weights) : nullptr, write_pointer(derivatives)};
  bucket_rows(search.features, search.lists, read_pointer<int64_t>(starts),
              read_pointer<int32_t>(search.buckets), rows);

  const Tensor output = table.allocate_sums(search.buckets.sizes());
  const Bags bags{items, items * width, /*ends=*/nullptr, width};
  sum_bags({table.table, bags, rows.ids, rows.weights, /*scales=*/nullptr, write_pointer(output)});
  return {output, ids, weights, derivatives};
}

}  // namespace

TORCH_OPS_KERNELS(m) { m.impl("_bucket_embedding", &bucket_embedding_op); }

}  // namespace torch_ops
