#include "common/embedding_bags.h"

#include "ops/bag_sums.h"

namespace torch_ops {

void raise_bad_offsets(int64_t table_rows) {
  C10_THROW_ERROR(ValueError, c10::str("offsets must ascend within [0, ", table_rows, "]"));
}

void raise_bad_length(int64_t length, int64_t end, int64_t terms, int64_t column) {
  TORCH_CHECK_VALUE(length >= 0, "lengths must not be negative, got ", length, " in column ", column);
  TORCH_CHECK_VALUE(end >= 0 && end <= terms, "lengths must add up to the ", terms,
                    " ids, but pass that in column ", column);
  C10_THROW_ERROR(ValueError, c10::str("lengths must add up to the ", terms, " ids, but reach ", end,
                                       " at the end of column ", column));
}

void raise_id_outside_column(int64_t id, int64_t size, int64_t column) {
  raise_index_error(c10::str("ids of column ", column).c_str(), id, size);
}

namespace {

// int32 or int64, as contiguous int64.
Tensor checked_integers(const char* name, const Tensor& tensor, const Tensor& on_device_of) {
  const bool is_narrow = tensor.scalar_type() == at::kInt;
  const Tensor checked =
      checked_contiguous(name, tensor, is_narrow ? at::kInt : at::kLong, tensor.sizes(), on_device_of);
  return is_narrow ? checked.to(at::kLong) : checked;
}

// The sums, rows, owners and scales. Without `ForBackward`, the last two may be undefined.
template <bool ForBackward>
std::tuple<Tensor, Tensor, Tensor, Tensor> look_up_bags(const Tensor& ids, const Tensor& weight,
                                                        const Tensor& offsets, const OptionalTensor& lengths,
                                                        const OptionalTensor& id_weights,
                                                        std::string_view mode) {
  const CallScope scope(ids);
  const GatheredTable table(weight, ids);
  const bool is_mean = choice<bool>("mode", mode, {{"sum", false}, {"mean", true}});
  const Tensor flat_ids = checked_integers("ids", ids, ids),
               starts = checked_integers("offsets", offsets, ids);
  TORCH_CHECK_VALUE(starts.dim() == 1 && starts.numel() > 1, "offsets must have shape (F + 1,)");
  const int64_t columns = starts.numel() - 1, terms = ids.numel();
  const Tensor& by_bag = lengths ? *lengths : ids;
  TORCH_CHECK_VALUE(by_bag.dim() > 0 && by_bag.size(-1) == columns, lengths ? "lengths" : "ids",
                    " must have shape (*, ", columns, "), got ", by_bag.sizes());
  const int64_t count = by_bag.numel();
  TORCH_CHECK_VALUE(count > 0 || terms == 0, "lengths must add up to the ", terms,
                    " ids, but there are none");
  const Tensor ends = lengths ? checked_integers("lengths", *lengths, ids).view(-1).cumsum(0) : Tensor();

  const bool has_owners = lengths && ForBackward, has_scales = lengths && is_mean;
  const Tensor rows = allocate_recycled({terms}, at::kLong, ids);
  const Tensor owners = ForBackward ? allocate_recycled({has_owners ? terms : 0}, at::kLong, ids) : Tensor();
  const Tensor scales = ForBackward || has_scales || id_weights
                            ? allocate({has_scales ? count : 0}, accumulator_type(weight), ids)
                            : Tensor();
  const Tensor weights = checked_reals("id_weights", id_weights, ids.sizes(), scales);
  const Tensor output = table.allocate_sums(by_bag.sizes());
  const ColumnIds column_ids{read_pointer<int64_t>(flat_ids),
                             read_pointer<int64_t>(starts),
                             columns,
                             write_pointer<int64_t>(rows),
                             has_owners ? write_pointer<int64_t>(owners) : nullptr,
                             has_scales ? write_pointer(scales) : nullptr};
  const Bags bags{count, terms, read_pointer<int64_t>(ends), 1};
  embedding_bags(column_ids, {table.table, bags, column_ids.rows, read_pointer(weights), column_ids.scales,
                              write_pointer(output)});
  return {output, rows, owners, scales};
}

Tensor embedding_bags_op(const Tensor& ids, const Tensor& weight, const Tensor& offsets,
                         const OptionalTensor& lengths, const OptionalTensor& id_weights,
                         std::string_view mode) {
  return std::get<0>(look_up_bags</*ForBackward=*/false>(ids, weight, offsets, lengths, id_weights, mode));
}

}  // namespace

TORCH_OPS_KERNELS(m) {
  m.impl("_embedding_bags", &embedding_bags_op);
  m.impl("_embedding_bags_forward", &look_up_bags</*ForBackward=*/true>);
}

}  // namespace torch_ops
