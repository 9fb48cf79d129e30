// The memory of sparse gradients: a record of which the row engine made, and its reuse on the CPU.
#pragma once

#include "ops/binding.h"

namespace torch_ops {

// As allocate(), for a buffer that each step makes anew. On the CPU it takes over the memory of one that has
// been freed, since malloc gives large blocks back to the system, and faulting them in again can take several
// times as long as the kernel that fills them.
Tensor allocate_recycled(at::IntArrayRef shape, at::ScalarType type, const Tensor& on_device_of);

// The same for the indices or values of a sparse gradient whose rows are summed. Autograd drops
// `is_coalesced` when it stores a gradient, so without this record every step on CUDA would sort the indices
// again.
Tensor allocate_own(at::IntArrayRef shape, at::ScalarType type, const Tensor& on_device_of);
bool is_own(const Tensor& tensor);

}  // namespace torch_ops
