// What all bindings share. A binding checks tensors, allocates, and calls launchers that are declared in
// common/. It is compiled once with cpu/'s definitions of those launchers and once with cuda/'s.
//
// The Python layer words the errors that users meet. The checks here keep direct calls through torch.ops
// inside their tensors. All bindings form one translation unit, so their names must differ.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <optional>
#include <string_view>

#include "common/runtime.h"

// Adds kernels for the device that is being built: TORCH_OPS_KERNELS(m) { m.impl("_name", &function); }
#define TORCH_OPS_KERNELS_FOR(device, m) TORCH_LIBRARY_IMPL(torch_ops, device, m)
#define TORCH_OPS_KERNELS(m) TORCH_OPS_KERNELS_FOR(TORCH_OPS_DEVICE, m)

namespace torch_ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

// Whether the launchers are cuda/'s, on a GPU or emulated.
#if defined(TORCH_OPS_GPU) || defined(TORCH_OPS_EMULATED)
#define TORCH_OPS_CUDA_KERNELS 1
#else
#define TORCH_OPS_CUDA_KERNELS 0
#endif

// Opens a binding: selects the tensor's device, and keeps autocast and autograd away from ATen calls.
class CallScope {
 public:
  explicit CallScope(const Tensor& tensor) : device_(tensor.device()) {
    TORCH_CHECK_VALUE(tensor.device().type() == c10::DeviceType::TORCH_OPS_DEVICE,
                      "all tensors must be on one device, but the first is on ", tensor.device());
  }

 private:
  c10::DeviceGuard device_;
  c10::impl::ExcludeDispatchKeyGuard plain_{c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset};
};

// TypeError unless the tensor holds one of the four float types.
Dtype float_dtype(const char* name, const Tensor& tensor);

inline at::ScalarType accumulator_type(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

// In `shape`, -1 stands for any size.
void check_tensor(const char* name, const Tensor& tensor, at::ScalarType type, at::IntArrayRef shape,
                  const Tensor& on_device_of);

// The same check, and a contiguous version of the tensor. An absent tensor gives an undefined one.
Tensor checked_contiguous(const char* name, const OptionalTensor& tensor, at::ScalarType type,
                          at::IntArrayRef shape, const Tensor& on_device_of);

// The same for a tensor of any float type, which is converted to that of `like`.
Tensor checked_reals(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape,
                     const Tensor& like);

// An uninitialised contiguous tensor. Large ones ask Linux for huge pages, since otherwise the page faults
// on a fresh buffer cost more than the kernel that fills it.
Tensor allocate(at::IntArrayRef shape, at::ScalarType type, const Tensor& on_device_of);

// The enumerator that Python names, as in choice<Rule>("rule", rule, {{"sgd", Rule::sgd}, ...}).
template <class Enum>
Enum choice(const char* name, std::string_view value,
            std::initializer_list<std::pair<std::string_view, Enum>> choices) {
  for (const auto& [word, enumerator] : choices) {
    if (word == value) return enumerator;
  }
  C10_THROW_ERROR(ValueError, c10::str("unknown ", name, " '", value, "'"));
}

// Null for an undefined tensor.
template <class T = void>
const T* read_pointer(const Tensor& tensor) {
  return tensor.defined() ? static_cast<const T*>(tensor.const_data_ptr()) : nullptr;
}

template <class T = void>
T* write_pointer(const Tensor& tensor) {
  return tensor.defined() ? static_cast<T*>(tensor.mutable_data_ptr()) : nullptr;
}

}  // namespace torch_ops
