#include "ops/product.h"

#include <ATen/native/CPUBlas.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

namespace torch_ops {
namespace {

constexpr at::ScalarType kFloatTypes[] = {at::kFloat, at::kDouble, at::kBFloat16, at::kHalf};  // by Dtype

at::ScalarType sum_type(Dtype operands) { return operands == Dtype::float64 ? at::kDouble : at::kFloat; }

Tensor view_of(const Operand& matrix, int64_t batches, int64_t rows, int64_t columns) {
  const int64_t sizes[] = {batches, rows, columns};
  const int64_t strides[] = {matrix.batch_stride, matrix.row_stride, matrix.column_stride};
  const size_t first = batches == 1;
  const auto options = at::dtype(kFloatTypes[int(matrix.dtype)]).device(c10::DeviceType::TORCH_OPS_DEVICE);
  if (rows == 0 || columns == 0) return at::empty(at::IntArrayRef(sizes).slice(first), options);
  return at::from_blob(const_cast<void*>(matrix.data), at::IntArrayRef(sizes).slice(first),
                       at::IntArrayRef(strides).slice(first), options);
}

Operand operand_of(const char* name, const Tensor& tensor) {
  return {float_dtype(name, tensor), read_pointer(tensor), tensor.stride(-2), tensor.stride(-1),
          tensor.dim() == 3 ? tensor.stride(0) : 0};
}

void multiply_tensors(const Tensor& out, const Tensor& a, const Tensor& b, Dtype operands, bool add) {
  if (out.stride(-1) != 1 && out.stride(-2) == 1) {
    return multiply_tensors(out.transpose(-1, -2), b.transpose(-1, -2), a.transpose(-1, -2), operands, add);
  }
  const bool is_direct = out.scalar_type() == sum_type(operands) && out.stride(-1) == 1;
  const Tensor sums = is_direct ? out : allocate(out.sizes(), sum_type(operands), out);
  compute({.operands = operands,
           .m = out.size(-2),
           .n = out.size(-1),
           .k = a.size(-1),
           .a = operand_of("a", a),
           .b = operand_of("b", b),
           .c = write_pointer(sums),
           .c_stride = sums.stride(-2),
           .add = add && is_direct,
           .batches = out.dim() == 3 ? out.size(0) : 1,
           .c_batch_stride = out.dim() == 3 ? sums.stride(0) : 0});
  if (!is_direct) out.copy_(add ? sums.add_(out) : sums);
}

void multiply_into_op(const Tensor& out, const Tensor& a, const Tensor& b, at::ScalarType operands,
                      bool add) {
  const CallScope scope(out);
  float_dtype("out", out);
  TORCH_CHECK_VALUE(out.dim() == 2 || out.dim() == 3, "out must have 2 or 3 dimensions, got ", out.dim());
  check_tensor("out", out, out.scalar_type(), out.sizes(), out);
  auto a_shape = out.sizes().vec(), b_shape = a_shape;
  a_shape.back() = -1;
  check_tensor("a", a, a.scalar_type(), a_shape, out);
  b_shape[out.dim() - 2] = a.size(-1);
  check_tensor("b", b, b.scalar_type(), b_shape, out);
  multiply_tensors(out, a, b, operand_dtype(operands), add);
}

bool has_half_products_op(const Tensor& like, at::ScalarType operands) {
  const CallScope scope(like);
  return c10::elementSize(product_type(operands)) == 2;
}

Tensor allocate_op(const Tensor& like, at::IntArrayRef shape, at::ScalarType type) {
  const CallScope scope(like);
  return allocate(shape, type, like);
}

}  // namespace

void compute(const Product& product) {
  if (product.batches == 0 || product.m == 0 || product.n == 0) return;
  if (!try_own_product(product)) library_product(product);
}

void library_product(const Product& product) {
  const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset |
                                                 c10::autograd_dispatch_keyset);
  const auto sums = sum_type(product.operands);
  const Operand result{operand_dtype(sums), product.c, product.c_stride, 1, product.c_batch_stride};
  Tensor c = view_of(result, product.batches, product.m, product.n);
  // On a CPU, ATen has no product of halves with a float32 result.
  const auto type = c.is_cpu() ? sums : kFloatTypes[int(product_dtype(product.operands))];
  const Tensor a = view_of(product.a, product.batches, product.m, product.k).to(type);
  const Tensor b = view_of(product.b, product.batches, product.k, product.n).to(type);
  const int beta = product.add;
  if (type == sums && product.batches == 1) {
    c.addmm_(a, b, beta);
  } else if (type == sums) {
    c.baddbmm_(a, b, beta);
  } else if (product.batches == 1) {
    at::addmm_out(c, c, a, b, sums, beta);
  } else {
    at::baddbmm_out(c, c, a, b, sums, beta);
  }
}

bool has_matrix_unit() {
  static const bool has = at::native::cpublas::could_pack(at::kBFloat16);
  return has;
}

void matrix_unit_product(int64_t m, int64_t n, int64_t k, const BFloat16* a, int64_t a_stride,
                         const BFloat16* b, float* c, int64_t c_stride, bool add) {
  at::native::cpublas::brgemm(m, n, k, a_stride, /*ld_b=*/64, c_stride, add, a, b, c, /*is_vnni=*/true);
}

void release_matrix_unit() { at::native::cpublas::brgemm_release(/*is_vnni=*/true); }

Dtype operand_dtype(at::ScalarType operands) {
  const auto found = std::find(std::begin(kFloatTypes), std::end(kFloatTypes), operands);
  TORCH_CHECK_TYPE(found != std::end(kFloatTypes), "operands must be a floating-point dtype, got ", operands);
  return Dtype(found - kFloatTypes);
}

at::ScalarType product_type(at::ScalarType operands) {
  return kFloatTypes[int(product_dtype(operand_dtype(operands)))];
}

void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, at::ScalarType operands) {
  multiply_tensors(out, a, b, operand_dtype(operands), /*add=*/false);
}

void multiply_add(const Tensor& out, const Tensor& a, const Tensor& b, at::ScalarType operands) {
  multiply_tensors(out, a, b, operand_dtype(operands), /*add=*/true);
}

TORCH_OPS_KERNELS(m) {
  m.impl("_multiply_into", &multiply_into_op);
  m.impl("_has_half_products", &has_half_products_op);
  m.impl("_allocate", &allocate_op);
}

}  // namespace torch_ops
