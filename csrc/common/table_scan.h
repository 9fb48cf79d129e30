// The two steps of a loss over a whole table. See torch_ops/ops/table_scan.py, whose names these are.
//
// The losses are the functors here. X is A or a vector of A, as in common/math.h.
#pragma once

#include "common/logits.h"

namespace torch_ops {

struct Wanted {
  bool log_sum = false, entropy = false, logit_sum = false, softplus_sum = false;  // entropy implies log_sum
};

// One example's results, as TableSums has them.
template <class A>
struct TableSums {
  A log_sum, entropy, logit_sum, weight_sum, count, softplus_sum;
};
constexpr int64_t kSumCount = sizeof(TableSums<float>) / sizeof(float);

// Stands in for a logit's distance below the peak, so that -inf times a probability of 0 is 0.
template <class X>
HOST_DEVICE X finite_gap(X gap) {
  return math::constant<X>(-1e4) > gap ? math::constant<X>(-1e4) : gap;
}

// The sums over some of one example's classes. With gap = z - peak, `powers` is that of exp(gap), and
// `moment` that of gap exp(gap).
template <class X>
struct RunningSums {
  X powers{}, moment{}, logits{}, weights{}, count{}, softplus{};

  // `power` is exp(gap). It is needed only for the log-sum.
  HOST_DEVICE void add(X logit, X gap, X power, X class_weight, Wanted wanted) {
    if (wanted.log_sum) powers += power;
    if (wanted.entropy) moment += power * finite_gap(gap);
    if (wanted.logit_sum) {
      const auto is_outside = logit <= math::constant<X>(kInside);
      logits = is_outside ? logits : logits + class_weight * logit;
      weights = is_outside ? weights : weights + class_weight;
      count = is_outside ? count : count + 1;
    }
    if (wanted.softplus_sum) softplus += math::softplus(logit).value;
  }

  // Adds `other`'s wanted sums, each through total(), which may combine lanes.
  template <class Y, class Total>
  HOST_DEVICE void merge(const RunningSums<Y>& other, Wanted wanted, Total total) {
    if (wanted.log_sum) powers += total(other.powers);
    if (wanted.entropy) moment += total(other.moment);
    if (wanted.logit_sum) {
      logits += total(other.logits);
      weights += total(other.weights);
      count += total(other.count);
    }
    if (wanted.softplus_sum) softplus += total(other.softplus);
  }

  // Makes the sums those for a peak that is higher by `rise`. Returns the factor on the powers.
  HOST_DEVICE X raise_peak(X rise) {
    const X factor = math::exp(-rise);
    moment = factor * (moment + finite_gap(-rise) * powers);
    powers *= factor;
    return factor;
  }

  template <class A>
  HOST_DEVICE TableSums<A> results(A peak, Wanted wanted) const {
    TableSums<A> sums{0, 0, A(logits), A(weights), A(count), A(softplus)};
    if (wanted.log_sum) sums.log_sum = powers == 0 ? A(kOutside) : A(peak + std::log(powers));
    if (wanted.entropy && powers != 0) sums.entropy = A(std::log(powers) - moment / powers);
    return sums;
  }
};

// One example's row of `upstream_of`, which gives the loss's gradient in each of its logits.
template <class A>
struct UpstreamSums {
  A log_sum, on_probability, on_log_probability, on_class_weight, on_sigmoid;

  // gap = logit - log_sum, and probability = exp(gap).
  template <class X>
  HOST_DEVICE X grad_logit(X logit, X gap, X probability, X class_weight, Wanted wanted) const {
    X grad{};
    if (wanted.log_sum) grad = probability * on_probability;
    if (wanted.entropy) grad += probability * finite_gap(gap) * on_log_probability;
    if (wanted.logit_sum) grad = logit <= A(kInside) ? grad : grad + class_weight * on_class_weight;
    if (wanted.softplus_sum) grad += math::sigmoid(logit) * on_sigmoid;
    return grad;
  }
};
constexpr int64_t kUpstreamCount = sizeof(UpstreamSums<float>) / sizeof(float);

// What both devices are asked for. Reals have the accumulator's type.
struct SumRequest {
  Wanted wanted;
  const int64_t* ids;  // (examples, width). For the CPU, each row is sorted.
  int64_t width;
  const void* class_weights;  // (classes,), or null for ones
  const void* upstream;       // (examples,) of UpstreamSums, or null. With it, the sums are zeros.
  void* picked;               // (examples, width)
  void* sums;                 // (examples,) of TableSums
};

// On the CPU. Each pointer may be null.
struct ScanWeights {
  void* weighted_rows;  // (examples, features)
  void* kept;           // examples x classes values of the input's type
  void* factors;        // (examples, tile_count), with `kept`
};
int64_t tile_count(const Logits& logits);
void scan_table(const Logits& logits, const SumRequest& request, ScanWeights weights);

struct BlockGradients {
  const void *kept, *factors;  // from scan_table. Null if the table is frozen.
  const void* grad_log_sum;    // (examples,), a factor on all of an example's weights; null for 1
  const int64_t* ids;          // (examples, width)
  int64_t width;
  const void* grad_picked;  // (examples, width), in the logits before the cap
  bool add;                 // whether to add to the table's gradients, or to overwrite them
  void *weighted_rows, *grad_weight, *grad_bias;  // Each may be null.
};
void add_gradients(const Logits& logits, const BlockGradients& block);

// On CUDA, where ATen makes the products for `count` classes from `first`.
struct Chunk {
  void* products;  // (examples, count), contiguous. They are spoiled.
  int64_t first, count;
  void* peaks;  // (examples,)
  double gain;
  Dtype weights_dtype;
  void* weights;  // (examples, count), or null
  int64_t weights_stride;
};
void chunk_sums(const Logits& logits, const SumRequest& request, Chunk chunk);

}  // namespace torch_ops
