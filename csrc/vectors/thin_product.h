// A product of a few rows with a matrix of halves, whose time is that of reading the matrix once.
#pragma once

#include "common/product.h"

namespace torch_ops {

constexpr int64_t kThinRows = 12;

// Reads B in place, where converting or packing it would cost as much as the product, or several times that.
// It takes up to kThinRows rows, and more if the machine multiplies bfloat16. False for any other product.
bool try_thin_product(const Product& product);

}  // namespace torch_ops
