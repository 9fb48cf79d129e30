// The arguments that every operator on a table's logits begins with. See torch_ops/ops/logits.py.
#pragma once

#include "common/logits.h"
#include "ops/product.h"

namespace torch_ops {

// Checked, and kept alive for as long as `logits` points to them.
struct LogitTensors {
  LogitTensors(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
               const OptionalTensor& scales, const OptionalTensor& exclude,
               const OptionalTensor& exclude_rows, std::optional<double> softcap, bool unit_rows,
               at::ScalarType operands);

  // Tensors of the accumulator's type.
  Tensor reals(at::IntArrayRef shape) const { return allocate(shape, real_type, input); }
  Tensor checked(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape) const {
    return checked_contiguous(name, tensor, real_type, shape, input);
  }

  at::ScalarType real_type;
  Tensor input, bias, scales, exclude, exclude_rows;
  Logits logits;
};

// OnLogits<&function>::call takes the schema's arguments, for a function(const LogitTensors&, the others).
template <auto Function>
struct OnLogits;

template <class Result, class... Others, Result (*Function)(const LogitTensors&, Others...)>
struct OnLogits<Function> {
  static Result call(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                     const OptionalTensor& scales, const OptionalTensor& exclude,
                     const OptionalTensor& exclude_rows, std::optional<double> softcap, bool unit_rows,
                     at::ScalarType operands, Others... others) {
    const CallScope scope(input);
    return Function({input, weight, bias, scales, exclude, exclude_rows, softcap, unit_rows, operands},
                    others...);
  }
};

}  // namespace torch_ops
