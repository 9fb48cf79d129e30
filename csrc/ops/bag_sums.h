// The row engine's gather for bindings.
#pragma once

#include "common/bag_sums.h"
#include "ops/rows.h"
#include "ops/rows_memory.h"

namespace torch_ops {

// A checked table with contiguous rows. It is a copy only if they were not.
class GatheredTable {
  const Tensor weight_;

 public:
  const Table table;

  GatheredTable(const Tensor& weight, const Tensor& on_device_of)
      : weight_(weight.dim() == 2 && weight.stride(1) == 1 ? weight : weight.contiguous()),
        table(checked_table(weight_, std::nullopt, on_device_of)) {}

  // (*bags, features)
  Tensor allocate_sums(at::IntArrayRef bags) const {
    at::DimVector shape(bags);
    shape.push_back(table.features);
    return allocate_recycled(shape, weight_.scalar_type(), weight_);
  }
};

}  // namespace torch_ops
