// Register-tiled matrix products for float and double, to be called from inside other kernels.
//
// All compute C (m x n) = A (m x k) B (k x n), or add that to C. C's rows are contiguous and `c_stride`
// apart. Any size may be 0. A NaN in one row of A reaches only that row of C.
#pragma once

#include <memory>

#include "vectors/simd.h"

namespace torch_ops::gemm {

// The tile of C that is held in registers. Sizes that are multiples of these run fastest.
constexpr int kTileRows = 6, kTileVectors = simd::kRegisters == 32 ? 4 : 2;
template <class T>
constexpr int64_t kTileColumns = kTileVectors * simd::kLanes<T>;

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

// A copy of B in the order that the tiles read it. Many products, on any threads, may share one.
template <class T>
class Packed {
 public:
  void pack(Matrix<T> b, int64_t k, int64_t n);

  // C = A B, or C += A B.
  void multiply(int64_t m, Matrix<T> a, T* c, int64_t c_stride, bool add = false) const {
    multiply_columns(m, a, 0, n_, c, c_stride, add);
  }
  // The same for B's columns [begin, end), which go to C's first. `begin` is a multiple of kTileColumns.
  void multiply_columns(int64_t m, Matrix<T> a, int64_t begin, int64_t end, T* c, int64_t c_stride,
                        bool add) const;

 private:
  Buffer<T> panels_;  // (n / kTileColumns, k, kTileColumns), padded with zeros
  int64_t k_ = 0, n_ = 0;
};

// For a B that is used once. It is read in place if A has few rows, and otherwise packed block by block.
template <class T>
void multiply(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, T* c, int64_t c_stride,
              bool add = false);

// The same on all threads. The others stay on the calling thread.
template <class T>
void parallel_multiply(int64_t m, int64_t n, int64_t k, Matrix<T> a, Matrix<T> b, T* c, int64_t c_stride,
                       bool add = false);

}  // namespace torch_ops::gemm
