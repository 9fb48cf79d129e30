#include "ops/rows_memory.h"

#include <ATen/EmptyTensor.h>

#include <list>
#include <mutex>
#include <unordered_map>

namespace torch_ops {
namespace {

// Keeps the blocks that were freed last. Each is a tensor of bytes from allocate().
class RecyclingAllocator : public c10::Allocator {
 public:
  static constexpr size_t kLeastBytes = 256 << 10, kMostBytesKept = 256 << 20, kMostBlocksKept = 8;

  // Never destroyed, since tensors may outlive this library's statics.
  static RecyclingAllocator& instance() {
    static auto* const allocator = new RecyclingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    auto* const block = new Tensor(take(bytes));
    return {block->mutable_data_ptr(), block, &recycle, c10::Device(c10::kCPU)};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

  void release() {
    const std::lock_guard lock(mutex_);
    blocks_.clear();
  }

 private:
  Tensor take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    for (auto block = blocks_.begin(); block != blocks_.end(); ++block) {
      if (block->nbytes() < bytes || block->nbytes() > bytes + bytes / 2) continue;
      const Tensor found = *block;
      blocks_.erase(block);
      return found;
    }
    // The next step touches a slightly different number of rows. Pages that are never written cost nothing.
    const Tensor on_the_cpu(at::detail::empty_cpu({0}, at::kByte));
    return torch_ops::allocate({int64_t(bytes + bytes / 8)}, at::kByte, on_the_cpu);
  }

  static void recycle(void* context) {
    const std::unique_ptr<Tensor> block(static_cast<Tensor*>(context));
    if (block->nbytes() > kMostBytesKept) return;
    const std::lock_guard lock(instance().mutex_);
    std::list<Tensor>& blocks = instance().blocks_;
    blocks.push_front(*block);
    size_t bytes = 0, count = 0;
    blocks.remove_if([&](const Tensor& each) {
      bytes += each.nbytes();
      count += 1;
      return bytes > kMostBytesKept || count > kMostBlocksKept;
    });
  }

  std::mutex mutex_;
  std::list<Tensor> blocks_;  // the latest first
};

class OwnStorages {
 public:
  static OwnStorages& instance() {
    static auto* const storages = new OwnStorages;
    return *storages;
  }

  void add(const c10::Storage& storage) {
    const std::lock_guard lock(mutex_);
    if (storages_.size() >= limit_) {
      std::erase_if(storages_, [](const auto& entry) { return entry.second.expired(); });
      limit_ = 2 * storages_.size() + 16;
    }
    storages_.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }

  bool contains(const c10::Storage& storage) {
    const std::lock_guard lock(mutex_);
    return storages_.contains(storage.unsafeGetStorageImpl());
  }

 private:
  std::mutex mutex_;
  // A weak reference frees the data, but keeps the address from going to another storage.
  std::unordered_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
  size_t limit_ = 0;
};

void release_recycled_memory_op(const Tensor&) { RecyclingAllocator::instance().release(); }

}  // namespace

Tensor allocate_recycled(at::IntArrayRef shape, at::ScalarType type, const Tensor& on_device_of) {
  double bytes = c10::elementSize(type);
  for (const int64_t size : shape) bytes *= size;
  if (!on_device_of.is_cpu() || bytes < RecyclingAllocator::kLeastBytes)
    return allocate(shape, type, on_device_of);
  return Tensor(at::detail::empty_generic(shape, &RecyclingAllocator::instance(),
                                          c10::DispatchKeySet(c10::DispatchKey::CPU), type, std::nullopt));
}

Tensor allocate_own(at::IntArrayRef shape, at::ScalarType type, const Tensor& on_device_of) {
  Tensor tensor = allocate_recycled(shape, type, on_device_of);
  // PyTorch adds to an empty gradient by growing its storage.
  if (tensor.numel()) OwnStorages::instance().add(tensor.storage());
  return tensor;
}

bool is_own(const Tensor& tensor) {
  return tensor.has_storage() && tensor.is_contiguous() && OwnStorages::instance().contains(tensor.storage());
}

TORCH_OPS_KERNELS(m) {
  m.impl("_is_engines_own", &is_own);
  m.impl("_release_recycled_memory", &release_recycled_memory_op);
}

}  // namespace torch_ops
