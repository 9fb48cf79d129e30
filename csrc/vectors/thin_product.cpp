#include "vectors/thin_product.h"

#include "vectors/gemm.h"

#include "cpu/parallel.h"

#define UNROLLED _Pragma("GCC unroll 16")

namespace torch_ops {
namespace {

using Floats = simd::Vec<float>;
constexpr int kTogether = 4;  // rows or columns of B that are read side by side

constexpr int kMostRows = simd::kRegisters / 8;  // of A in one tile

// Calls body<Rows>(first) for tiles that cover `count` rows.
template <int Rows, class Body>
SIMD_INLINE void for_each_tile(int64_t count, const Body& body) {
  int64_t first = 0;
  for (; first + Rows <= count; first += Rows) body.template operator()<Rows>(first);
  for (; first < count; ++first) body.template operator()<1>(first);
}

// Adds to C's columns [begin, end), for a B with contiguous columns. A is (m, k) and contiguous.
template <class H>
void by_dots(const Product& product, const float* a, int64_t begin, int64_t end) {
  const int64_t k = product.k;
  for (int64_t column = begin; column < end; column += kTogether) {
    const int count = std::min<int64_t>(end - column, kTogether);
    const H* columns[kTogether];
    for (int j = 0; j < kTogether; ++j) {
      columns[j] =
          static_cast<const H*>(product.b.data) + (column + std::min(j, count - 1)) * product.b.column_stride;
    }
    for_each_tile<kMostRows>(product.m, [&]<int Rows>(int64_t row) {
      Floats sums[Rows][kTogether] = {};
      simd::for_each_vector<float>(k, [&](int64_t p, int lanes) SIMD_LAMBDA {
        UNROLLED for (int j = 0; j < kTogether; ++j) {
          const Floats values = simd::load(columns[j] + p, lanes);
          UNROLLED for (int i = 0; i < Rows; ++i) sums[i][j] +=
              simd::load(a + (row + i) * k + p, lanes) * values;
        }
      });
      UNROLLED for (int i = 0; i < Rows; ++i) {
        float* c = static_cast<float*>(product.c) + (row + i) * product.c_stride + column;
        UNROLLED for (int j = 0; j < kTogether; ++j) {
          if (j < count) c[j] += simd::sum(sums[i][j]);
        }
      }
    });
  }
}

// The same for a B with contiguous rows.
template <class H>
void by_rows(const Product& product, const float* a, int64_t begin, int64_t end) {
  const H* b = static_cast<const H*>(product.b.data) + begin;
  float* const c = static_cast<float*>(product.c) + begin;
  const int64_t m = product.m, k = product.k, b_stride = product.b.row_stride, c_stride = product.c_stride;
  for_each_tile<2 * kTogether>(k, [&]<int Depth>(int64_t first) {
    simd::for_each_vector<float>(end - begin, [&](int64_t j, int lanes) SIMD_LAMBDA {
      Floats values[Depth];
      UNROLLED for (int p = 0; p < Depth; ++p) values[p] = simd::load(b + (first + p) * b_stride + j, lanes);
      for (int64_t row = 0; row < m; ++row) {
        Floats sum = simd::load(c + row * c_stride + j, lanes);
        UNROLLED for (int p = 0; p < Depth; ++p) sum += a[row * k + first + p] * values[p];
        simd::store(c + row * c_stride + j, sum, lanes);
      }
    });
  });
}

template <class T>
const T* rows_of_a(const Product& product, gemm::Buffer<T>& buffer) {
  const Operand& a = product.a;
  T* rows = buffer.reserve(product.m * product.k);
  for (int64_t row = 0; row < product.m; ++row) {
    const char* source = static_cast<const char*>(a.data) + row * a.row_stride * gemm::size_of(a.dtype);
    gemm::convert(a.dtype, source, a.column_stride, product.k, gemm::kDtype<T>, rows + row * product.k);
  }
  return rows;
}

// As the transpose of B^T A^T, so that the small factor is the one to be packed. B has contiguous columns.
template <class T>
void by_transposing(const Product& product) {
  constexpr int64_t kStrip = 96;  // columns of C
  const int64_t m = product.m;
  gemm::Buffer<T> rows;
  gemm::Packed<T> a;
  a.pack({rows_of_a(product, rows), 1, product.k}, product.k, m);
  const gemm::Matrix<T> b{static_cast<const T*>(product.b.data), product.b.column_stride};
  parallel_for(
      ceil_div(product.n, kStrip), grain_for(kStrip * m * product.k / 16), [&](int64_t begin, int64_t end) {
        gemm::Buffer<Acc<T>> buffer;
        Acc<T>* sums = buffer.reserve(kStrip * m);
        for (int64_t first = begin * kStrip; first < std::min(end * kStrip, product.n); first += kStrip) {
          const int64_t count = std::min(product.n - first, kStrip);
          check_interrupt();
          a.multiply(count, b.from(first, 0), sums, m);
          for (int64_t row = 0; row < m; ++row) {
            Acc<T>* c = static_cast<Acc<T>*>(product.c) + row * product.c_stride + first;
            for (int64_t j = 0; j < count; ++j)
              c[j] = product.add ? c[j] + sums[j * m + row] : sums[j * m + row];
          }
        }
      });
}

}  // namespace

bool try_thin_product(const Product& product) {
  const Operand& b = product.b;
  if (product.batches != 1 || product.operands == Dtype::float64 || gemm::size_of(b.dtype) != 2) return false;
#ifdef __AVX512F__
  const bool is_deep = product.k >= std::max<int64_t>(4 * product.m, 256) && product.n >= 4 * product.m;
  if (product.m > kMostRows && is_deep && b.row_stride == 1 && b.dtype == product_dtype(product.operands)) {
    by_transposing<BFloat16>(product);
    return true;
  }
#endif
  if (product.m > kThinRows || (b.row_stride != 1 && b.column_stride != 1)) return false;

  gemm::Buffer<float> buffer;
  const float* a = rows_of_a(product, buffer);
  for (int64_t row = 0; row < product.m && !product.add; ++row) {
    std::fill_n(static_cast<float*>(product.c) + row * product.c_stride, product.n, 0.0f);
  }
  const auto run = b.dtype == Dtype::float16 ? (b.column_stride == 1 ? by_rows<Half> : by_dots<Half>)
                                             : (b.column_stride == 1 ? by_rows<BFloat16> : by_dots<BFloat16>);
  constexpr int64_t kStrip = 32;  // columns, so that no two threads share a cache line
  parallel_for(ceil_div(product.n, kStrip), grain_for(kStrip * product.m * product.k / 2),
               [&](int64_t begin, int64_t end) {
                 run(product, a, begin * kStrip, std::min(end * kStrip, product.n));
               });
  return true;
}

}  // namespace torch_ops
