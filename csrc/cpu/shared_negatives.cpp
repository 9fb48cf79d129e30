// Negatives that a group of examples shares: their rows, their biases' gradients, and the fused loss.
#include "cpu/rows.h"

#include <numeric>

#include "cpu/sampled_loss.h"

namespace torch_ops {
namespace {

// ids[k] for k in [begin, end): the group's negatives, and -1 for those that none of its examples keeps.
void find_used_ids(const SampledBatch& batch, int64_t group, int64_t begin, int64_t end, int64_t table_rows,
                   int64_t* ids) {
  std::vector<int64_t> unused(end - begin);
  std::iota(unused.begin(), unused.end(), begin);
  std::fill(ids + begin, ids + end, -1);
  const int64_t first = group * batch.group_size();
  const uint8_t* last_mask = nullptr;
  for (int64_t n = first; n < first + batch.group_size() && !unused.empty(); ++n) {
    const uint8_t* mask = batch.mask.row<uint8_t>(n);
    if (!batch.is_counted(n) || (mask && mask == last_mask)) continue;
    last_mask = mask;
    const int64_t* negatives = batch.negative_ids.row<int64_t>(first);
    std::erase_if(unused, [&](int64_t k) {
      if (mask && !mask[k]) return false;
      check_id("negatives", negatives[k], table_rows);
      ids[k] = negatives[k];
      return true;
    });
  }
}

// Calls body(group, begin, end) for the columns [begin, end) of each group that the flat range covers.
template <class Body>
void for_each_group(int64_t columns, int64_t flat_begin, int64_t flat_end, const Body& body) {
  for (int64_t group = flat_begin / columns; group * columns < flat_end; ++group) {
    const int64_t offset = group * columns;
    body(group, std::max<int64_t>(flat_begin - offset, 0), std::min(flat_end - offset, columns));
  }
}

// The rows and biases of `ids`, and zeros for -1.
template <class P>
void gather_rows(const Table& table, const int64_t* ids, int64_t count, P* rows, Acc<P>* biases) {
  constexpr int64_t kAhead = 8;
  const int64_t features = table.features;
  for (int64_t k = 0; k < count; ++k) {
    if (k + kAhead < count && ids[k + kAhead] >= 0) prefetch_row(table, ids[k + kAhead]);
    biases[k] = 0;
    if (ids[k] < 0) {
      std::fill_n(rows + k * features, features, P(0));
      continue;
    }
    gemm::convert(table.dtype, row_bytes(table, ids[k]), table.column_stride, features, gemm::kDtype<P>,
                  rows + k * features);
    if (table.bias) dispatch(table.dtype, [&]<class T>() { biases[k] = table.bias_of<T>(ids[k]); });
  }
}

// sums[k] += the sum over the `rows` of scales[n] * matrix[n, k].
template <class P>
void add_column_sums(gemm::Matrix<P> matrix, int64_t rows, int64_t columns, const Acc<P>* scales,
                     Acc<P>* sums) {
  constexpr int64_t kRows = 16;  // few enough for the hardware to prefetch each
  std::vector<Acc<P>> part(columns);
  for (int64_t n = 0; n < rows; n += kRows) {
    const P* starts[kRows];
    const int64_t count = std::min(kRows, rows - n);
    for (int i = 0; i < count; ++i) starts[i] = matrix.from(n + i, 0).data;
    combine_rows(starts, scales + n, count, columns, part.data());
    add_to(sums, part.data(), columns);
  }
}

// One thread's part of the fused loss.
template <class P>
class FusedLoss {
  using A = Acc<P>;
  static constexpr int64_t kBlockExamples = 16 * gemm::kTileRows;

 public:
  FusedLoss(const Table& table, const SampledBatch& batch, Objective objective, const A* input,
            FusedCall call, LossOutputs out, A mean_factor)
      : table_(table),
        batch_(batch),
        objective_(objective),
        input_(input),
        call_(call),
        out_(out),
        mean_factor_(mean_factor),
        negatives_(batch.negatives),
        features_(table.features),
        stride_((ceil_div(negatives_, 16) | 1) * 16),
        ids_(negatives_),
        biases_(negatives_) {}

  // Examples [begin, end) of one group. `sums` (K, D) and (K,) get their part of its gradients.
  void run(int64_t begin, int64_t end, SharedGradients sums) {
    const int64_t group = begin / batch_.group_size();
    find_used_ids(batch_, group, 0, negatives_, table_.rows, ids_.data());
    if (begin == group * batch_.group_size())
      std::copy(ids_.begin(), ids_.end(), call_.shared_ids + group * negatives_);
    const gemm::Matrix<P> rows{rows_.reserve(negatives_ * features_), features_};
    gather_rows(table_, ids_.data(), negatives_, rows_.data(), biases_.data());
    to_logits_.set(rows.transposed(), features_, negatives_);
    if (out_.grad_input) to_grad_input_.set(rows, negatives_, features_);
    if (sums.biases) std::fill_n(static_cast<A*>(sums.biases), negatives_, A(0));

    for (int64_t first = begin; first < end; first += kBlockExamples) {
      run_block(first, std::min(kBlockExamples, end - first), sums, /*adds=*/first > begin);
    }
  }

 private:
  void run_block(int64_t first, int64_t count, SharedGradients sums, bool adds) {
    A* const logits = logits_.reserve(count * stride_);
    const gemm::Matrix<P> inputs{inputs_.reserve(count * features_), features_};
    const gemm::Matrix<P> grad_logits{reinterpret_cast<P*>(logits), int64_t(stride_ * sizeof(A) / sizeof(P))};
    scales_.resize(count);
    for (int64_t i = 0; i < count; ++i) scales_[i] = batch_.is_counted(first + i);
    if constexpr (std::is_same_v<P, A>) {
      to_logits_.multiply(count, {input_ + first * features_, features_}, logits, stride_);
    } else {
      scale_inputs(first, count);
      to_logits_.multiply(count, inputs, logits, stride_);
    }
    const SharedLogitRows shared{.operand_dtype = call_.operand_dtype,
                                 .logits = logits,
                                 .first = first,
                                 .stride = stride_,
                                 .biases = biases_.data(),
                                 .bias_stride = 0};
    sampled_loss_of_range(table_, batch_, objective_, input_, shared, out_, first, first + count);
    if (out_.grad_input) {
      A* const grad_input = static_cast<A*>(out_.grad_input) + first * features_;
      to_grad_input_.multiply(count, grad_logits, grad_input, features_, /*add=*/true);
    }
    if (!sums.biases) return;

    const A* weights = static_cast<const A*>(call_.sample_weight);
    for (int64_t i = 0; i < count; ++i) {
      if (scales_[i] != 0) scales_[i] = weights ? mean_factor_ * weights[first + i] : mean_factor_;
    }
    add_column_sums(grad_logits, count, negatives_, scales_.data(), static_cast<A*>(sums.biases));
    if (!sums.rows) return;
    scale_inputs(first, count);
    to_grad_rows_.set(inputs, count, features_);
    to_grad_rows_.multiply(negatives_, grad_logits.transposed(), static_cast<A*>(sums.rows), features_, adds);
  }

  // The block's inputs times their scales, as operands. A scale of 0 gives 0, even for NaN.
  void scale_inputs(int64_t first, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const A scale = scales_[i];
      const A* x = input_ + (first + i) * features_;
      P* const place = inputs_.data() + i * features_;
      simd::for_each_vector<A>(features_, [&](int64_t d, int lanes) SIMD_LAMBDA {
        gemm::store_operand(place + d, scale == 0 ? simd::Vec<A>{} : scale * simd::load(x + d, lanes), lanes);
      });
    }
  }

  const Table& table_;
  const SampledBatch& batch_;
  const Objective objective_;
  const A* const input_;
  const FusedCall call_;
  const LossOutputs out_;
  const A mean_factor_;
  const int64_t negatives_, features_;
  const int64_t
      stride_;  // of the logits: an odd number of cache lines, so that a column spreads over the sets
  std::vector<int64_t> ids_;
  std::vector<A> biases_, scales_;
  gemm::Buffer<P> rows_, inputs_;
  gemm::Buffer<A> logits_;
  gemm::Factor<P> to_logits_, to_grad_input_, to_grad_rows_;
};

template <class A>
SharedGradients of_group(SharedGradients all, int64_t group, int64_t negatives, int64_t features) {
  return {.rows = all.rows ? static_cast<A*>(all.rows) + group * negatives * features : nullptr,
          .biases = all.biases ? static_cast<A*>(all.biases) + group * negatives : nullptr};
}

// Threads take whole groups, or else parts of the only one, whose gradients are then added in order.
template <class P, class A = Acc<P>>
void fused_loss(const Table& table, const SampledBatch& batch, Objective objective, const A* input,
                FusedCall call, LossOutputs out) {
  const int64_t negatives = batch.negatives, features = table.features;
  int64_t counted = 0;
  for (int64_t n = 0; n < batch.examples; ++n) counted += batch.is_counted(n);
  const A mean_factor = call.reduction == Reduction::mean ? 1.0 / std::max<int64_t>(counted, 1) : 1;

  const bool is_split = batch.groups == 1;
  const int64_t parts = is_split ? thread_count() : batch.groups;
  const int64_t row_values = call.gradients.rows ? negatives * features : 0;
  std::vector<gemm::Buffer<A>> others(is_split && call.gradients.biases ? parts : 0);
  parallel_for(parts, 1, [&](int64_t begin, int64_t end) {
    FusedLoss<P> loss(table, batch, objective, input, call, out, mean_factor);
    for (int64_t part = begin; part < end; ++part) {
      SharedGradients sums = of_group<A>(call.gradients, is_split ? 0 : part, negatives, features);
      if (part > 0 && !others.empty()) {
        A* const own = others[part].reserve(row_values + negatives);
        sums = {.rows = row_values ? own : nullptr, .biases = own + row_values};
      }
      loss.run(batch.examples * part / parts, batch.examples * (part + 1) / parts, sums);
    }
  });
  if (others.size() < 2) return;
  parallel_for(negatives, grain_for(features * parts / 4), [&](int64_t begin, int64_t end) {
    for (int64_t part = 1; part < parts; ++part) {
      const A* other = others[part].data();
      add_to(static_cast<A*>(call.gradients.biases) + begin, other + row_values + begin, end - begin);
      if (!row_values) continue;
      add_to(static_cast<A*>(call.gradients.rows) + begin * features, other + begin * features,
             (end - begin) * features);
    }
  });
}

}  // namespace

void gather_negatives(Table table, SampledBatch batch, SharedNegatives shared) {
  parallel_for(batch.groups * batch.negatives, 2 * row_grain(table, 1), [&](int64_t begin, int64_t end) {
    for_each_group(batch.negatives, begin, end, [&](int64_t group, int64_t from, int64_t to) {
      find_used_ids(batch, group, from, to, table.rows, shared.ids + group * batch.negatives);
    });
    gemm::dispatch_operands(shared.operand_dtype, [&]<class P>() {
      gather_rows(table, shared.ids + begin, end - begin,
                  static_cast<P*>(shared.rows) + begin * table.features,
                  static_cast<Acc<P>*>(shared.biases) + begin);
    });
  });
}

void sum_bias_gradients(Dtype operand_dtype, int64_t groups, int64_t group_size, int64_t negatives,
                        const void* grad_logits, const void* scales, void* sums) {
  gemm::dispatch_operands(operand_dtype, [&]<class P>() {
    using A = Acc<P>;
    const gemm::Matrix<P> all{static_cast<const P*>(grad_logits), int64_t(negatives * sizeof(A) / sizeof(P))};
    const int64_t grain = std::max<int64_t>(grain_for(group_size / 4), 64);
    parallel_for(groups * negatives, grain, [&](int64_t begin, int64_t end) {
      std::fill(static_cast<A*>(sums) + begin, static_cast<A*>(sums) + end, A(0));
      for_each_group(negatives, begin, end, [&](int64_t group, int64_t from, int64_t to) {
        const int64_t first = group * group_size;
        add_column_sums(all.from(first, from), group_size, to - from, static_cast<const A*>(scales) + first,
                        static_cast<A*>(sums) + group * negatives + from);
      });
    });
  });
}

bool try_fused_sampled_loss(Table table, SampledBatch batch, Objective objective, const void* input,
                            FusedCall call, LossOutputs out) {
  // Each thread copies the negatives and has its own sums. With 2 D examples each, that takes about as much
  // memory as all the logits would.
  const bool pays = batch.groups == 1
                        ? batch.examples >= thread_count() * std::max<int64_t>(2 * table.features, 64)
                        : batch.groups >= 4 * thread_count() && batch.examples > 0;
  // Every block reads those copies and sums again, so they must stay in the last cache.
  if (!pays || batch.negatives * table.features > 1 << 21) return false;
  gemm::dispatch_operands(call.operand_dtype, [&]<class P>() {
    fused_loss<P>(table, batch, objective, static_cast<const Acc<P>*>(input), call, out);
  });
  return true;
}

}  // namespace torch_ops
