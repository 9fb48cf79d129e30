#include "common/bucket_embedding.h"
#include "cuda/launch.cuh"

namespace torch_ops {
namespace {

template <class A, class K, class B>
__global__ void bucket_rows_kernel(Features features, BoundaryLists lists, const int64_t* starts,
                                   const int32_t* buckets, BucketRows result) {
  const int64_t item = global_thread(), row = item / lists.count, f = item % lists.count;
  if (row >= features.rows) return;
  place_value<A, B>(lists, f, starts[f], features.at<K>(row, lists.indices[f]), buckets[item], item, result);
}

}  // namespace

void bucket_rows(Features features, BoundaryLists lists, const int64_t* starts, const int32_t* buckets,
                 BucketRows result) {
  dispatch_keys(features, lists, [&]<class K, class B>() {
    dispatch_accumulator(result.dtype, [&]<class A>() {
      launch(bucket_rows_kernel<A, K, B>, thread_each(features.rows * lists.count), features, lists, starts,
             buckets, result);
    });
  });
}

}  // namespace torch_ops
