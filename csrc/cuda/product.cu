// On a GPU every product is cuBLAS's.
#include "common/product.h"
#include "cuda/launch.cuh"

namespace torch_ops {

Dtype product_dtype(Dtype operands) {
#ifdef __CUDACC__
  int device, generation;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device));
  if (operands == Dtype::bfloat16 && generation < 8) return Dtype::float32;
#endif
  return operands;
}

bool try_own_product(const Product&) { return false; }

}  // namespace torch_ops
