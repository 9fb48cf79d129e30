// Register-tiled matrix products, to be called from inside other kernels. The operands are float, double or,
// where dispatch_operands gives it, BFloat16. The sums and results are Acc<T>.
//
// All compute C (m x n) = A (m x k) B (k x n), or add that to C. C's rows are contiguous and `c_stride`
// apart. Any size may be 0. A NaN in one row of A reaches only that row of C.
#pragma once

#include <memory>

#include "vectors/simd.h"

#include "common/product.h"

namespace torch_ops::gemm {

// The tile of C that is held in registers. Sizes that are multiples of these run fastest.
constexpr int kTileRows = 6, kTileVectors = simd::kRegisters == 32 ? 4 : 2;
template <class T>
constexpr int64_t kTileColumns = kTileVectors * simd::kLanes<Acc<T>>;

// Without wide vectors, as on Arm, PyTorch's BLAS is faster beyond so many multiplications.
constexpr bool kHasWideVectors = simd::kBytes >= 32;
constexpr double kSmallProduct = 1 << 16;

template <class T>
constexpr Dtype kDtype = std::is_same_v<T, float>    ? Dtype::float32
                         : std::is_same_v<T, double> ? Dtype::float64
                         : std::is_same_v<T, Half>   ? Dtype::float16
                                                     : Dtype::bfloat16;

constexpr int64_t size_of(Dtype dtype) {
  return dtype == Dtype::float64 ? 8 : dtype == Dtype::float32 ? 4 : 2;
}

// Calls `body.template operator()<T>()` with the type that product_dtype(operands) names.
template <class Body>
void dispatch_operands(Dtype operands, Body&& body) {
#ifdef __AVX512F__
  if (product_dtype(operands) == Dtype::bfloat16) return body.template operator()<BFloat16>();
#endif
  dispatch_accumulator(operands, body);
}

// simd::store for a type from dispatch_operands. The build does not assume the bfloat16 instructions, so they
// are written as assembly, which needs no compiler flag.
template <class T>
SIMD_INLINE void store_operand(T* target, simd::Vec<Acc<T>> values, int count = simd::kLanes<Acc<T>>) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, BFloat16>) {
    simd::HalfBits rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(values));
    return simd::write(target, rounded, count);
  }
#endif
  simd::store(target, values, count);
}

// Copies `count` values of type `from`, which lie `stride` apart, and rounds them to `operands` on the way.
template <class T>
void convert(Dtype from, const void* source, int64_t stride, int64_t count, Dtype operands, T* target);

template <class T>
struct Matrix {
  const T* data;
  int64_t row_stride, column_stride = 1;

  Matrix transposed() const { return {data, column_stride, row_stride}; }
  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// Uninitialised memory that starts on a cache line. It only grows, and forgets its contents when it does.
template <class T>
class Buffer {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_) {
      bytes_.reset(new char[count * sizeof(T) + kLine]);
      capacity_ = count;
    }
    return data();
  }
  T* data() const { return reinterpret_cast<T*>((uintptr_t(bytes_.get()) + kLine - 1) & -kLine); }

 private:
  static constexpr uintptr_t kLine = 64;
  std::unique_ptr<char[]> bytes_;
  int64_t capacity_ = 0;
};

// Memory that the caller will soon need. A product fetches it evenly as it works, which hides the wait.
class Prefetch {
 public:
  void add(const void* start, int64_t bytes) {
    if (bytes <= 0 || count_ == kMostRegions) return;
    regions_[count_++] = {uintptr_t(start), uintptr_t(start) + bytes};
    bytes_ += bytes;
  }

  // The rest is for the products. They take `steps` steps in all, and fetch one address in each.
  void spread_over(int64_t steps) { stride_ = std::min<int64_t>(ceil_div(bytes_, steps + 1), 64); }
  struct Run {
    uintptr_t start, stride;
  };
  Run next(int64_t steps, Run idle) {
    if (current_ == count_) return idle;
    Region& region = regions_[current_];
    const Run run{region.start, stride_};
    region.start += steps * stride_;
    current_ += region.start >= region.end;
    return run;
  }

 private:
  static constexpr int kMostRegions = 12;
  struct Region {
    uintptr_t start, end;
  } regions_[kMostRegions];
  int count_ = 0, current_ = 0;
  int64_t bytes_ = 0;
  uintptr_t stride_ = 0;
};

// A copy of B in the order that the tiles read it. Many products, on any threads, may share one.
template <class T>
class Packed {
 public:
  void pack(Matrix<T> b, int64_t k, int64_t n);

  // C = A B, or C += A B.
  void multiply(int64_t m, Matrix<T> a, Acc<T>* c, int64_t c_stride, bool add = false,
                Prefetch* prefetch = nullptr) const {
    multiply_columns(m, a, 0, n_, c, c_stride, add, prefetch);
  }
  // The same for B's columns [begin, end), which go to C's first. `begin` is a multiple of kTileColumns.
  void multiply_columns(int64_t m, Matrix<T> a, int64_t begin, int64_t end, Acc<T>* c, int64_t c_stride,
                        bool add, Prefetch* prefetch = nullptr) const;

 private:
  // (n / kTileColumns, k, kTileColumns), padded with zeros. For BFloat16, a lane holds two rows of B.
  Buffer<Acc<T>> panels_;
  int64_t k_ = 0, n_ = 0;
};

// For a B that is used once. It is read in place if A has few rows, and otherwise packed block by block.
template <class T>
void multiply(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, Acc<T>* c, int64_t c_stride,
              bool add = false);

// What multiply() does for a few contiguous rows of A and contiguous columns of B. Each column is fetched
// once.
template <class T>
void multiply_by_dots(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, Acc<T>* c, int64_t c_stride,
                      bool add = false);

// A B for products with many rows in all, which runs on the library where that is faster. B must outlive it.
template <class T>
class Factor {
 public:
  void set(Matrix<T> b, int64_t k, int64_t n, bool may_use_library = true) {
    uses_library_ = may_use_library && !kHasWideVectors && k * n * 16 > kSmallProduct;
    b_ = {kDtype<T>, b.data, b.row_stride, b.column_stride};
    k_ = k;
    n_ = n;
    if (!uses_library_) packed_.pack(b, k, n);
  }

  void multiply(int64_t m, Matrix<T> a, Acc<T>* c, int64_t c_stride, bool add = false,
                Prefetch* prefetch = nullptr) const {
    if (!uses_library_) return packed_.multiply(m, a, c, c_stride, add, prefetch);
    if (m == 0) return;
    library_product(
        {kDtype<T>, m, n_, k_, {kDtype<T>, a.data, a.row_stride, a.column_stride}, b_, c, c_stride, add});
  }

 private:
  bool uses_library_ = false;
  Packed<T> packed_;
  Operand b_{};
  int64_t k_ = 0, n_ = 0;
};

// multiply() on all threads. The others stay on the calling thread.
template <class T>
void parallel_multiply(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, Acc<T>* c, int64_t c_stride,
                       bool add = false);

}  // namespace torch_ops::gemm
