#include "cpu/rows.h"

#include <span>

#include "common/sampled_loss.h"

namespace torch_ops {
namespace {

// Each of these takes corrected logits, turns them into slopes in place, and returns the loss.
// A dropped negative comes as -inf, which adds nothing to either loss.

template <class A>
A logistic_losses(std::span<A> logits, A sign) {
  simd::Vec<A> loss{};
  simd::for_each_vector<A>(logits.size(), [&](int64_t j, int lanes) SIMD_LAMBDA {
    const auto term = logistic_loss(simd::load(&logits[j], lanes), simd::broadcast(sign));
    loss += simd::keep_first(term.value, lanes);
    simd::store(&logits[j], term.slope, lanes);
  });
  return simd::sum(loss);
}

template <class A>
A softmax_loss(std::span<A> targets, std::span<A> negatives) {
  using V = simd::Vec<A>;
  const auto for_all = [&](auto body) SIMD_LAMBDA {
    for (const std::span<A> logits : {targets, negatives}) {
      simd::for_each_vector<A>(logits.size(), [&](int64_t j, int lanes) SIMD_LAMBDA {
        body(simd::keep_first(simd::load(&logits[j], lanes), lanes, -INFINITY), &logits[j], lanes);
      });
    }
  };
  V peaks = simd::broadcast<A>(-INFINITY), below{}, at_peak{};
  for_all([&](V logits, A*, int) SIMD_LAMBDA { peaks = logits > peaks ? logits : peaks; });
  const A peak = simd::max(peaks);
  A gap = 0;
  for (const A logit : targets) gap += peak - logit;
  for_all([&](V logits, A* place, int lanes) SIMD_LAMBDA {
    const V power = math::exp(logits - peak);
    below += logits == peak ? V{} : power, at_peak += logits == peak ? power : V{};
    simd::store(place, power, lanes);
  });

  const SoftmaxSums<A> sums{simd::sum(below) + (simd::sum(at_peak) - 1), A(targets.size())};
  for (A& power : targets) power = sums.target_slope(power);
  const A factor = sums.negative_factor();
  simd::for_each_vector<A>(negatives.size(), [&](int64_t k, int lanes) SIMD_LAMBDA {
    simd::store(&negatives[k], simd::load(&negatives[k], lanes) * factor, lanes);
  });
  return sums.loss(gap);
}

template <class A>
void correct_shared_logits(const SampledBatch& batch, int64_t n, const A* shifts, std::span<A> logits) {
  simd::for_each_vector<A>(logits.size(), [&](int64_t k, int lanes) SIMD_LAMBDA {
    simd::store(&logits[k], simd::load(&logits[k], lanes) + simd::load(shifts + k, lanes), lanes);
  });
  if (!batch.mask && !batch.removes_hits) return;
  // Masks are nearly all true, so memchr finds the few drops faster than a test of each negative.
  const uint8_t* mask = batch.mask ? batch.mask + n * batch.negatives : nullptr;
  for (int64_t k = 0; k < batch.negatives; ++k) {
    if (!batch.removes_hits) {
      const void* drop = std::memchr(mask + k, 0, batch.negatives - k);
      if (!drop) return;
      k = static_cast<const uint8_t*>(drop) - mask;
    }
    if (!batch.keeps(n, k)) logits[k] = -INFINITY;
  }
}

template <class T>
void sampled_examples(Table table, SampledBatch batch, const Acc<T>* input, SharedNegatives shared,
                      LossOutputs out, int64_t begin, int64_t end) {
  using A = Acc<T>;
  RowList<T> list(table, out.width);
  std::vector<A> corrections(out.width);
  for (int64_t n = begin; n < end; ++n) {
    const bool is_ignored = batch.is_ignored(n);
    if (n + 1 < end && batch.targets) list.prefetch(batch.target_ids[(n + 1) * batch.targets]);
    for (int64_t k = 0; n + 1 < end && !batch.is_shared && k < batch.negatives; ++k) {
      list.prefetch(batch.negative_ids[(n + 1) * batch.negatives + k]);
    }
    int64_t* const rows = out.rows + n * out.width;
    int64_t targets = 0;
    list.clear();
    for (int64_t j = 0; j < out.width && !is_ignored; ++j) {
      const int64_t id = batch.own_row(n, j, table.rows);
      if (id < 0) continue;
      rows[list.size()] = id, corrections[list.size()] = batch.own_correction<A>(n, j);
      list.push(id), targets += j < batch.targets;
    }
    list.score(input + n * table.features);
    simd::for_each_vector<A>(list.size(), [&](int64_t j, int lanes) SIMD_LAMBDA {
      simd::store(list.values() + j, simd::load(list.values() + j) - simd::load(&corrections[j], lanes));
    });

    const std::span<A> positives(list.values(), targets);
    std::span<A> negatives(list.values() + targets, list.size() - targets);
    if (batch.is_shared) {
      negatives = {static_cast<A*>(shared.logits) + n * batch.negatives, size_t(batch.negatives)};
      correct_shared_logits(batch, n, static_cast<const A*>(shared.shifts), negatives);
    }
    A loss = 0;
    if (is_ignored) {
      std::fill(negatives.begin(), negatives.end(), A(0));
    } else {
      loss = batch.is_softmax ? softmax_loss(positives, negatives)
                              : logistic_losses(positives, A(-1)) + logistic_losses(negatives, A(1));
    }
    static_cast<A*>(out.losses)[n] = loss;
    static_cast<A*>(out.shares)[n] = !is_ignored;
    if (out.direction) list.combine(static_cast<A*>(out.direction) + n * table.features);

    A* const slopes = static_cast<A*>(out.slopes) + n * out.width;
    std::fill(std::copy_n(list.values(), list.size(), slopes), slopes + out.width, A(0));
    std::fill(rows + list.size(), rows + out.width, -1);
  }
}

}  // namespace

void gather_negatives(Table table, SampledBatch batch, SharedNegatives shared) {
  std::vector<int64_t> counted;
  for (int64_t n = 0; n < batch.examples; ++n) {
    if (!batch.is_ignored(n)) counted.push_back(n);
  }
  dispatch(table.dtype, [&]<class T> {
    using A = Acc<T>;
    parallel_for(batch.negatives, row_grain(table, 2), [&](int64_t begin, int64_t end) {
      RowList<T> list(table, 1);
      list.values()[0] = 1;
      for (int64_t k = begin; k < end; ++k) {
        if (k + 4 < end) list.prefetch(batch.negative_ids[k + 4]);
        const bool is_used =
            std::any_of(counted.begin(), counted.end(), [&](int64_t n) { return batch.keeps(n, k); });
        const int64_t id = shared.ids[k] = is_used ? batch.negative_ids[k] : -1;
        list.clear();
        if (is_used) check_id("negatives", id, table.rows), list.push(id);
        list.combine(static_cast<A*>(shared.rows) + k * table.features);
        static_cast<A*>(shared.shifts)[k] =
            is_used ? table.bias_of<T>(id) - batch.correction<A>(batch.negative_log_count, k) : A(0);
      }
    });
  });
}

void sampled_loss(Table table, SampledBatch batch, const void* input, SharedNegatives shared,
                  LossOutputs out) {
  const int64_t cost = (table.features + 32) * out.width + (batch.is_shared ? 8 * batch.negatives + 512 : 0);
  dispatch(table.dtype, [&]<class T> {
    parallel_for(batch.examples, grain_for(cost), [&](int64_t begin, int64_t end) {
      sampled_examples<T>(table, batch, static_cast<const Acc<T>*>(input), shared, out, begin, end);
    });
  });
}

}  // namespace torch_ops
