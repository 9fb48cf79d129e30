#include "common/bucket_embedding.h"

#include "cpu/batch_bucketize.h"
#include "cpu/parallel.h"

namespace torch_ops {

void bucket_rows(Features features, BoundaryLists lists, const int64_t* starts, const int32_t* buckets,
                 BucketRows result) {
  dispatch_keys(features, lists, [&]<class K, class B>() {
    dispatch_accumulator(result.dtype, [&]<class A>() {
      parallel_for(features.rows * lists.count, grain_for(8), [&](int64_t begin, int64_t end) {
        for_each_value<K>(features, lists, begin, end, [=](int64_t item, int64_t f, K x) SIMD_LAMBDA {
          place_value<A, B>(lists, f, starts[f], x, buckets[item], item, result);
        });
      });
    });
  });
}

}  // namespace torch_ops
