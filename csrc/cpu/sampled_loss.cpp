#include "cpu/loss_block.h"

#include "common/sampled_loss.h"

namespace torch_ops {
namespace {

// Each of these takes corrected logits, turns them into slopes in place, and returns the loss.
// A dropped negative comes as -inf, which adds nothing to either loss.

template <class A>
A negatives_loss(std::span<A> logits) {
  simd::Vec<A> loss{};
  simd::for_each_vector<A>(logits.size(), [&](int64_t j, int lanes) SIMD_LAMBDA {
    const auto term = logistic_loss(simd::load(&logits[j], lanes), simd::broadcast(A(1)));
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
  add_to(logits.data(), shifts, logits.size());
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
  LossBlock<T> block(table, input, out);
  const int block_size = block.examples_for(table, out.width);
  for (int64_t first = begin; first < end; first += block_size) {
    const int64_t last = std::min(first + block_size, end), ahead = std::min(last + block_size, end);
    for (int64_t at = last * batch.targets; at < ahead * batch.targets; ++at)
      block.list.prefetch(batch.target_ids[at]);
    for (int64_t at = last * batch.negatives; !batch.is_shared && at < ahead * batch.negatives; ++at) {
      block.list.prefetch(batch.negative_ids[at]);
    }

    int64_t targets[block.kMostExamples] = {};  // 0 for an ignored example
    block.start(first, (last - first) * out.width);
    for (int64_t n = first; n < last; ++n) {
      const auto push = [&](int64_t j, A sign) SIMD_LAMBDA {
        const int64_t id = batch.own_row(n, j, table.rows);
        if (id >= 0) block.push(id, sign, batch.own_correction<A>(n, j));
        return id >= 0;
      };
      for (int64_t j = 0; j < batch.targets; ++j) targets[n - first] += push(j, -1);
      for (int64_t j = batch.targets; j < out.width && targets[n - first]; ++j) push(j, 1);
      block.end_example();
    }
    block.score();
    if (!batch.is_softmax) block.apply_logistic();

    A losses[block.kMostExamples] = {};
    for (int i = 0; i < last - first; ++i) {
      std::span<A> negatives = block.values(i).subspan(targets[i]);
      if (batch.is_shared) {
        negatives = {static_cast<A*>(shared.logits) + (first + i) * batch.negatives, size_t(batch.negatives)};
        correct_shared_logits(batch, first + i, static_cast<const A*>(shared.shifts), negatives);
      }
      if (!targets[i]) {
        std::fill(negatives.begin(), negatives.end(), A(0));
      } else if (batch.is_softmax) {
        losses[i] = softmax_loss(block.values(i).first(targets[i]), negatives);
      } else {
        losses[i] = block.logistic_sum(i) + (batch.is_shared ? negatives_loss(negatives) : 0);
      }
    }
    for (int i = 0; i < last - first; ++i) block.record(i, losses[i], targets[i]);
  }
}

}  // namespace

void gather_negatives(Table table, SampledBatch batch, SharedNegatives shared) {
  std::vector<int64_t> counted;
  for (int64_t n = 0; n < batch.examples; ++n) {
    if (!batch.is_ignored(n)) counted.push_back(n);
  }
  dispatch(table.dtype, [&]<class T>() {
    using A = Acc<T>;
    parallel_for(batch.negatives, 2 * row_grain(table, 1), [&](int64_t begin, int64_t end) {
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
  const int64_t cost = (table.features + 32) * out.width + (batch.is_shared ? batch.negatives + 512 : 0);
  dispatch(table.dtype, [&]<class T>() {
    parallel_for(batch.examples, grain_for(cost), [&](int64_t begin, int64_t end) {
      sampled_examples<T>(table, batch, static_cast<const Acc<T>*>(input), shared, out, begin, end);
    });
  });
}

}  // namespace torch_ops
