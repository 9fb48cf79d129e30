#include "common/sampled_loss.h"

#include "ops/losses.h"

#if !TORCH_OPS_CUDA_KERNELS
#include "vectors/gemm.h"
#endif

namespace torch_ops {
namespace {

enum Objective { kNce, kSoftmax, kNegativeSampling };

// out = a b, or out += a b, into a contiguous matrix. At these sizes the CPU's own product beats ATen's.
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
#if TORCH_OPS_CUDA_KERNELS
  out.addmm_(a, b, accumulate ? 1 : 0);
#else
  dispatch_accumulator(float_dtype("input", out), [&]<class A>() {
    const auto view = [](const Tensor& t) {
      return gemm::Matrix<A>{read_pointer<A>(t), t.stride(0), t.stride(1)};
    };
    // A small product's operands were just written by this thread, and would cost more to move than to
    // multiply.
    const bool is_small = double(out.numel()) * a.size(1) < (1 << 22);
    (is_small ? gemm::multiply<A> : gemm::parallel_multiply<A>)(out.size(0), out.size(1), a.size(1), view(a),
                                                                view(b), write_pointer<A>(out), out.size(1),
                                                                accumulate);
  });
#endif
}

// On the host.
bool is_one_nonzero_value(const Tensor& values) {
  bool is_one = false;
  dispatch_accumulator(float_dtype("input", values), [&]<class A>() {
    const A *first = read_pointer<A>(values), *end = first + values.numel();
    is_one = first != end && *first != 0 && std::count(first, end, *first) == end - first;
  });
  return is_one;
}

// Returns the loss, then LossTensors' other four, then the ids and slopes of the shared negatives.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> sampled_forward_op(
    const Tensor& input, const Tensor& target, const Tensor& weight, const OptionalTensor& bias,
    const Tensor& negatives, const OptionalTensor& negative_log_count, const OptionalTensor& target_log_count,
    const OptionalTensor& mask, const OptionalTensor& sample_weight, int64_t ignore_index, int64_t reduction,
    int64_t objective, bool removes_hits, bool needs_direction) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  TORCH_CHECK_VALUE(table.rows > 0, "weight must have a row per class, got shape ", weight.sizes());
  const Tensor x = checked_input(input, weight);
  const int64_t examples = x.size(0), per_example[] = {examples, -1};
  const bool is_shared = negatives.dim() == 1;
  const Tensor target_ids =
      checked_contiguous("target", target, at::kLong, {per_example, target.dim() == 1 ? 1u : 2u}, x);
  const Tensor negative_ids =
      checked_contiguous("negatives", negatives, at::kLong, at::IntArrayRef(per_example).slice(is_shared), x);
  const int64_t count = negative_ids.size(-1), shared_count = is_shared ? count : 0;
  const Tensor target_counts = checked_reals("target_log_count", target_log_count, target_ids.sizes(), x);
  const Tensor negative_counts =
      checked_reals("negative_log_count", negative_log_count, negative_ids.sizes(), x);
  const Tensor kept = checked_contiguous("mask", mask, at::kBool, {examples, count}, x);
  const bool is_corrected = objective != kNegativeSampling;
  const SampledBatch batch{examples,
                           target.dim() == 1 ? 1 : target.size(1),
                           count,
                           read_pointer<int64_t>(target_ids),
                           read_pointer<int64_t>(negative_ids),
                           is_corrected ? read_pointer(target_counts) : nullptr,
                           is_corrected ? read_pointer(negative_counts) : nullptr,
                           read_pointer<uint8_t>(kept),
                           ignore_index,
                           is_shared,
                           objective == kSoftmax,
                           removes_hits};

  const LossTensors out(x, batch.own_width(), needs_direction);
  const Tensor shared_ids = allocate({shared_count}, at::kLong, x);
  const Tensor logits = allocate({examples, shared_count}, x.scalar_type(), x);
  if (shared_count) {
    const Tensor rows = allocate({count, table.features}, x.scalar_type(), x),
                 shifts = allocate({count}, x.scalar_type(), x);
    const SharedNegatives shared{write_pointer<int64_t>(shared_ids), write_pointer(rows),
                                 write_pointer(shifts), write_pointer(logits)};
    gather_negatives(table, batch, shared);
    multiply_into(logits, x, rows.t(), false);
    sampled_loss(table, batch, read_pointer(x), shared, out.outputs());
    if (needs_direction) multiply_into(out.direction, logits, rows, true);
  } else {
    sampled_loss(table, batch, read_pointer(x), {}, out.outputs());
  }
  return {out.reduce(sample_weight, reduction),
          out.shares,
          out.direction,
          out.rows,
          out.slopes,
          shared_ids,
          logits};
}

std::tuple<Tensor, Tensor, Tensor> sampled_backward_op(const Tensor& grad, const Tensor& input,
                                                       const Tensor& weight, const Tensor& shares,
                                                       const Tensor& direction, const Tensor& rows,
                                                       const Tensor& slopes, const Tensor& shared_ids,
                                                       const Tensor& shared_slopes, bool needs_weight,
                                                       int64_t bias_dim, bool sparse) {
  const CallScope scope(grad);
  const Table table = checked_table(weight, std::nullopt, grad);
  const LossBackward step(grad, input, weight, shares, direction, rows, slopes);
  if (!needs_weight && !bias_dim) return step.input_alone(weight);
  const Tensor& x = step.x;
  GradientTerms terms = step.terms(needs_weight);
  const Tensor ids = checked_contiguous("shared_ids", shared_ids, at::kLong, {-1}, x);
  const int64_t count = ids.size(0);
  Tensor whole_weight, whole_bias;
  if (count) {
    const Tensor noise =
        checked_contiguous("shared_slopes", shared_slopes, x.scalar_type(), {x.size(0), count}, x);
    whole_weight = allocate({count, terms.features}, x.scalar_type(), x);
    whole_bias = allocate({1, count}, x.scalar_type(), x);
    if (needs_weight) {
      // A scale that all examples share is applied to the K sums, which spares a copy of the input.
      const bool is_uniform = !TORCH_OPS_CUDA_KERNELS && is_one_nonzero_value(step.scales);
      multiply_into(whole_weight, noise.t(), is_uniform ? x : step.scaled(x), false);
      terms.whole_scale = is_uniform ? read_pointer(step.scales) : nullptr;
    }
    multiply_into(whole_bias, step.scales.unsqueeze(0), noise, false);
    terms.whole_count = count, terms.whole_ids = read_pointer<int64_t>(ids);
    terms.whole_weight = read_pointer(whole_weight), terms.whole_bias = read_pointer(whole_bias);
  }
  return std::tuple_cat(
      std::tuple(step.grad_input),
      table_gradient(terms, {step.rows, ids}, {table.rows, weight.scalar_type(), bias_dim, sparse}));
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_sampled_forward", &sampled_forward_op);
  m.impl("_sampled_backward", &sampled_backward_op);
}

}  // namespace torch_ops
