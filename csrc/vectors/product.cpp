// Chooses the CPU's route for a whole product, and brings the operands to one type.
#include "vectors/gemm.h"

#include "cpu/parallel.h"
#include "vectors/thin_product.h"

namespace torch_ops {
namespace {

// Multiplications. Below this, a product's operands would cost more to move to another core than to use.
constexpr double kOneThread = 1 << 20;

// MKL is as fast as our kernel on Intel's processors, at sizes that repay its start, and half as fast on
// AMD's.
bool library_is_faster(const Product& product) {
  if (product_dtype(product.operands) == Dtype::bfloat16) return false;
  const double work = double(product.m) * product.n * product.k;
  if constexpr (!gemm::kHasWideVectors) return work > gemm::kSmallProduct;
#ifdef __x86_64__
  if (__builtin_cpu_is("intel")) return work > (1 << 28);
#endif
  return false;
}

// One matrix of a batch as type P: in place, or copied to `buffer` in the order in which it is stored.
template <class P>
gemm::Matrix<P> as_matrix(Operand operand, int64_t batch, int64_t rows, int64_t columns,
                          gemm::Buffer<P>& buffer) {
  const int64_t size = gemm::size_of(operand.dtype);
  const char* data = static_cast<const char*>(operand.data) + batch * operand.batch_stride * size;
  if (operand.dtype == gemm::kDtype<P>) {
    return {reinterpret_cast<const P*>(data), operand.row_stride, operand.column_stride};
  }
  if (operand.row_stride == 1 && operand.column_stride != 1) {
    return as_matrix(operand.transposed(), batch, columns, rows, buffer).transposed();
  }
  P* copy = buffer.reserve(rows * columns);
  parallel_for(rows, grain_for(columns / 4), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      gemm::convert(operand.dtype, data + row * operand.row_stride * size, operand.column_stride, columns,
                    gemm::kDtype<P>, copy + row * columns);
    }
  });
  return {copy, columns};
}

}  // namespace

Dtype product_dtype(Dtype operands) {
#ifdef __AVX512F__
  if (operands == Dtype::bfloat16 && __builtin_cpu_supports("avx512bf16")) return operands;
#endif
  return operands == Dtype::float64 ? operands : Dtype::float32;
}

bool try_own_product(const Product& product) {
  if (try_thin_product(product)) return true;
  if (library_is_faster(product)) return false;
  const int64_t m = product.m, n = product.n, k = product.k;
  const double work = (m + 4.0) * n * k;
  const bool shares_batches = work < kOneThread || product.batches >= 4 * thread_count();
  const int64_t grain = shares_batches ? int64_t(kOneThread / (work + 1)) + 1 : product.batches;
  gemm::dispatch_operands(product.operands, [&]<class P>() {
    const auto multiply = shares_batches ? gemm::multiply<P> : gemm::parallel_multiply<P>;
    parallel_for(product.batches, grain, [&](int64_t begin, int64_t end) {
      gemm::Buffer<P> a_buffer, b_buffer;
      for (int64_t batch = begin; batch < end; ++batch) {
        multiply(
            m, n, k, as_matrix(product.a, batch, m, k, a_buffer), as_matrix(product.b, batch, k, n, b_buffer),
            static_cast<Acc<P>*>(product.c) + batch * product.c_batch_stride, product.c_stride, product.add);
      }
    });
  });
  return true;
}

}  // namespace torch_ops
