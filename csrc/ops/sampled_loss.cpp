#include "common/sampled_loss.h"

#include "ops/broadcast.h"
#include "ops/losses.h"
#include "ops/product.h"

namespace torch_ops {
namespace {

// The three products with the shared negatives, for G groups of L examples.
class SharedProducts {
 public:
  SharedProducts(const LossInput& in, int64_t groups, int64_t negatives, at::ScalarType operands)
      : type(product_type(operands)),
        dtype(operand_dtype(type)),
        in_(in),
        groups_(groups),
        size_(in.count() / groups),
        negatives_(negatives),
        features_(in.x.size(1)) {
    TORCH_CHECK_TYPE((type == at::kDouble) == (in.x.scalar_type() == at::kDouble),
                     "operands must be float64 if the weight is, and only then; got ", operands);
  }

  // logits (N, K) = input rows^T
  void score(const Tensor& rows, const Tensor& logits) const {
    const Tensor& input = in_.rows.scalar_type() == type && in_.rows.is_contiguous() ? in_.rows : in_.x;
    run({.m = size_,
         .n = negatives_,
         .k = features_,
         .a = by_group(input, size_),
         .b = by_group(rows, negatives_).transposed()},
        write_pointer(logits));
  }
  // grad_input (N, D) += grad_logits rows
  void add_grad_input(const Tensor& logits, const Tensor& rows, void* grad_input) const {
    run({.m = size_,
         .n = features_,
         .k = negatives_,
         .a = grad_logits_in(logits),
         .b = by_group(rows, negatives_),
         .add = true},
        grad_input);
  }
  // Sums over each group, with these `scales` (N,): grad_logits^T input, and the grad_logits themselves.
  void sum_gradients(const Tensor& logits, const void* scales, SharedGradients sums) const {
    sum_bias_gradients(dtype, groups_, size_, negatives_, read_pointer(logits), scales, sums.biases);
    if (!sums.rows) return;
    const Tensor sources = allocate(in_.x.sizes(), type, in_.x);
    scale_rows(dtype, {.grad_losses = scales, .examples = in_.count()}, features_, read_pointer(in_.x),
               write_pointer(sources), /*scales=*/nullptr);
    run({.m = negatives_,
         .n = features_,
         .k = size_,
         .a = grad_logits_in(logits).transposed(),
         .b = by_group(sources, size_)},
        sums.rows);
  }

  const at::ScalarType type;  // of the operands
  const Dtype dtype;

 private:
  Operand by_group(const Tensor& rows, int64_t rows_per_group) const {
    return {.dtype = float_dtype("input", rows),
            .data = read_pointer(rows),
            .row_stride = features_,
            .batch_stride = rows_per_group * features_};
  }
  // See SharedNegatives.
  Operand grad_logits_in(const Tensor& logits) const {
    const int64_t stride = negatives_ * logits.element_size() / c10::elementSize(type);
    return {
        .dtype = dtype, .data = read_pointer(logits), .row_stride = stride, .batch_stride = size_ * stride};
  }
  void run(Product product, void* result) const {
    product.operands = dtype;
    product.c = result;
    product.c_stride = product.n;
    product.batches = groups_;
    product.c_batch_stride = product.m * product.n;
    compute(product);
  }

  const LossInput& in_;
  const int64_t groups_, size_, negatives_, features_;
};

// SharedGradients in one flat tensor, which has `features` values for each row, and then the biases'.
SharedGradients parts_of(const Tensor& sums, int64_t rows, int64_t features) {
  if (!sums.numel()) return {};
  char* const start = write_pointer<char>(sums);
  return {.rows = features ? start : nullptr, .biases = start + rows * features * sums.element_size()};
}

// Returns the loss, a SavedLoss, the shared negatives' ids, and what gives their gradients. For a
// reduced loss that is SharedGradients, since the upstream gradient will be one factor. Otherwise it is the
// (N, K) logits as sampled_loss leaves them.
std::tuple<Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor> sampled_loss_forward_op(
    const Tensor& input, const Tensor& target, const Tensor& weight, const OptionalTensor& bias,
    const Tensor& negatives, const OptionalTensor& negative_log_count, const OptionalTensor& target_log_count,
    const OptionalTensor& mask, const OptionalTensor& sample_weight, int64_t ignore_index,
    std::string_view reduction, std::string_view objective_name, double calibration, bool counts_unlabelled,
    at::ScalarType operands, int64_t groups, bool needs_grad_input, bool needs_weight, bool needs_bias) {
  const CallScope scope(input);
  const Table table = checked_table(weight, bias, input);
  TORCH_CHECK_VALUE(table.rows > 0, "weight must have a row per class, got shape ", weight.sizes());
  const Objective objective{choice<Objective::Kind>("objective", objective_name,
                                                    {{"nce", Objective::nce},
                                                     {"negative_sampling", Objective::negative_sampling},
                                                     {"sigmoid", Objective::sigmoid},
                                                     {"softmax", Objective::softmax}}),
                            calibration};
  const LossInput in(input, weight);
  const Tensor& x = in.x;
  TORCH_CHECK_VALUE(
      groups == 0 || (groups > 0 && groups <= std::max<int64_t>(in.count(), 1) && in.count() % groups == 0),
      "groups must divide the examples, got ", groups);
  const bool multi_target = target.dim() == input.dim();
  const Tensor target_ids =
      checked_contiguous("target", target, at::kLong, multi_target ? in.shape_with(-1) : in.shape, x);
  const Tensor target_counts = checked_reals("target_log_count", target_log_count, target.sizes(), x);
  const CheckedBroadcast negative_ids("negatives", negatives, at::kLong, in.shape, -1, x);
  const int64_t count = negatives.size(-1);
  const CheckedBroadcast negative_counts("negative_log_count", negative_log_count, x.scalar_type(), in.shape,
                                         count, x);
  const CheckedBroadcast kept("mask", mask, at::kBool, in.shape, count, x);
  const SampledBatch batch{.examples = in.count(),
                           .targets = multi_target ? target.size(-1) : 1,
                           .negatives = count,
                           .target_ids = read_pointer<int64_t>(target_ids),
                           .target_log_count = read_pointer(target_counts),
                           .negative_ids = negative_ids.rows(),
                           .negative_log_count = negative_counts.rows(),
                           .mask = kept.rows(),
                           .ignore_index = ignore_index,
                           .counts_unlabelled = counts_unlabelled,
                           .groups = count ? groups : 0};

  const LossForward step(in, batch.own_width(), needs_grad_input, sample_weight, reduction);
  const auto results = [&](const Tensor& loss, const OptionalTensor& shared_ids,
                           const OptionalTensor& saved) {
    return std::tuple(loss, step.saved.rows, step.saved.reals, shared_ids, saved);
  };
  if (!batch.groups) {
    sampled_loss(table, batch, objective, read_pointer(x), {}, step.outputs);
    return results(step.reduce(), std::nullopt, std::nullopt);
  }

  const SharedProducts products(in, groups, count, operands);
  const Tensor shared_ids = allocate({groups, count}, at::kLong, x);
  const bool keeps_logits = (needs_weight || needs_bias) && step.reduction == Reduction::none;
  const int64_t features = needs_weight ? table.features : 0;
  const Tensor sums =
      in.reals({(needs_weight || needs_bias) && !keeps_logits ? groups * count * (features + 1) : 0});
  const FusedCall call{.operand_dtype = products.dtype,
                       .reduction = step.reduction,
                       .sample_weight = read_pointer(step.weights),
                       .shared_ids = write_pointer<int64_t>(shared_ids),
                       .gradients = parts_of(sums, groups * count, features)};
  if (!keeps_logits && try_fused_sampled_loss(table, batch, objective, read_pointer(x), call, step.outputs)) {
    return results(step.reduce(), shared_ids, sums);
  }

  const Tensor rows = allocate({groups, count, table.features}, products.type, x);
  const Tensor biases = in.reals({groups, count}), logits = in.reals({in.count(), count});
  const SharedNegatives shared{.operand_dtype = products.dtype,
                               .ids = call.shared_ids,
                               .rows = write_pointer(rows),
                               .biases = write_pointer(biases),
                               .logits = write_pointer(logits)};
  gather_negatives(table, batch, shared);
  products.score(rows, logits);
  sampled_loss(table, batch, objective, read_pointer(x), shared, step.outputs);
  if (needs_grad_input) products.add_grad_input(logits, rows, step.outputs.grad_input);
  const Tensor loss = step.reduce();
  if (sums.numel()) products.sum_gradients(logits, step.outputs.grad_losses, call.gradients);
  return results(loss, shared_ids, keeps_logits ? logits : sums);
}

std::tuple<Tensor, Tensor, Tensor> sampled_loss_backward_op(
    const Tensor& grad, const Tensor& input, const Tensor& weight, const Tensor& rows, const Tensor& reals,
    bool needs_weight, int64_t bias_dim, bool sparse, const OptionalTensor& shared_ids,
    const OptionalTensor& shared_saved, at::ScalarType operands) {
  const CallScope scope(grad);
  const Table table = checked_table(weight, std::nullopt, grad);
  const LossBackward step(grad, input, weight, rows, reals);
  if (!needs_weight && !bias_dim) return step.input_alone(weight);
  const LossInput& in = step.in;
  GradientTerms terms = step.terms(needs_weight);
  const Tensor ids = checked_contiguous("shared_ids", shared_ids, at::kLong, {-1, -1}, in.x);
  Tensor sums;
  if (shared_ids) {
    TORCH_CHECK_VALUE(ids.numel() && shared_saved, "shared_ids must not be empty, and need shared_saved");
    const int64_t groups = ids.size(0), count = ids.size(1);
    const int64_t row_values = ids.numel() * terms.features, size = row_values + ids.numel();
    if (shared_saved->dim() == 1) {
      check_tensor("grad", grad, in.x.scalar_type(), {}, in.x);
      sums = checked_contiguous("shared_saved", shared_saved, in.x.scalar_type(), {size}, in.x);
      terms.whole_scale = read_pointer(grad);
    } else {
      TORCH_CHECK_VALUE(in.count() % groups == 0, "groups must divide the examples, got ", groups);
      const Tensor logits =
          checked_contiguous("shared_saved", shared_saved, in.x.scalar_type(), {in.count(), count}, in.x);
      sums = in.reals({size});
      const SharedProducts products(in, groups, count, operands);
      products.sum_gradients(logits, read_pointer(step.scales), parts_of(sums, ids.numel(), terms.features));
    }
    terms.whole_count = ids.numel();
    terms.whole_ids = read_pointer<int64_t>(ids);
    terms.whole_weight = read_pointer(sums);
    terms.whole_bias = read_pointer<char>(sums) + row_values * sums.element_size();
  }
  const auto [grad_weight, grad_bias] =
      table_gradient(terms, in.x, {table.rows, weight.scalar_type(), bias_dim, sparse});
  return {step.grad_input, grad_weight, grad_bias};
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_sampled_loss_forward", &sampled_loss_forward_op);
  m.impl("_sampled_loss_backward", &sampled_loss_backward_op);
}

}  // namespace torch_ops
