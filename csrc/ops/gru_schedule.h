// Turns a GRU's batch, whether full, padded or packed, into the rows that common/gru.h works on.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/gru.h"
#include "ops/binding.h"

namespace torch_ops::gru {

class Schedule {
 public:
  // `input` is (T, N, *); or (R, *) with `batch_sizes`; or (N, *), one step.
  Schedule(const Tensor& input, const OptionalTensor& lengths, const OptionalTensor& batch_sizes,
           const OptionalTensor& reset, bool reverse) {
    const bool is_padded = input.dim() == 3;
    TORCH_CHECK_VALUE(is_padded ? !batch_sizes : input.dim() == 2 && !lengths && !reset,
                      "input must have 3 dimensions with lengths or reset, and 2 with batch_sizes, got ",
                      input.dim());
    const auto leading = input.sizes().slice(0, input.dim() - 1);
    host_ = {.count = is_padded ? leading[0] : 1, .sequences = leading.back(), .reverse = reverse};
    positions_ = host_.count * host_.sequences;
    if (lengths) sort_by_length(on_host("lengths", *lengths, host_.sequences));
    if (batch_sizes) follow_batch_sizes(on_host("batch_sizes", *batch_sizes, -1));
    reset_ = checked_contiguous("reset", reset, at::kBool, leading, input);
    host_.reset = read_pointer<bool>(reset_);
    if (ids_.empty()) return;
    device_ids_ = allocate({std::ssize(ids_)}, at::kLong, input);
    copy_from_host(ids_.data(), ids_.size(), write_pointer<int64_t>(device_ids_));
  }
  Schedule(Schedule&&) = default;  // A copy would point into this one's ids.

  // With `starts` and `order` where the host may read them, or where kernels may.
  const Steps& host_steps() const { return host_; }
  Steps steps() const {
    Steps steps = host_;
    steps.starts = read_pointer<int64_t>(device_ids_);
    if (has_padding()) steps.order = steps.starts + steps.count + 1;
    return steps;
  }

  int64_t rows() const { return host_.start(host_.count); }
  int64_t positions() const { return positions_; }
  bool has_padding() const { return host_.order != nullptr; }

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
  static Tensor on_host(const char* name, const Tensor& counts, int64_t size) {
    check_tensor(name, counts, at::kLong, {size}, counts);
    return counts.cpu().contiguous();
  }

  void move(Move move, const Tensor& padded, const Tensor& matrix) const {
    if (padded.numel() == 0) return;
    move_rows(move, float_dtype("input", padded), steps(), padded.size(2),
              const_cast<void*>(read_pointer(padded)), strides(padded), write_pointer(matrix));
  }

  void sort_by_length(const Tensor& tensor) {
    const int64_t count = host_.count, sequences = host_.sequences;
    const int64_t* lengths = read_pointer<int64_t>(tensor);
    for (int64_t n = 0; n < sequences; ++n) {
      TORCH_CHECK_VALUE(lengths[n] >= 0 && lengths[n] <= count, "lengths must be in [0, ", count, "], got ",
                        lengths[n]);
    }
    if (std::count(lengths, lengths + sequences, count) == sequences) return;
    ids_.resize(count + 1 + sequences);
    int64_t* starts = ids_.data();
    int64_t* order = starts + count + 1;
    host_.starts = starts;
    host_.order = order;
    std::iota(order, order + sequences, 0);
    std::stable_sort(order, order + sequences, [&](int64_t a, int64_t b) { return lengths[a] > lengths[b]; });
    for (int64_t t = 0, active = sequences; t < count; ++t) {
      while (active > 0 && lengths[order[active - 1]] <= t) --active;
      starts[t + 1] = starts[t] + active;
    }
  }

  void follow_batch_sizes(const Tensor& tensor) {
    const int64_t count = tensor.numel();
    const int64_t* sizes = read_pointer<int64_t>(tensor);
    ids_.resize(count + 1);
    int64_t* starts = ids_.data();
    for (int64_t t = 0; t < count; ++t) {
      TORCH_CHECK_VALUE(sizes[t] >= 0 && sizes[t] <= std::min(positions_ - starts[t], sizes[t ? t - 1 : 0]),
                        "batch_sizes must not grow, and must add up to the input's ", positions_, " rows");
      starts[t + 1] = starts[t] + sizes[t];
    }
    TORCH_CHECK_VALUE(starts[count] == positions_, "batch_sizes must add up to the input's ", positions_,
                      " rows, got ", starts[count]);
    host_.count = count;
    host_.sequences = count ? sizes[0] : 0;
    host_.starts = starts;
  }

  Steps host_;
  int64_t positions_;         // rows of the input, padding included
  std::vector<int64_t> ids_;  // any `starts`, and then any `order`
  Tensor device_ids_, reset_;
};

}  // namespace torch_ops::gru
