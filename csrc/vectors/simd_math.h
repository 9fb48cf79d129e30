// The vector overloads of common/math.h: branch-free, inlined, and within about two units in the last place.
#pragma once

#include <cmath>
#include <limits>

#include "vectors/simd.h"

namespace torch_ops::math {

template <class X>
concept Vector = std::is_same_v<X, simd::Vec<float>> || std::is_same_v<X, simd::Vec<double>>;

template <Vector X>
SIMD_INLINE X constant(double value) {
  return simd::broadcast(simd::Element<X>(value));
}

template <Vector X>
SIMD_INLINE X abs(X x) {
  using Bits = simd::Bits<simd::Element<X>>;
  return X(simd::Vec<Bits>(x) & std::numeric_limits<Bits>::max());
}

template <Vector X>
SIMD_INLINE X sqrt(X x) {
  [[maybe_unused]] constexpr bool kIsFloat = sizeof(x[0]) == 4;
#if defined(__AVX512F__)
  return kIsFloat ? X(_mm512_sqrt_ps(__m512(x))) : X(_mm512_sqrt_pd(__m512d(x)));
#elif defined(__AVX2__)
  return kIsFloat ? X(_mm256_sqrt_ps(__m256(x))) : X(_mm256_sqrt_pd(__m256d(x)));
#else
  for (int i = 0; i < simd::kLanes<simd::Element<X>>; ++i) x[i] = std::sqrt(x[i]);
  return x;
#endif
}

namespace detail {

constexpr double inverse_factorial(int k) { return k < 2 ? 1 : inverse_factorial(k - 1) / k; }

// The sum over k in [K, Last] of r^(k - K) / k!.
template <int K, int Last, class X>
SIMD_INLINE X exp_series(X r) {
  constexpr simd::Element<X> kCoefficient = inverse_factorial(K);
  if constexpr (K == Last) {
    return simd::broadcast(kCoefficient);
  } else {
    return exp_series<K + 1, Last>(r) * r + kCoefficient;
  }
}

// The sum over k in [K, Last] of s2^(k - K) / (2k + 1).
template <int K, int Last, class X>
SIMD_INLINE X atanh_series(X s2) {
  constexpr simd::Element<X> kCoefficient = 1.0 / (2 * K + 1);
  if constexpr (K == Last) {
    return simd::broadcast(kCoefficient);
  } else {
    return atanh_series<K + 1, Last>(s2) * s2 + kCoefficient;
  }
}

// exp(x) = 2^n (1 + fraction), with whole n.
template <class X>
struct SplitExp {
  using T = simd::Element<X>;
  static constexpr bool kIsFloat = sizeof(T) == 4;
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  // Adding this rounds to a whole number, which then stands in the low bits.
  static constexpr T kRounder = T(3) * T(int64_t(1) << (kMantissa - 1));
  // log 2 in two parts, of which the first has so few bits that n times it is exact.
  static constexpr double kLog2High = 0.693145751953125, kLog2Low = 1.4286068203094173e-6;

  X n, fraction;

  SIMD_INLINE explicit SplitExp(X x) {
    // Past these bounds the result is 0 or infinity anyway. The comparisons let NaN through.
    const X bound = constant<X>(kIsFloat ? 120 : 800);
    x = simd::maximum(-bound, bound < x ? bound : x);
    n = (x * T(1.4426950408889634) + kRounder) - kRounder;
    const X r = (x - n * T(kLog2High)) - n * T(kLog2Low);
    fraction = exp_series<2, kIsFloat ? 7 : 13>(r) * (r * r) + r;
  }

  SIMD_INLINE X times_power(X value) const { return times_power(value, n); }

  SIMD_INLINE static X times_power(X value, X n) {
#ifdef __AVX512F__
    return kIsFloat ? X(_mm512_scalef_ps(__m512(value), __m512(n)))
                    : X(_mm512_scalef_pd(__m512d(value), __m512d(n)));
#else
    // In two steps, since 2^n itself may lie outside the normal range.
    using Unsigned = simd::Vec<std::make_unsigned_t<simd::Bits<T>>>;
    const auto power = [](X rounded) SIMD_LAMBDA {
      return X((Unsigned(rounded) << kMantissa) + Unsigned(constant<X>(1)));
    };
    const X first = n * T(0.5) + kRounder;
    return value * power(first) * power(n - (first - kRounder) + kRounder);
#endif
  }
};

}  // namespace detail

template <Vector X>
SIMD_INLINE X exp(X x) {
  const detail::SplitExp<X> split(x);
  return split.times_power(split.fraction + 1);
}

// exp of several vectors, none of whose lanes is far above 0. Each step is taken for all before the next: one
// exp's steps wait for each other, and a processor does not look far enough ahead to overlap many.
template <Vector X, int Count>
SIMD_INLINE void exp_each(X (&x)[Count]) {
  using Split = detail::SplitExp<X>;
  if constexpr (!Split::kIsFloat) {
    SIMD_UNROLLED for (int i = 0; i < Count; ++i) x[i] = exp(x[i]);
  } else {
    // From r^5 down: with r^6's, the polynomial of least relative error for |r| <= log(2) / 2, which is 3e-9.
    constexpr float kHighest = 0.00138146131f,
                    kCoefficients[] = {0.00836870996f, 0.0416683874f, 0.166665207f, 0.499999935f, 1, 1};
    X n[Count], sum[Count];
    SIMD_UNROLLED for (int i = 0; i < Count; ++i) x[i] = simd::maximum(constant<X>(-120), x[i]);
    SIMD_UNROLLED for (int i = 0; i < Count; ++i) n[i] = x[i] * 1.44269504f + Split::kRounder;
    SIMD_UNROLLED for (int i = 0; i < Count; ++i) n[i] -= Split::kRounder;
    SIMD_UNROLLED for (int i = 0; i < Count; ++i) x[i] -= n[i] * float(Split::kLog2High);
    SIMD_UNROLLED for (int i = 0; i < Count; ++i) x[i] -= n[i] * float(Split::kLog2Low);
    SIMD_UNROLLED for (int i = 0; i < Count; ++i) sum[i] = constant<X>(kHighest);
    SIMD_UNROLLED for (const float coefficient : kCoefficients) {
      SIMD_UNROLLED for (int i = 0; i < Count; ++i) {
        sum[i] = sum[i] * x[i] + coefficient;
        simd::keep_in_order(sum[i]);
      }
    }
    SIMD_UNROLLED for (int i = 0; i < Count; ++i) x[i] = Split::times_power(sum[i], n[i]);
  }
}

// -m / (2 + m) with m = exp(-2|x|) - 1, which keeps its relative accuracy near zero.
template <Vector X>
SIMD_INLINE X tanh(X x) {
  const detail::SplitExp<X> split(abs(x) * -2);
  const X power = split.times_power(constant<X>(1));
  const X m = power * split.fraction + (power - 1);
  const X ratio = m / (m + 2);
  return x < 0 ? ratio : abs(ratio);
}

// log(1 + x) = 2 atanh(s) with s = x / (2 + x), which is at most 1/3 for x in [0, 1]. And 2s = x - sx.
template <Vector X>
SIMD_INLINE X log1p_unit(X x) {
  const X s = x / (x + 2), s2 = s * s;
  return x + s * (2 * s2 * detail::atanh_series<1, sizeof(x[0]) == 4 ? 6 : 16>(s2) - x);
}

}  // namespace torch_ops::math
