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
        input(in.rows.scalar_type() == type && in.rows.is_contiguous() ? in.rows : in.x),
        groups_(groups),
        size_(in.count() / groups),
        negatives_(negatives),
        features_(in.x.size(1)) {
    TORCH_CHECK_TYPE((type == at::kDouble) == (in.x.scalar_type() == at::kDouble),
                     "operands must be float64 if the weight is, and only then; got ", operands);
  }

  // logits (N, K) = input rows^T
  void score(const Tensor& rows, const Tensor& logits) const {
    run({.m = size_,
         .n = negatives_,
         .k = features_,
         .a = by_group(input, size_),
         .b = by_group(rows, negatives_).transposed()},
        logits);
  }
  // grad_input (N, D) += grad_logits rows
  void add_grad_input(const Tensor& logits, const Tensor& rows, const Tensor& grad_input) const {
    run({.m = size_,
         .n = features_,
         .k = negatives_,
         .a = grad_logits_in(logits),
         .b = by_group(rows, negatives_),
         .add = true},
        grad_input);
  }
  // grad_rows (G, K, D) = grad_logits^T sources
  void sum_grad_rows(const Tensor& logits, const Tensor& sources, const Tensor& grad_rows) const {
    run({.m = negatives_,
         .n = features_,
         .k = size_,
         .a = grad_logits_in(logits).transposed(),
         .b = by_group(sources, size_)},
        grad_rows);
  }

  const at::ScalarType type;  // of the operands
  const Dtype dtype;
  const Tensor input;  // (N, D), contiguous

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
  void run(Product product, const Tensor& result) const {
    product.operands = dtype;
    product.c = write_pointer(result);
    product.c_stride = product.n;
    product.batches = groups_;
    product.c_batch_stride = product.m * product.n;
    compute(product);
  }

  const int64_t groups_, size_, negatives_, features_;
};

// Returns the loss, then LossTensors' other four, then the shared negatives' ids and logits' gradients.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> sampled_loss_forward_op(
    const Tensor& input, const Tensor& target, const Tensor& weight, const OptionalTensor& bias,
    const Tensor& negatives, const OptionalTensor& negative_log_count, const OptionalTensor& target_log_count,
    const OptionalTensor& mask, const OptionalTensor& sample_weight, int64_t ignore_index,
    std::string_view reduction, std::string_view objective_name, double calibration, bool counts_unlabelled,
    at::ScalarType operands, int64_t groups, bool needs_grad_input) {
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

  const LossTensors out(in, batch.own_width(), needs_grad_input);
  const Tensor shared_ids = allocate({groups, count}, at::kLong, x);
  const Tensor logits = in.reals({in.count(), groups ? count : 0});
  if (batch.groups) {
    const SharedProducts products(in, groups, count, operands);
    const Tensor rows = allocate({groups, count, table.features}, products.type, x);
    const Tensor biases = in.reals({groups, count});
    const SharedNegatives shared{.operand_dtype = products.dtype,
                                 .ids = write_pointer<int64_t>(shared_ids),
                                 .rows = write_pointer(rows),
                                 .biases = write_pointer(biases),
                                 .logits = write_pointer(logits)};
    gather_negatives(table, batch, shared);
    products.score(rows, logits);
    sampled_loss(table, batch, objective, read_pointer(x), shared, out.outputs());
    if (needs_grad_input) products.add_grad_input(logits, rows, out.grad_input);
  } else {
    sampled_loss(table, batch, objective, read_pointer(x), {}, out.outputs());
  }
  return {out.reduce(sample_weight, reduction),
          out.grad_losses,
          out.grad_input,
          out.rows,
          out.grad_logits,
          shared_ids,
          logits};
}

std::tuple<Tensor, Tensor, Tensor> sampled_loss_backward_op(
    const Tensor& grad, const Tensor& input, const Tensor& weight, const Tensor& grad_input,
    bool needs_weight, int64_t bias_dim, bool sparse, const Tensor& grad_losses, const Tensor& rows,
    const Tensor& grad_logits, const Tensor& shared_ids, const Tensor& shared_grad_logits,
    at::ScalarType operands) {
  const CallScope scope(grad);
  const Table table = checked_table(weight, std::nullopt, grad);
  const LossBackward step(grad, input, weight, grad_losses, grad_input, rows, grad_logits);
  if (!needs_weight && !bias_dim) return step.input_alone(weight);
  const LossInput& in = step.in;
  GradientTerms terms = step.terms(needs_weight);
  const Tensor ids = checked_contiguous("shared_ids", shared_ids, at::kLong, {-1, -1}, in.x);
  const int64_t groups = ids.size(0), count = ids.size(1);
  Tensor whole_weight, whole_bias;
  if (ids.numel()) {
    TORCH_CHECK_VALUE(in.count() % groups == 0, "groups must divide the examples, got ", groups);
    const Tensor noise = checked_contiguous("shared_grad_logits", shared_grad_logits, in.x.scalar_type(),
                                            {in.count(), count}, in.x);
    const SharedProducts products(in, groups, count, operands);
    whole_weight = in.reals({groups, count, terms.features});
    whole_bias = in.reals({groups, count});
    if (needs_weight) {
      // A scale that all examples share is applied to the K sums, which spares a copy of the input.
      Tensor sources = products.input;
      if (is_one_nonzero_value(float_dtype("input", in.x), read_pointer(step.scales), in.count())) {
        terms.whole_scale = read_pointer(step.scales);
      } else {
        sources = allocate(in.x.sizes(), products.type, in.x);
        step.scale_into(sources, in.x);
      }
      products.sum_grad_rows(noise, sources, whole_weight);
    }
    sum_bias_gradients(products.dtype, groups, in.count() / groups, count, read_pointer(noise),
                       read_pointer(step.scales), write_pointer(whole_bias));
    terms.whole_count = ids.numel();
    terms.whole_ids = read_pointer<int64_t>(ids);
    terms.whole_weight = read_pointer(whole_weight);
    terms.whole_bias = read_pointer(whole_bias);
  }
  const auto [grad_weight, grad_bias] =
      table_gradient(terms, step.rows, {table.rows, weight.scalar_type(), bias_dim, sparse});
  return {step.grad_input, grad_weight, grad_bias};
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_sampled_loss_forward", &sampled_loss_forward_op);
  m.impl("_sampled_loss_backward", &sampled_loss_backward_op);
}

}  // namespace torch_ops
