// The CPU has a kernel for each step of a loss over a whole table. CUDA has one for a chunk of ATen's
// products.
#include "common/table_scan.h"

#include "ops/logits.h"

namespace torch_ops {
namespace {

struct SumTensors {
  SumTensors(const LogitTensors& z, const Tensor& given_ids, const OptionalTensor& given_weights,
             const std::vector<std::string>& names, const OptionalTensor& given_upstream)
      : ids(checked_contiguous("ids", given_ids, at::kLong, {z.logits.examples, -1}, z.input)),
        class_weights(z.checked("class_weights", given_weights, {z.logits.classes})),
        upstream(z.checked("upstream", given_upstream, {z.logits.examples, kUpstreamCount})),
        picked(z.reals(ids.sizes())),
        sums(z.reals({z.logits.examples, kSumCount})) {
    for (const std::string& name : names) {
      wanted.*choice<bool Wanted::*>("sum", name,
                                     {{"log_sum", &Wanted::log_sum},
                                      {"entropy", &Wanted::entropy},
                                      {"logit_sum", &Wanted::logit_sum},
                                      {"softplus_sum", &Wanted::softplus_sum}}) = true;
    }
    wanted.log_sum |= wanted.entropy;
  }

  SumRequest request() const {
    return {.wanted = wanted,
            .ids = read_pointer<int64_t>(ids),
            .width = ids.size(1),
            .class_weights = read_pointer(class_weights),
            .upstream = read_pointer(upstream),
            .picked = write_pointer(picked),
            .sums = write_pointer(sums)};
  }

  Wanted wanted;
  Tensor ids, class_weights, upstream, picked, sums;
};

// The memory of a tensor that a kernel fills, or null for an absent one.
void* checked_output(const char* name, const OptionalTensor& tensor, at::ScalarType type,
                     at::IntArrayRef shape, const Tensor& on_device_of) {
  if (!tensor) return nullptr;
  check_tensor(name, *tensor, type, shape, on_device_of);
  TORCH_CHECK_VALUE(tensor->is_contiguous(), name, " must be contiguous");
  return write_pointer(*tensor);
}

#if TORCH_OPS_CUDA_KERNELS

std::tuple<Tensor, Tensor, Tensor> chunk_sums_op(const LogitTensors& z, const Tensor& products, int64_t first,
                                                 const Tensor& ids, const OptionalTensor& class_weights,
                                                 std::vector<std::string> wanted,
                                                 const OptionalTensor& upstream, double gain,
                                                 const OptionalTensor& weights) {
  const SumTensors out(z, ids, class_weights, wanted, upstream);
  const Tensor peaks = z.reals({z.logits.examples});
  void* const values = checked_output("products", products, z.real_type, {z.logits.examples, -1}, z.input);
  const int64_t count = products.size(1);
  TORCH_CHECK_VALUE(first >= 0 && first <= z.logits.classes - count, "the chunk must lie among the classes");
  if (weights) {
    check_tensor("weights", *weights, weights->scalar_type(), products.sizes(), z.input);
    TORCH_CHECK_VALUE(accumulator_type(*weights) == z.real_type && (count < 2 || weights->stride(1) == 1),
                      "weights must suit the operands, and have contiguous rows");
  }
  chunk_sums(z.logits, out.request(),
             {.products = values,
              .first = first,
              .count = count,
              .peaks = write_pointer(peaks),
              .gain = gain,
              .weights_dtype = float_dtype("weights", weights.value_or(products)),
              .weights = weights ? write_pointer(*weights) : nullptr,
              .weights_stride = weights ? weights->stride(0) : 0});
  return {out.picked, out.sums, peaks};
}

#else

std::tuple<Tensor, Tensor, Tensor, Tensor> scan_table_op(const LogitTensors& z, const Tensor& ids,
                                                         const OptionalTensor& class_weights,
                                                         std::vector<std::string> wanted,
                                                         const OptionalTensor& upstream, bool weights_rows,
                                                         const OptionalTensor& kept) {
  const Logits& logits = z.logits;
  SumTensors out(z, ids, class_weights, wanted, upstream);
  Tensor order;
  if (ids.size(1) > 1) std::tie(out.ids, order) = out.ids.sort(1);
  const Tensor weighted_rows = z.reals({logits.examples, weights_rows ? logits.features : 0});
  const Tensor factors = z.reals({logits.examples, kept ? tile_count(logits) : 0});
  scan_table(logits, out.request(),
             {.weighted_rows = weights_rows ? write_pointer(weighted_rows) : nullptr,
              .kept = checked_output("kept", kept, z.input.scalar_type(), {logits.examples, logits.classes},
                                     z.input),
              .factors = write_pointer(factors)});
  return {order.defined() ? out.picked.scatter(1, order, out.picked) : out.picked, out.sums, weighted_rows,
          factors};
}

void add_gradients_op(const LogitTensors& z, const OptionalTensor& kept, const Tensor& factors,
                      const OptionalTensor& grad_log_sum, const Tensor& ids, const Tensor& grad_picked,
                      bool add, const OptionalTensor& weighted_rows, const OptionalTensor& grad_weight,
                      const OptionalTensor& grad_bias) {
  const int64_t examples = z.logits.examples, classes = z.logits.classes, features = z.logits.features;
  const Tensor weights =
      checked_contiguous("kept", kept, z.input.scalar_type(), {examples, classes}, z.input);
  const Tensor by_tile = z.checked("factors", factors, {examples, kept ? tile_count(z.logits) : 0});
  const Tensor by_example = z.checked("grad_log_sum", grad_log_sum, {examples});
  const Tensor picked_ids = checked_contiguous("ids", ids, at::kLong, {examples, -1}, z.input);
  const Tensor by_id = z.checked("grad_picked", grad_picked, ids.sizes());
  add_gradients(
      z.logits,
      {.kept = read_pointer(weights),
       .factors = read_pointer(by_tile),
       .grad_log_sum = read_pointer(by_example),
       .ids = read_pointer<int64_t>(picked_ids),
       .width = ids.size(1),
       .grad_picked = read_pointer(by_id),
       .add = add,
       .weighted_rows =
           checked_output("weighted_rows", weighted_rows, z.real_type, {examples, features}, z.input),
       .grad_weight = checked_output("grad_weight", grad_weight, z.real_type, {classes, features}, z.input),
       .grad_bias = checked_output("grad_bias", grad_bias, z.real_type, {classes}, z.input)});
}

#endif

}  // namespace

TORCH_OPS_KERNELS(m) {
#if TORCH_OPS_CUDA_KERNELS
  m.impl("_chunk_sums", &OnLogits<&chunk_sums_op>::call);
#else
  m.impl("_scan_table", &OnLogits<&scan_table_op>::call);
  m.impl("_add_gradients", &OnLogits<&add_gradients_op>::call);
#endif
}

}  // namespace torch_ops
