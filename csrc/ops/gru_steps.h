// Turns a GRU's batch, whether full, padded or packed, into the rows that common/gru.h works on.
#pragma once

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <numeric>

#include "common/gru.h"
#include "ops/binding.h"

namespace torch_ops::gru {

class Schedule {
 public:
  // `input` is (T, N, *); or (R, *) with `batch_sizes`; or (N, *), one step.
  Schedule(const Tensor& input, const OptionalTensor& lengths, const OptionalTensor& batch_sizes,
           const OptionalTensor& reset, bool reverse) {
    const bool is_padded = input.dim() == 3;
    TORCH_CHECK_VALUE(is_padded ? !batch_sizes : input.dim() == 2 && !lengths,
                      "input must have 3 dimensions with lengths and 2 with batch_sizes, got ", input.dim());
    const auto leading = input.sizes().slice(0, input.dim() - 1);
    host_ = {is_padded ? leading[0] : 1, leading.back(), reverse, nullptr, nullptr, nullptr};
    positions_ = host_.count * host_.sequences;
    if (lengths) sort_by_length(on_host("lengths", *lengths, host_.sequences));
    if (batch_sizes) follow_batch_sizes(on_host("batch_sizes", *batch_sizes, -1));
    host_.starts = read_pointer<int64_t>(starts_), host_.order = read_pointer<int64_t>(order_);

    reset_ = checked_contiguous("reset", reset, at::kBool, leading, input);
    device_starts_ = beside(input, starts_), device_order_ = beside(input, order_);
  }

  // With pointers that the host may follow, or that kernels may.
  const Steps& host_steps() const { return host_; }
  Steps steps() const {
    return {host_.count,
            host_.sequences,
            host_.reverse,
            read_pointer<int64_t>(device_starts_),
            read_pointer<int64_t>(device_order_),
            read_pointer<bool>(reset_)};
  }

  int64_t rows() const { return host_.start(host_.count); }
  int64_t positions() const { return positions_; }
  bool has_padding() const { return order_.defined(); }

  // Of a tensor that is laid out as the input.
  static Strides strides(const Tensor& tensor) {
    return {tensor.dim() == 3 ? tensor.stride(0) : 0, tensor.stride(-2)};
  }

  // For a batch with padding, whose last dimension is contiguous.
  Tensor unpad(const Tensor& padded) const {
    const Tensor result = allocate({rows(), padded.size(2)}, padded.scalar_type(), padded);
    move(Move::unpad, padded, result);
    return result;
  }
  Tensor pad(const Tensor& matrix) const {
    const Tensor result =
        allocate({host_.count, host_.sequences, matrix.size(1)}, matrix.scalar_type(), matrix);
    move(Move::pad, result, matrix);
    return result;
  }
  void clear_padding(const Tensor& padded) const { move(Move::clear_padding, padded, {}); }

 private:
  static Tensor host_ids(int64_t count) { return Tensor(at::detail::empty_cpu({count}, at::kLong)); }

  static Tensor on_host(const char* name, const Tensor& counts, int64_t size) {
    check_tensor(name, counts, at::kLong, {size}, counts);
    return (counts.is_cpu() ? counts : counts.cpu()).contiguous();
  }

  static Tensor beside(const Tensor& tensor, const Tensor& ids) {
    if (!ids.defined() || tensor.is_cpu()) return ids;
    return ids.to(tensor.device(), at::kLong, /*non_blocking=*/true);
  }

  void move(Move move, const Tensor& padded, const Tensor& matrix) const {
    if (padded.numel() == 0) return;
    move_rows(move, float_dtype("input", padded), steps(), padded.size(2),
              const_cast<void*>(read_pointer(padded)), strides(padded), write_pointer(matrix));
  }

  void sort_by_length(const Tensor& tensor) {
    const int64_t count = host_.count, sequences = host_.sequences, *lengths = read_pointer<int64_t>(tensor);
    for (int64_t n = 0; n < sequences; ++n) {
      TORCH_CHECK_VALUE(lengths[n] >= 0 && lengths[n] <= count, "lengths must be in [0, ", count, "], got ",
                        lengths[n]);
    }
    if (std::count(lengths, lengths + sequences, count) == sequences) return;
    order_ = host_ids(sequences), starts_ = host_ids(count + 1);
    int64_t *order = write_pointer<int64_t>(order_), *starts = write_pointer<int64_t>(starts_);
    std::iota(order, order + sequences, 0);
    std::stable_sort(order, order + sequences, [&](int64_t a, int64_t b) { return lengths[a] > lengths[b]; });
    starts[0] = 0;
    for (int64_t t = 0, active = sequences; t < count; ++t) {
      while (active > 0 && lengths[order[active - 1]] <= t) --active;
      starts[t + 1] = starts[t] + active;
    }
  }

  void follow_batch_sizes(const Tensor& tensor) {
    const int64_t count = tensor.numel(), *sizes = read_pointer<int64_t>(tensor);
    starts_ = host_ids(count + 1);
    int64_t* starts = write_pointer<int64_t>(starts_);
    starts[0] = 0;
    for (int64_t t = 0; t < count; ++t) {
      TORCH_CHECK_VALUE(sizes[t] >= 0 && sizes[t] <= std::min(positions_ - starts[t], sizes[t ? t - 1 : 0]),
                        "batch_sizes must not grow, and must add up to the input's ", positions_, " rows");
      starts[t + 1] = starts[t] + sizes[t];
    }
    TORCH_CHECK_VALUE(starts[count] == positions_, "batch_sizes must add up to the input's ", positions_,
                      " rows, got ", starts[count]);
    host_.count = count, host_.sequences = count ? sizes[0] : 0;
  }

  Steps host_;
  int64_t positions_;  // rows of the input, padding included
  Tensor starts_, order_, reset_, device_starts_, device_order_;
};

}  // namespace torch_ops::gru
