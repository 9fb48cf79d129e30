// One example's sums over the tiles that a thread has seen so far.
#pragma once

#include "cpu/tile_logits.h"

#include "common/table_scan.h"

namespace torch_ops {

template <class A>
struct RunningTotal {
  A peak = A(kInside);
  RunningSums<double> sums;

  // Returns the factor on all that was summed under the old peak.
  double raise_peak(A value) {
    if (!(value > peak)) return 1;
    const double rise = double(value) - peak;
    peak = value;
    return sums.raise_peak(rise);
  }

  SIMD_INLINE void add(const RunningSums<simd::Vec<A>>& lanes, Wanted wanted) {
    sums.merge(lanes, wanted, [](simd::Vec<A> values) SIMD_LAMBDA { return simd::sum(values); });
  }

  // Adds a row to the log-sum alone.
  SIMD_INLINE void add_powers(const LogitRow<A>& row) {
    raise_peak(row.peak);
    using X = simd::Vec<A>;
    X powers{};
    row.for_each_power(peak, /*needs_powers=*/true,
                       [&](int64_t, X, X, X power) SIMD_LAMBDA { powers += power; });
    sums.powers += simd::sum(powers);
  }

  void merge(RunningTotal other, Wanted wanted) {
    raise_peak(other.peak);
    other.raise_peak(peak);
    sums.merge(other.sums, wanted, [](double value) { return value; });
  }

  A log_sum() const { return sums.results(peak, {.log_sum = true}).log_sum; }
};

}  // namespace torch_ops
