// Defines common/runtime.h and ops/binding.h.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include <chrono>

#include "ops/binding.h"

#ifdef __linux__
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <pthread.h>
#endif

#ifdef TORCH_OPS_GPU
#include <c10/core/impl/VirtualGuardImpl.h>
#endif

namespace torch_ops {

void raise_index_error(const char* name, int64_t id, int64_t limit) {
  C10_THROW_ERROR(IndexError, c10::str(name, " must be in [0, ", limit, "), got ", id));
}

void raise_value_error(const char* message) { C10_THROW_ERROR(ValueError, message); }

static bool is_main_thread() {
#ifdef __linux__
  return syscall(SYS_gettid) == getpid();
#else
  return pthread_main_np();
#endif
}

// The operator is an empty Python function (see _build/build.py). The interpreter runs the handlers on
// entering it, and the dispatcher carries their exception back, so no header of Python's is needed.
void run_signal_handlers() {
  using Clock = std::chrono::steady_clock;
  static thread_local Clock::time_point next_turn;
  const auto now = Clock::now();
  if (now < next_turn) return;
  next_turn = now + std::chrono::milliseconds(200);
  if (!is_main_thread()) return;
  if (const auto op = c10::Dispatcher::singleton().findSchema({"torch_ops_runtime::enter_python", ""})) {
    torch::jit::Stack no_arguments;
    op->redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &no_arguments);
  }
}

#ifdef TORCH_OPS_GPU
// Through the device-neutral interface, so that this links against a PyTorch without CUDA too.
void* current_stream() {
  const c10::impl::VirtualGuardImpl cuda(c10::DeviceType::CUDA);
  return cuda.getStreamNativeHandle(cuda.getStream(cuda.getDevice()));
}
#endif

Dtype float_dtype(const char* name, const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat:
      return Dtype::float32;
    case at::kDouble:
      return Dtype::float64;
    case at::kBFloat16:
      return Dtype::bfloat16;
    case at::kHalf:
      return Dtype::float16;
    default:
      C10_THROW_ERROR(TypeError,
                      c10::str(name, " must have a floating-point dtype, got ", tensor.scalar_type()));
  }
}

void check_tensor(const char* name, const Tensor& tensor, at::ScalarType type, at::IntArrayRef shape,
                  const Tensor& on_device_of) {
  TORCH_CHECK_TYPE(tensor.defined() && tensor.layout() == at::kStrided, name, " must be a dense tensor");
  TORCH_CHECK_TYPE(tensor.scalar_type() == type, name, " must have dtype ", type, ", got ",
                   tensor.scalar_type());
  TORCH_CHECK_VALUE(tensor.device() == on_device_of.device(), name, " must be on device ",
                    on_device_of.device(), ", got ", tensor.device());
  const auto sizes = tensor.sizes();
  const auto fits = [](int64_t expected, int64_t size) { return expected == -1 || expected == size; };
  TORCH_CHECK_VALUE(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end(), fits), name,
                    " must have shape ", shape, ", got ", sizes);
  // FSDP and offloading free a parameter's storage and leave its shape.
  TORCH_CHECK_VALUE(
      tensor.numel() == 0 || tensor.storage().nbytes() >=
                                 at::detail::computeStorageNbytes(
                                     sizes, tensor.strides(), tensor.element_size(), tensor.storage_offset()),
      name, " must have storage for all its elements");
}

Tensor checked_contiguous(const char* name, const OptionalTensor& tensor, at::ScalarType type,
                          at::IntArrayRef shape, const Tensor& on_device_of) {
  if (!tensor) return {};
  check_tensor(name, *tensor, type, shape, on_device_of);
  return tensor->contiguous();
}

Tensor checked_reals(const char* name, const OptionalTensor& tensor, at::IntArrayRef shape,
                     const Tensor& like) {
  if (!tensor) return {};
  float_dtype(name, *tensor);
  const Tensor values = checked_contiguous(name, tensor, tensor->scalar_type(), shape, like);
  return values.scalar_type() == like.scalar_type() ? values : values.to(like.scalar_type());
}

Tensor allocate(at::IntArrayRef shape, at::ScalarType type, const Tensor& on_device_of) {
  if (!on_device_of.is_cpu()) return at::empty(shape, on_device_of.options().dtype(type));
  Tensor tensor(at::detail::empty_cpu(shape, type));
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (tensor.nbytes() >= 2 * kHugePage) {
    const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    const uintptr_t first = (start + kHugePage - 1) & -kHugePage;
    const uintptr_t last = (start + tensor.nbytes()) & -kHugePage;
    madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  }
#endif
  return tensor;
}

}  // namespace torch_ops
