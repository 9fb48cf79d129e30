#include "cpu/loss_block.h"

#include <limits>

#include "cpu/sampled_loss.h"

namespace torch_ops {
namespace {

// Logits of one example, as objectives.h describes them.
template <class A>
struct Logits {
  using Real = A;
  using V = simd::Vec<A>;

  A* values;
  const A* coefficients;
  int64_t count;

  int64_t size() const { return count; }

  template <class Body>
  SIMD_INLINE A sum(const Body& body) const {
    return simd::sum(reduce(0, body, [](V total, V more) SIMD_LAMBDA { return total + more; }));
  }
  template <class Body>
  SIMD_INLINE A max(const Body& body) const {
    const auto larger = [](V peak, V other) SIMD_LAMBDA { return other > peak ? other : peak; };
    return simd::max(reduce(std::numeric_limits<A>::lowest(), body, larger));
  }

  template <class Body, class Combine>
  SIMD_INLINE V reduce(A neutral, const Body& body, const Combine& combine) const {
    V result = simd::broadcast(neutral);
    A* const place = values;  // Locals, since the stores could otherwise change the members.
    const A* const given = coefficients;
    simd::for_each_vector<A>(count, [&](int64_t j, int lanes) SIMD_LAMBDA {
      V logits = simd::load(place + j, lanes);
      const V term = body(logits, logits == A(-INFINITY) ? V{} : simd::load(given + j, lanes));
      result = combine(result, simd::keep_first(term, lanes, neutral));
      simd::store(place + j, logits, lanes);
    });
    return result;
  }
};

// `log_counts` may be null, or `coefficients` itself.
template <class A>
__attribute__((flatten, noinline)) void find_coefficients(Objective objective, const A* log_counts,
                                                          int64_t count, A* coefficients) {
  objective.visit([&](const auto& loss) {
    simd::for_each_vector<A>(count, [&](int64_t j, int lanes) SIMD_LAMBDA {
      const auto given = log_counts ? simd::load(log_counts + j, lanes) : simd::Vec<A>{};
      simd::store(coefficients + j, coefficient_of(loss, given), lanes);
    });
  });
}

// The loss of one example, less any terms that its block has summed.
template <class A>
__attribute__((flatten, noinline)) A example_loss(Objective objective, Logits<A> targets,
                                                  Logits<A> negatives) {
  return objective.visit([&]<class Loss>(const Loss& loss) {
    if constexpr (SumOfTerms<Loss>) {
      return sum_of_terms(loss, negatives, /*sign=*/1);
    } else {
      return loss(targets, negatives);
    }
  });
}

// Turns all the block's logits into gradients, if the loss is a sum of terms. Returns whether it is.
template <class T>
__attribute__((flatten, noinline)) bool apply_terms(Objective objective, LossBlock<T>& block,
                                                    const Acc<T>* coefficients) {
  return objective.visit([&]<class Loss>(const Loss& loss) {
    if constexpr (SumOfTerms<Loss>) {
      block.apply([&](auto logits, auto signs, int64_t j, int lanes)
                      SIMD_LAMBDA { return loss.term(logits, signs, simd::load(coefficients + j, lanes)); });
    }
    return SumOfTerms<Loss>;
  });
}

// Adds the biases, and sets the logits that `mask` (may be null) drops to -inf.
template <class A>
void shift_and_mask(A* logits, const A* biases, const uint8_t* mask, int64_t count) {
  if (!mask) return add_to(logits, biases, count);
  constexpr int kLanes = simd::kLanes<A>;
  simd::for_each_vector<A>(count, [&](int64_t k, int lanes) SIMD_LAMBDA {
    simd::Vec<uint8_t, kLanes> bytes{};
    std::memcpy(&bytes, mask + k, lanes);
    // Widened in steps, since GCC would do it in one step lane by lane.
    const auto words = __builtin_convertvector(bytes, simd::Vec<uint16_t, kLanes>);
    const auto is_kept = __builtin_convertvector(__builtin_convertvector(words, simd::Vec<int32_t, kLanes>),
                                                 simd::Vec<simd::Bits<A>>);
    const auto shifted = simd::load(logits + k, lanes) + simd::load(biases + k, lanes);
    simd::store(logits + k, is_kept != 0 ? shifted : simd::broadcast<A>(-INFINITY), lanes);
  });
}

// One thread's view of the shared negatives' logits. It finds the coefficients once for each row of counts.
template <class A>
class SharedLogits {
 public:
  SharedLogits(const SampledBatch& batch, Objective objective, SharedLogitRows shared)
      : batch_(batch), objective_(objective), shared_(shared) {}

  // Replaces the targets' and example n's logits by their gradients, as example_loss does.
  A loss(int64_t n, Logits<A> targets, bool is_counted) {
    const int64_t count = batch_.negatives;
    A* const logits = static_cast<A*>(shared_.logits) + (n - shared_.first) * shared_.stride;
    A result = 0;
    if (is_counted) {
      const A* biases = static_cast<const A*>(shared_.biases) + n / batch_.group_size() * shared_.bias_stride;
      shift_and_mask(logits, biases, batch_.mask.row<uint8_t>(n), count);
      result = example_loss(objective_, targets, {logits, coefficients(n), count});
    } else {
      std::fill_n(logits, count, A(0));
    }
    gemm::dispatch_operands(shared_.operand_dtype, [&]<class P>() {
      if constexpr (simd::kIsHalf<P>) {
        gemm::convert(gemm::kDtype<A>, logits, 1, count, gemm::kDtype<P>, reinterpret_cast<P*>(logits));
      }
    });
    return result;
  }

 private:
  const A* coefficients(int64_t n) {
    if (coefficients_.empty() || batch_.negative_log_count.row<A>(n) != log_counts_) {
      log_counts_ = batch_.negative_log_count.row<A>(n);
      coefficients_.resize(batch_.negatives);
      find_coefficients(objective_, log_counts_, batch_.negatives, coefficients_.data());
    }
    return coefficients_.data();
  }

  const SampledBatch& batch_;
  const Objective objective_;
  const SharedLogitRows shared_;
  const A* log_counts_ = nullptr;
  std::vector<A> coefficients_;
};

template <class T>
SIMD_INLINE void prefetch_own_rows(const RowList<T>& list, const SampledBatch& batch, int64_t n) {
  for (int64_t t = 0; t < batch.targets; ++t) list.prefetch(batch.target_ids[n * batch.targets + t]);
  if (batch.groups) return;
  const int64_t* ids = batch.negative_ids.row<int64_t>(n);
  for (int64_t k = 0; k < batch.negatives; ++k) list.prefetch(ids[k]);
}

// Each example of a group starts to fetch a few of the next group's negatives.
SIMD_INLINE void prefetch_next_negatives(const Table& table, const SampledBatch& batch, int64_t n) {
  const int64_t size = batch.group_size(), share = std::min<int64_t>(ceil_div(batch.negatives, size), 8);
  if (n + size >= batch.examples) return;
  const int64_t* ids = batch.negative_ids.row<int64_t>(n + size);
  for (int64_t k = n % size * share, end = std::min(k + share, batch.negatives); k < end; ++k) {
    if (uint64_t(ids[k]) < uint64_t(table.rows)) prefetch_row(table, ids[k]);
  }
}

// Adds example n's own rows to the block, and their log counts to that list. Returns how many are targets.
template <class T, class A = Acc<T>>
int64_t push_own_rows(LossBlock<T>& block, A* log_counts, const Table& table, const SampledBatch& batch,
                      int64_t n) {
  const auto push = [&](int64_t id, A sign, const A* given, int64_t at) SIMD_LAMBDA {
    log_counts[block.list.size()] = given ? given[at] : A(0);
    block.push(id, sign);
  };
  const int64_t start = block.list.size();
  for (int64_t t = 0; t < batch.targets; ++t) {
    const int64_t id = batch.target_row(n, t, table.rows);
    if (id >= 0) push(id, -1, batch.target_log_counts<A>(n), t);
  }
  const int64_t targets = block.list.size() - start;
  if (!batch.groups && (targets || batch.counts_unlabelled)) {
    const int64_t* ids = batch.negative_ids.row<int64_t>(n);
    const A* given = batch.negative_log_count.row<A>(n);
    const uint8_t* mask = batch.mask.row<uint8_t>(n);
    for (int64_t k = 0; k < batch.negatives; ++k) {
      if (mask && !mask[k]) continue;
      check_id("negatives", ids[k], table.rows);
      push(ids[k], 1, given, k);
    }
  }
  block.end_example();
  return targets;
}

template <class T, class A = Acc<T>>
void sampled_examples(Table table, SampledBatch batch, Objective objective, const A* input,
                      SharedLogits<A> shared, LossOutputs out, int64_t begin, int64_t end) {
  LossBlock<T> block(table, input, out);
  const int block_size = block.examples_for(table, out.width);
  std::vector<A> coefficients(block_size * out.width);
  for (int64_t first = begin; first < end; first += block_size) {
    check_interrupt();
    const int count = std::min<int64_t>(block_size, end - first);
    for (int64_t n = first + count; n < std::min(first + count + block_size, end); ++n) {
      prefetch_own_rows(block.list, batch, n);
    }
    int64_t targets[block.kMostExamples];
    block.start(first, count * out.width);
    for (int i = 0; i < count; ++i)
      targets[i] = push_own_rows(block, coefficients.data(), table, batch, first + i);
    block.score();
    find_coefficients(objective, coefficients.data(), block.list.size(), coefficients.data());
    const bool has_terms = apply_terms(objective, block, coefficients.data());

    const auto is_counted = [&](int i) { return targets[i] > 0 || batch.counts_unlabelled; };
    const auto own_logits = [&](int64_t from, int64_t to) {
      return Logits<A>{block.list.values() + from, coefficients.data() + from, to - from};
    };
    A losses[block.kMostExamples];
    for (int i = 0; i < count; ++i) {
      const int64_t middle = block.start_of(i) + targets[i];
      const Logits<A> target_logits = own_logits(block.start_of(i), middle);
      losses[i] = has_terms ? block.sum_of_terms(i) : A(0);
      if (batch.groups) {
        prefetch_next_negatives(table, batch, first + i);
        losses[i] += shared.loss(first + i, target_logits, is_counted(i));
      } else if (!has_terms && is_counted(i)) {
        losses[i] = example_loss(objective, target_logits, own_logits(middle, block.start_of(i + 1)));
      }
    }
    for (int i = 0; i < count; ++i) block.record(i, losses[i], is_counted(i));
  }
}

}  // namespace

void sampled_loss_of_range(const Table& table, const SampledBatch& batch, Objective objective,
                           const void* input, SharedLogitRows shared, LossOutputs out, int64_t begin,
                           int64_t end) {
  dispatch(table.dtype, [&]<class T>() {
    using A = Acc<T>;
    sampled_examples<T>(table, batch, objective, static_cast<const A*>(input),
                        SharedLogits<A>(batch, objective, shared), out, begin, end);
  });
}

void sampled_loss(Table table, SampledBatch batch, Objective objective, const void* input,
                  SharedNegatives shared, LossOutputs out) {
  const SharedLogitRows rows{.operand_dtype = shared.operand_dtype,
                             .logits = shared.logits,
                             .first = 0,
                             .stride = batch.negatives,
                             .biases = shared.biases,
                             .bias_stride = batch.negatives};
  const int64_t cost = (table.features + 32) * out.width + (batch.groups ? batch.negatives + 512 : 0);
  parallel_for(batch.examples, grain_for(cost), [&](int64_t begin, int64_t end) {
    sampled_loss_of_range(table, batch, objective, input, rows, out, begin, end);
  });
}

}  // namespace torch_ops
