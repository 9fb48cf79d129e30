#pragma once

#include "common/batch_bucketize.h"
#include "ops/binding.h"

namespace torch_ops {

// Checks the arguments of a search, and keeps the tensors alive that the kernels' views point into.
class BucketSearch {
 public:
  BucketSearch(const Tensor& feature, const Tensor& indices, const Tensor& boundaries, const Tensor& lengths);

  Features features;
  BoundaryLists lists;
  Tensor buckets;  // (*, lists), for batch_bucketize to fill

 private:
  Tensor matrix_, boundaries_, indices_, lengths_;
};

}  // namespace torch_ops
