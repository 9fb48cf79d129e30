#include "common/sampled_loss.h"
#include "cuda/rows.cuh"

namespace torch_ops {
namespace {

// A warp per negative.
template <class T>
__global__ void gather_negatives_kernel(Table table, SampledBatch batch, SharedNegatives shared) {
  using A = Acc<T>;
  const int64_t k = global_warp();
  if (k >= batch.negatives) return;
  bool is_used = false;
  for (int64_t first = 0; first < batch.examples && !is_used; first += kWarp) {
    const int64_t n = first + lane();
    is_used = __ballot_sync(kAllLanes, n < batch.examples && !batch.is_ignored(n) && batch.keeps(n, k));
  }
  const int64_t id = is_used ? batch.negative_ids[k] : -1;
  if (is_used) check_id("negatives", id, table.rows);
  for (int64_t d = lane(); d < table.features; d += kWarp) {
    static_cast<A*>(shared.rows)[k * table.features + d] =
        is_used ? A(table.row<T>(id)[d * table.column_stride]) : A(0);
  }
  if (lane() > 0) return;
  shared.ids[k] = id;
  static_cast<A*>(shared.shifts)[k] =
      is_used ? table.bias_of<T>(id) - batch.correction<A>(batch.negative_log_count, k) : A(0);
}

// One example's corrected logits, in the buffers where their slopes will stand. A lane reads back only what
// it wrote itself, so no barrier is needed. A dropped shared negative is -inf, which adds nothing to a loss.
template <class A>
struct ExampleLogits {
  const int64_t* rows;
  A *own, *shared;
  int64_t targets, own_count, shared_count;

  // Calls body(logit, is_target) on this lane's share.
  template <class Body>
  __device__ void for_each(Body body) const {
    for (int64_t j = lane(); j < own_count; j += kWarp) {
      if (rows[j] >= 0) body(own[j], j < targets);
    }
    for (int64_t k = lane(); k < shared_count; k += kWarp) body(shared[k], false);
  }

  // These two turn the logits into slopes, and return the loss.
  __device__ A logistic() const {
    A loss = 0;
    for_each([&](A& logit, bool is_target) {
      const auto term = logistic_loss(logit, A(is_target ? -1 : 1));
      loss += term.value, logit = term.slope;
    });
    return warp_sum(loss);
  }

  __device__ A softmax() const {
    A peak = -INFINITY, below = 0, at_peak = 0, gap = 0, count = 0;
    for_each([&](A logit, bool) { peak = logit > peak ? logit : peak; });
    peak = warp_max(peak);
    for_each([&](A& logit, bool is_target) {
      const A power = math::exp(logit - peak);
      (logit == peak ? at_peak : below) += power;
      if (is_target) gap += peak - logit, count += 1;
      logit = power;
    });
    const SoftmaxSums<A> sums{warp_sum(below) + (warp_sum(at_peak) - 1), warp_sum(count)};
    for_each([&](A& power, bool is_target) {
      power = is_target ? sums.target_slope(power) : power * sums.negative_factor();
    });
    return sums.loss(warp_sum(gap));
  }
};

// A warp per example.
template <class T>
__global__ void sampled_loss_kernel(Table table, SampledBatch batch, const Acc<T>* input,
                                    SharedNegatives shared, LossOutputs out) {
  using A = Acc<T>;
  const int64_t n = global_warp(), shared_count = batch.is_shared ? batch.negatives : 0;
  if (n >= batch.examples) return;
  const bool is_ignored = batch.is_ignored(n);
  int64_t* const rows = out.rows + n * out.width;
  const ExampleLogits<A> logits{rows,
                                static_cast<A*>(out.slopes) + n * out.width,
                                static_cast<A*>(shared.logits) + n * shared_count,
                                batch.targets,
                                out.width,
                                shared_count};
  for (int64_t first = 0; first < out.width; first += kWarp) {
    const int64_t j = first + lane(),
                  id = j < out.width && !is_ignored ? batch.own_row(n, j, table.rows) : -1;
    const A logit = lane_logit<T>(table, id, input + n * table.features);
    if (j < out.width) rows[j] = id, logits.own[j] = id < 0 ? A(0) : logit - batch.own_correction<A>(n, j);
  }
  for (int64_t k = lane(); k < shared_count; k += kWarp) {
    const A corrected = logits.shared[k] + static_cast<const A*>(shared.shifts)[k];
    logits.shared[k] = is_ignored ? A(0) : batch.keeps(n, k) ? corrected : A(-INFINITY);
  }

  const A loss = is_ignored ? A(0) : batch.is_softmax ? logits.softmax() : logits.logistic();
  if (lane() == 0) static_cast<A*>(out.losses)[n] = loss, static_cast<A*>(out.shares)[n] = !is_ignored;
  for (int64_t first = 0; out.direction && (first == 0 || first < out.width); first += kWarp) {
    const int64_t j = first + lane();
    add_lane_rows<T>(table, j < out.width ? rows[j] : -1, j < out.width ? logits.own[j] : A(0), first == 0,
                     static_cast<A*>(out.direction) + n * table.features);
  }
}

}  // namespace

void gather_negatives(Table table, SampledBatch batch, SharedNegatives shared) {
  dispatch(table.dtype, [&]<class T>() {
    launch(gather_negatives_kernel<T>, warp_each(batch.negatives), table, batch, shared);
  });
}

void sampled_loss(Table table, SampledBatch batch, const void* input, SharedNegatives shared,
                  LossOutputs out) {
  dispatch(table.dtype, [&]<class T>() {
    launch(sampled_loss_kernel<T>, row_grid(batch.examples), table, batch, static_cast<const Acc<T>*>(input),
           shared, out);
  });
}

}  // namespace torch_ops
