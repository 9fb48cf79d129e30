// Checks a tensor of shape (*, width) against the examples' shape, and reads it as BroadcastRows.
#pragma once

#include "common/broadcast.h"
#include "ops/binding.h"

namespace torch_ops {

class CheckedBroadcast {
 public:
  // A `width` of -1 stands for any. If `type` is a float type, the others are converted to it.
  CheckedBroadcast(const char* name, const OptionalTensor& given, at::ScalarType type,
                   at::IntArrayRef examples, int64_t width, const Tensor& on_device_of) {
    if (!given) return;
    const bool are_floats = c10::isFloatingType(type) && given->is_floating_point();
    check_tensor(name, *given, are_floats ? given->scalar_type() : type, given->sizes(), on_device_of);
    TORCH_CHECK_VALUE(given->dim() > 0 && given->dim() <= int64_t(examples.size()) + 1 &&
                          (width == -1 || given->size(-1) == width),
                      name, " must have a row for each of ", examples, " examples, got ", given->sizes());
    tensor_ = given->scalar_type() == type ? *given : given->to(type);
    if (tensor_.stride(-1) != 1) tensor_ = tensor_.contiguous();
    if (!describe(name, examples)) {
      at::DimVector shape(examples);
      shape.push_back(tensor_.size(-1));
      tensor_ = tensor_.expand(shape).contiguous();
      describe(name, examples);
    }
  }

  const BroadcastRows& rows() const { return rows_; }

 private:
  // False if that takes more dimensions than BroadcastRows has.
  bool describe(const char* name, at::IntArrayRef examples) {
    rows_ = {read_pointer(tensor_), tensor_.size(-1)};
    int64_t own_dim = tensor_.dim() - 2;
    for (int64_t dim = int64_t(examples.size()) - 1; dim >= 0; --dim, --own_dim) {
      const int64_t size = examples[dim], own_size = own_dim < 0 ? 1 : tensor_.size(own_dim);
      TORCH_CHECK_VALUE(own_size == size || own_size == 1, name, " must broadcast to the examples' shape ",
                        examples, ", got ", tensor_.sizes());
      if (size <= 1) continue;
      const int64_t stride = own_size == 1 || tensor_.numel() == 0 ? 0 : tensor_.stride(own_dim);
      int last = rows_.dims - 1;
      if (rows_.sizes[last] > 1 && stride == rows_.sizes[last] * rows_.strides[last]) {
        rows_.sizes[last] *= size;
        continue;
      }
      if (rows_.sizes[last] > 1) ++last;
      if (last == BroadcastRows::kMostDims) return false;
      rows_.dims = last + 1;
      rows_.sizes[last] = size;
      rows_.strides[last] = stride;
    }
    return true;
  }

  Tensor tensor_;
  BroadcastRows rows_;
};

}  // namespace torch_ops
